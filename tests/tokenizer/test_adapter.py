import json
import pickle
import shutil

import pytest
import tokenizers
import transformers
from megatron.core.datasets.megatron_tokenizer import MegatronTokenizer
from nemo.collections.common.tokenizers import AutoTokenizer, ByteLevelTokenizer, SentencePieceTokenizer

from nemo_fim import FIMError, GPTFIMDatasetConfig, load_tokenizer
from nemo_fim.tokenizer.codec import Codec
from nemo_fim.tokenizer.loading import STARCODER_SPECIALS
from nemo_fim.tokenizer.wrappers import adapt
from tests.support.code import short_files
from tests.support.corpora import all_tokens, build, write_corpus
from tests.support.tokenizers import Kit
from tests.support.windows import check_contract, make_transform, windows

SENTINELS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"]


class MegatronWrapper(MegatronTokenizer):
    """megatron-core 0.13 has only the abstract class. Megatron-LM's subclasses look like this."""

    def __init__(self, path):
        super().__init__(str(path))
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(path)

    vocab = property(lambda self: self._tokenizer.get_vocab())
    inv_vocab = property(lambda self: {token: name for name, token in self.vocab.items()})
    vocab_size = property(lambda self: len(self._tokenizer))
    eod = property(lambda self: self._tokenizer.eos_token_id)

    def tokenize(self, text):
        return self._tokenizer(text).input_ids


def configure(tokenizer, fim=None):
    return GPTFIMDatasetConfig(fim or {}, random_seed=1, sequence_length=8, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        ("starcoder", lambda path: AutoTokenizer(str(path))),
        ("qwen", lambda path: AutoTokenizer(str(path))),
        ("llama2", lambda path: AutoTokenizer(str(path))),
        ("llama3", MegatronWrapper),
        ("sentencepiece", lambda path: SentencePieceTokenizer(str(path / "tokenizer.model"))),
    ],
)
def test_a_wrapper_gives_the_samples_of_load_tokenizer(kits, kind, wrap, tmp_path):
    kit = kits(kind)
    host, prefix = wrap(kit.path), write_corpus(tmp_path / "code", map(kit.document, short_files()[:30]))
    dataset = build(prefix, host, {"rate": 1})[0]
    assert dataset.source.transform.vocabulary.codec.can_splice
    assert adapt(host).fingerprint == kit.tokenizer.fingerprint
    assert all_tokens(pickle.loads(pickle.dumps(dataset))) == all_tokens(build(prefix, kit.tokenizer, {"rate": 1})[0])


def test_tokens_that_nemo_adds_to_a_sentencepiece_model(kits):
    special = {"eos_token": "<|endoftext|>", "a": "<P>", "b": "<M>", "c": "<S>"}
    host = SentencePieceTokenizer(str(kits("sentencepiece").path / "tokenizer.model"), special, legacy=True)
    config = configure(host, {"extra_tokens": {"prefix": "<P>", "middle": "<M>", "suffix": "<S>"}})
    assert config._vocabulary(config._settings).sentinels == {"P": 1500, "M": 1501, "S": 1502}


def test_a_tokenizer_with_no_library_inside_works_on_the_slow_path(tmp_path):
    host = ByteLevelTokenizer(SENTINELS)
    text = "name = '日本語'\nprint(name)\n"
    prefix = write_corpus(tmp_path / "code", [[*host.text_to_ids(text), 0]] * 50)
    dataset = build(prefix, host, {"rate": 1})[0]
    whole = [
        (sample, each) for sample in map(dataset.source.sample, range(len(dataset))) for each in sample.examples[1:-1]
    ]
    assert len(whole) > 10
    for sample, example in whole:
        assert (
            "".join(
                bytes(sample.ids[part].tolist()).decode() for part in (example.prefix, example.middle, example.suffix)
            )
            == text
        )


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
@pytest.mark.parametrize("use_fast", [True, False])
def test_published_tokenizers_keep_the_contract(name, use_fast):
    plain = transformers.AutoTokenizer.from_pretrained(name, use_fast=use_fast)
    host = AutoTokenizer(name, use_fast=use_fast, additional_special_tokens=list(STARCODER_SPECIALS))
    kit = Kit(None, adapt(host), lambda text: plain.encode(text, split_special_tokens=True))
    transform = make_transform(kit, rate=1)
    assert transform.vocabulary.codec.can_splice
    for window in windows([[*kit.plain(text), host.eod] for text in short_files()], 200):
        check_contract(kit, transform, window, transform(window, 200), 200)
    assert load_tokenizer(name).tokenize("def f(x):") == kit.plain("def f(x):")


def test_a_sentinel_that_the_encoder_splits_is_refused(kit, tmp_path):
    spec = json.loads((kit.path / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["content"] != "<fim_suffix>"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(
        FIMError, match=r"'<fim_suffix>', which is id \d+ in the vocabulary, but the tokenizer's encoder"
    ):
        configure(load_tokenizer(tmp_path))


def test_a_wrapper_whose_look_up_disagrees_is_refused(kit):
    class Forgetful(AutoTokenizer):
        def tokens_to_ids(self, tokens):
            return [0 if token == "<fim_middle>" else self.tokenizer.convert_tokens_to_ids(token) for token in tokens]

    with pytest.raises(FIMError, match=r"'<fim_middle>'.*look-up gives \[0\]"):
        configure(Forgetful(str(kit.path)))


def test_a_tokenizer_with_no_end_token_is_refused(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    tokenizer.add_special_tokens(SENTINELS)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(FIMError, match=r"no end-of-document token.*<\|endoftext\|>"):
        load_tokenizer(tmp_path)
    with pytest.raises(FIMError, match="no end-of-document token"):
        configure(transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer))


def test_a_tokenizer_that_loses_text_is_refused(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "a": 1, "test": 2}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens([*SENTINELS, "</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(FIMError, match="turns 'a test' into 'atest'"):
        configure(load_tokenizer(tmp_path))


def test_saved_truncation_padding_and_bos_do_not_reach_the_parts(kit, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(kit.path / "tokenizer.json"))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", kit.id("<s>"))]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert list(Codec(load_tokenizer(tmp_path)).encode(b"x = [1, 2, 3]")) == kit.plain("x = [1, 2, 3]")


def test_unreadable_tokenizers_are_named(kit, tmp_path):
    with pytest.raises(FIMError, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    with pytest.raises(FIMError, match="is not a file or folder"):
        load_tokenizer(tmp_path / "absent")
    shutil.copytree(kit.path, tmp_path / "cut")
    (tmp_path / "cut" / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(FIMError, match=r"tokenizer\.json is not a tokenizer that can be read"):
        load_tokenizer(tmp_path / "cut")
    with pytest.raises(FIMError, match="load_tokenizer"):
        configure("gpt2")
