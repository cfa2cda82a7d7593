import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from nemo_fim import FIMError, load_tokenizer
from nemo_fim.formats.presets import FORMATS
from nemo_fim.formats.settings import parse_settings
from nemo_fim.formats.vocabulary import bind

NEMO_BLOCK = {
    "rate": 0.5,
    "spm_rate": 0.5,
    "split_sample": None,
    "no_prefix": None,
    "extra_tokens": {key: f"<fim_{key}>" for key in ("prefix", "middle", "suffix", "pad")} | {"eod": "<|endoftext|>"},
}


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"spm_rat": 1}, r"fim\.spm_rat is not a known key. Did you mean 'spm_rate'"),
        ({"extra_tokens": {"sufix": "x"}}, r"fim\.extra_tokens\.sufix .* Did you mean 'suffix'"),
        ({"rate": 50}, r"fim\.rate must be a number from 0 to 1, not 50. Did you mean 0.5"),
        ({"fragment_rate": -0.1}, r"fim\.fragment_rate must be"),
        ({"rate": float("nan")}, r"fim\.rate must be"),
        ({"rate": True}, r"fim\.rate must be"),
        ({"validation_rate": "half"}, r"fim\.validation_rate must be"),
        ({"extra_tokens": {"prefix": ["PREFIX"]}}, "put quotes around it"),
        ({"format": "star-coder2"}, "Did you mean 'starcoder2'"),
        ({"spans": "lines"}, "Did you mean 'line'"),
        ({"spans": {"line": 0}}, "at least one above 0"),
        ({"loss": "midle"}, "Did you mean 'middle'"),
        ({"language": "c++"}, r"fim\.language cannot be"),
        ({"max_middle_chars": 0}, "whole number above 0"),
        ({"members": [{"rate": 0}]}, r"members\[0\] needs a `path`"),
        ({"members": {"prose": {"rate": 0}}}, "must be a list"),
        ({"format": {"prefix": "a", "suffix": "b"}}, r"format\.psm .* must hold each"),
        ({"format": {"base": "qwen", "psm": "P prefix M middle S suffix"}}, "end in 'middle'"),
        ({"format": "deepseek", "spm_rate": 0.5}, "spm_rate is 0.5, but the format has 0.0"),
        (None, "fim must be a mapping"),
    ],
)
def test_a_bad_block_is_refused_by_key(block, message):
    with pytest.raises(FIMError, match=message):
        parse_settings(block)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"extra_tokens": {"prefix": "<fim_prefx>"}}, r"extra_tokens\.prefix .* Did you mean '<fim_prefix>'"),
        ({"extra_tokens": {"pad": "<pad>"}}, r"extra_tokens\.pad is '<pad>'"),
        ({"split_sample": "<next file>"}, r"split_sample is '<next file>', which is not one token"),
        ({"split_sample": "<|endoftext|>"}, "always ends a piece"),
        (
            {"extra_tokens": {"eod": "<fim_pad>"}},
            r"eod is '<fim_pad>', but the tokenizer ends documents with '<\|endoftext",
        ),
        ({"extra_tokens": {"prefix": "<fim_middle>"}}, "are the same token"),
        ({"format": "qwen"}, r"fits these formats: starcoder, starcoder2\."),
        ({"format": {"base": "starcoder", "bos": True}}, "has no bos_token"),
    ],
)
def test_tokens_that_the_vocabulary_cannot_carry_are_refused(block, message):
    with pytest.raises(FIMError, match=message):
        bind(parse_settings(block), load_tokenizer("bytes"))


def test_an_explicit_key_beats_the_format_which_beats_the_default():
    blocks = ({"format": "codellama", "rate": 0.2}, {"format": "codellama"}, {})
    assert [parse_settings(block).rate for block in blocks] == [0.2, 0.9, 0.5]


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "starcoder"])
def test_the_overrides_that_an_error_names_mend_nemos_block(kit, name):
    config = OmegaConf.create({"model": {"data": {"fim": NEMO_BLOCK | {"format": name}}}})
    with pytest.raises(FIMError, match="contradicts the format") as refusal:
        parse_settings(config.model.data.fim)
    for override in OverridesParser.create().parse_overrides(shlex.split(str(refusal.value).split("overrides: ")[1])):
        OmegaConf.update(config, override.key_or_group, override.value())
    mended, named = parse_settings(config.model.data.fim), parse_settings({"format": name, "rate": 0.5})
    assert mended.describe() == named.describe()
    assert bind(mended, kit.tokenizer).sentinels["P"] == kit.id(FORMATS[name].prefix)
