"""What only megatron-core 0.21 has, and tokenizers 1.x."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.tokenizers import MegatronTokenizer

from nemo_fim import FIMError, GPTFIMDataset, GPTFIMDatasetConfig, load_tokenizer
from tests.support.code import short_files
from tests.support.corpora import FIELDS, all_tokens, as_lists, build, write_corpus
from tests.support.preparing import content_rows, snapshot, write_files
from tests.support.tokenizers import KINDS

MASKED = {"inter_document_masking": True, "sequence_length": 512}


@pytest.mark.parametrize("extra_token", [True, False])
def test_document_boundaries_at_rate_zero_are_gpt_datasets(kit, corpus, tmp_path, extra_token):
    fields = MASKED | {"split": "1,1,0", "drop_last_partial_validation_sequence": False, "path_to_cache": str(tmp_path)}
    ours, plain = (
        build(corpus, kit.tokenizer, fim, add_extra_token_to_sequence=extra_token, **fields)
        for fim in ({"rate": 0}, None)
    )
    for split in (0, 1):
        assert [as_lists(item) for item in ours[split]] == [as_lists(item) for item in plain[split]]


@pytest.mark.parametrize("format", ["starcoder", "codellama"])
def test_document_boundaries_follow_the_transform(kit, corpus, format):
    dataset = build(corpus, kit.tokenizer, {"rate": 0.8, "format": format}, **MASKED)[0]
    inner = 0
    for index in range(len(dataset)):
        item, real = dataset[index], len(dataset.source.sample(index).ids)
        after_eod = [
            end for end in (np.flatnonzero(item["tokens"] == kit.tokenizer.eod) + 1).tolist() if end < min(real, 512)
        ]
        assert sorted(set(item["cu_seqlens"].tolist())) == [0, *after_eod, 512]
        assert np.flatnonzero(item["position_ids"] == 0).tolist() == [0, *after_eod]
        assert item["max_seqlen"] == item["position_ids"].max() + 1
        assert "attention_mask" not in item
        inner += len(after_eod)
    assert inner > len(dataset)


@pytest.mark.parametrize("option", ["defer_npy_index_mmap", "fast_cache_load"])
def test_a_built_cache_can_be_deferred_or_loaded_quickly(kit, corpus, tmp_path, option):
    fields = {
        "blend": None,
        "split": None,
        "blend_per_split": [([corpus], None), None, None],
        "path_to_cache": str(tmp_path),
    }
    expected = all_tokens(build(None, kit.tokenizer, {}, **fields | {"path_to_cache": str(tmp_path / "other")})[0])
    assert all_tokens(build(None, kit.tokenizer, {}, **fields, **{option: True})[0]) == expected  # with no cache yet
    dataset = build(None, kit.tokenizer, {}, **fields, **{option: True})[0]
    assert all_tokens(pickle.loads(pickle.dumps(dataset))) == all_tokens(dataset) == expected


def test_the_tokenizer_may_be_bound_late(kit, corpus):
    config = GPTFIMDatasetConfig(fim_rate=0.5, blend=([corpus], None), **FIELDS)
    with pytest.raises(FIMError, match="tokenizer is missing"):
        config.validate()
    config.tokenizer = load_tokenizer("bytes")
    config.validate()
    config.tokenizer = kit.tokenizer
    dataset = BlendedMegatronDatasetBuilder(GPTFIMDataset, [None] * 3, lambda: True, config).build()[0]
    assert all_tokens(dataset) == all_tokens(build(corpus, kit.tokenizer, {})[0])


PROGRAM = """
import hashlib, json, sys, tokenizers
from nemo_fim import GPTFIMDatasetConfig, NumpyFIMStream, load_tokenizer
from nemo_fim.cli.main import main
from nemo_fim.datasets.building import build_splits

source, out, *folders = sys.argv[1:]
found = {}
for number, folder in enumerate(folders):
    assert main(["prepare", source, f"--tokenizer={folder}", f"--out={out}/{number}", "--format=qwen"]) == 0
    tokenizer, fim = load_tokenizer(f"{out}/{number}/tokenizer"), {"format": "qwen", "rate": 1}
    fields = {"blend": ([f"{out}/{number}/train"], None), "split": "1,0,0", "path_to_cache": f"{out}.cache"}
    config = GPTFIMDatasetConfig(fim, tokenizer=tokenizer, sequence_length=96, random_seed=1, **fields)
    dataset = build_splits(config, [None] * 3)[0]
    samples = [item["tokens"].tolist() for item in dataset]
    samples += [item["labels"].tolist() for item in NumpyFIMStream(source, tokenizer=tokenizer, fim=fim)]
    found[folder] = hashlib.sha256(repr(samples).encode()).hexdigest(), dataset.source.vocabulary.codec.can_splice
print(json.dumps([tokenizers.__version__, found]))
"""


def test_tokenizers_1_gives_the_same_files_and_samples_as_0_2x(kits, tmp_path):
    source = write_files(tmp_path, {"a.jsonl": content_rows(short_files(40))}) / "a.jsonl"

    def run(name, *folders, **variables):
        command = [sys.executable, "-c", PROGRAM, source, tmp_path / name, *folders]
        return json.loads(subprocess.check_output(command, env=os.environ | variables).splitlines()[-1])

    one = {"PYTHONPATH": os.environ["TOKENIZERS_1"]}
    folders = ["bytes", *(str(kits(kind).path) for kind in KINDS)]
    (old_version, old), (new_version, new) = run("old", *folders), run("new", *folders, **one)
    assert (old_version[:3], new_version[:2]) == ("0.2", "1.")
    assert old == new
    assert snapshot(tmp_path / "old") == snapshot(tmp_path / "new")

    # 1.x saves a new version of the file, which only it can read.
    resave = "import sys, tokenizers; tokenizers.Tokenizer.from_file(sys.argv[1]).save(sys.argv[2])"
    for kind in ("starcoder", "llama2", "metaspace"):
        subprocess.run(
            [sys.executable, "-c", resave, kits(kind).path / "tokenizer.json", tmp_path / f"{kind}.json"],
            env=os.environ | one,
            check=True,
        )
    _, resaved = run("resaved", *(tmp_path / f"{kind}.json" for kind in ("starcoder", "llama2", "metaspace")), **one)
    assert list(resaved.values()) == [old[str(kits(kind).path)] for kind in ("starcoder", "llama2", "metaspace")]


def test_megatrons_sentencepiece_wrapper_is_taken_though_it_reads_no_sentinel_from_text(kits, tmp_path):
    kit = kits("sentencepiece")
    host = MegatronTokenizer.from_pretrained(str(kit.path / "tokenizer.model"), {"library": "sentencepiece"})
    prefix = write_corpus(tmp_path / "code", map(kit.document, short_files()[:20]))
    assert all_tokens(build(prefix, host, {"rate": 1})[0]) == all_tokens(build(prefix, kit.tokenizer, {"rate": 1})[0])
