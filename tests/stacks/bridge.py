"""The dataset provider, in one of Bridge's own recipes and under its own `pretrain()`."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from types import SimpleNamespace

import pytest
import torch
import yaml

from tests.stacks.bridge_jobs import NO_GPU, run_ranks

# isort: split
from megatron.bridge.data.utils import get_dataset_provider
from megatron.bridge.recipes.gpt.vanilla_gpt import vanilla_gpt_pretrain_config
from megatron.bridge.training import gpt_step
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.tokenizers.config import TokenizerConfig
from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer
from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides
from megatron.bridge.training.utils.packed_seq_utils import get_packed_seq_params
from megatron.bridge.utils.instantiate_utils import instantiate
from packaging.utils import canonicalize_name

from nemo_fim import FIMError, load_tokenizer
from nemo_fim.errors import stopping_on_user_error
from nemo_fim.hosts.bridge import FIMDatasetProvider, use_fim
from nemo_fim.hosts.bridge.run import Run
from tests.support.code import short_files
from tests.support.corpora import all_tokens, build
from tests.support.preparing import content_rows, prepare, write_files
from tests.support.training import ROOT

TINY = """
    model.num_layers=1 model.hidden_size=32 model.num_attention_heads=2 model.seq_length=128 train.train_iters=4
    train.global_batch_size=4 scheduler.lr_warmup_iters=0 validation.eval_iters=1 checkpoint.save_interval=2
    dataset.num_workers=0 logger.tensorboard_dir=null
"""


def tokenizer_config(kit):
    return TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(kit.path))


def datasets(config, kit):
    return get_dataset_provider(config)([80, 16, 0], config, tokenizer=build_tokenizer(tokenizer_config(kit)))


def stock_recipe(kit, **fields):
    config = vanilla_gpt_pretrain_config()
    config.tokenizer, config.dataset = tokenizer_config(kit), FIMDatasetProvider(seq_length=128, **fields)
    return config


def train(records, config, *overrides):
    @stopping_on_user_error()
    def work():
        config.checkpoint.save = str(records / "saved")
        process_config_with_overrides(config, cli_overrides=[*TINY.split(), *NO_GPU, *overrides])
        pretrain(config, gpt_step.forward_step)

    return run_ranks(records, work)


@pytest.fixture(scope="module")
def recipe(kit, corpus):
    return lambda **changes: stock_recipe(
        kit, **{"fim": {"rate": 0.9}, "data_path": corpus, "split": "8,2,0", "random_seed": 1} | changes
    )


@pytest.fixture(scope="module")
def first(recipe, tmp_path_factory):
    return train(tmp_path_factory.mktemp("first") / "job", recipe()).succeeded()


def resuming(job):
    return f"checkpoint.load={job.records / 'saved'}", "checkpoint.ckpt_step=2"


def test_bridge_builds_our_samples_and_reloads_the_config(recipe, kit, corpus):
    (config := recipe().dataset).finalize()
    expected = build(corpus, kit.tokenizer, {"rate": 0.9}, (80, 16, 0), split="8,2,0")
    train, valid, _ = datasets(config, kit)
    assert (all_tokens(train, 80), all_tokens(valid, 16)) == (all_tokens(expected[0], 80), all_tokens(expected[1], 16))
    saved = ConfigContainer._convert_value_to_dict(config)
    assert instantiate(saved) == config
    assert instantiate(saved | {"_target_": "nemo_fim.hosts.bridge.FIMDatasetProvider"}) == config  # its earlier path


def test_a_run_has_the_samples_of_megatron_cores_builder_and_the_report(first, kit, corpus):
    assert first.samples() == all_tokens(build(corpus, kit.tokenizer, {"rate": 0.9}, (16, 4, 0), split="8,2,0")[0], 16)
    assert 'nemo-fim: example: "<fim_prefix>' in first.output


def test_a_changed_resume_is_refused_unless_allowed(first, recipe, tmp_path):
    message = train(tmp_path / "refused", recipe(fim={"rate": 0.2}), *resuming(first)).refused()
    assert "fim.rate was 0.9 and is now 0.2" in message
    allowed = train(tmp_path / "allowed", recipe(fim={"rate": 0}, allow_changed_resume=True), *resuming(first))
    assert "stage 2 of the run starts at step 2, sample 8" in allowed.succeeded().output
    assert len(allowed.samples()) == 8
    assert allowed.samples() != first.samples()[8:]


def test_a_checkpoint_with_no_record_resumes_with_a_warning(first, recipe, tmp_path):
    step = shutil.copytree(first.records / "saved" / "iter_0000002", tmp_path / "iter_0000002")
    saved = yaml.safe_load((step / "run_config.yaml").read_text())
    del saved["dataset"]["history"]
    (step / "run_config.yaml").write_text(yaml.safe_dump(saved))
    job = train(tmp_path / "job", recipe(), f"checkpoint.load={step}").succeeded()
    assert "has no record of its data" in job.output
    assert (job.samples(), job.rows("loss")) == (first.samples()[8:], first.rows("loss")[2:])


def test_a_shuffling_loader_cannot_grow(recipe, tmp_path):
    shuffled = train(tmp_path / "first", recipe(dataloader_type="cyclic")).succeeded()
    longer = train(tmp_path / "longer", recipe(dataloader_type="cyclic"), *resuming(shuffled), "train.train_iters=900")
    assert "Bridge shuffles by the count of samples" in longer.refused()


def test_a_formats_name_trains_on_mock_data(kit, tmp_path):
    job = train(tmp_path / "job", stock_recipe(kit, fim="qwen")).succeeded()
    assert any(kit.id("<|fim_middle|>") in tokens for tokens in job.samples())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.vocab_size", 1, "the embedding has 1 rows"),
        ("model.seq_length", 64, "dataset.seq_length is 128"),
        ("train.micro_batch_size", 2, "train.micro_batch_size is at most 1"),
        ("model.pipeline_model_parallel_size", 3, "pipeline_model_parallel_size is at most 2"),
    ],
)
def test_what_bridge_would_get_wrong_is_refused(recipe, kit, key, value, message):
    config = recipe(options={"inter_document_masking": True})
    config.train.train_iters, config.train.micro_batch_size = 2, 1
    config.model.seq_length, config.model.pipeline_model_parallel_size = 128, 2
    section, name = key.split(".")
    setattr(getattr(config, section), name, value)
    run = Run(config, SimpleNamespace(step=0, consumed_train_samples=0))
    with pytest.raises(FIMError, match=message):
        run.build_datasets(config.dataset.dataset_config(kit.tokenizer), (64, 0, 0))


def test_bridges_step_is_given_each_documents_boundaries(recipe, kit):
    train = datasets(recipe(fim={"rate": 0}, options={"inter_document_masking": True}).dataset, kit)[0]
    batches, counts = iter(torch.utils.data.DataLoader(train, collate_fn=train.collate_fn)), set()
    for _ in range(20):
        batch = gpt_step.get_batch_from_iterator(batches, is_first_pp_stage=True, is_last_pp_stage=True)
        edges = get_packed_seq_params(gpt_step._packed_metadata_for_forward(batch)).cu_seqlens_q.tolist()
        ends = [index + 1 for index, token in enumerate(batch["tokens"][0].tolist()) if token == kit.tokenizer.eod]
        assert edges == sorted({0, *ends, 128})
        counts.add(len(edges))
    assert len(counts) > 1


@pytest.mark.parametrize("kind", ["starcoder", "sentencepiece"])
def test_one_call_puts_a_prepared_folder_into_a_stock_recipe(kits, kind, tmp_path):
    source = write_files(tmp_path, {"rows.jsonl": content_rows(short_files())}) / "rows.jsonl"
    data = prepare(
        tmp_path / "data", source, "--valid-fraction=0.1", "--format=starcoder", tokenizer=kits(kind).path
    ).out
    use_fim(config := vanilla_gpt_pretrain_config(), data, {"rate": 1})
    job = train(tmp_path / "job", config, "dataset.seq_length=128").succeeded()
    expected = build(
        str(data / "train"), load_tokenizer(data / "tokenizer"), config.dataset.fim, (16, 0, 0), random_seed=1234
    )
    assert job.samples() == all_tokens(expected[0], 16)


def test_installing_changes_no_package_of_the_environment():
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--quiet", "--report=-", f"{ROOT}[syntax]"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    wanted = {canonicalize_name(each["metadata"]["name"]) for each in report["install"]}
    assert wanted & {canonicalize_name(each.name) for each in distributions()} <= {"nemo-fim"} <= wanted
