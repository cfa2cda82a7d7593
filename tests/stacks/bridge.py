"""Bridge does not import without Transformer Engine, which needs CUDA. So that package alone is stood in for."""

import importlib.abc
import importlib.machinery
import sys
import types

import pytest
from megatron.core.extensions import transformer_engine as extension

from tests.support.corpora import all_tokens, build


class Anything(types.ModuleType):
    __version__ = "2.20.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {}) if name[0].isupper() else Anything(f"{self.__name__}.{name}")


class AbsentEngine(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("transformer_engine", "transformer_engine_torch"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Anything(spec.name)

    def exec_module(self, module):
        pass


@pytest.fixture(scope="module")
def provider():
    sys.meta_path.append(AbsentEngine())
    for name, value in list(vars(extension).items()):
        if name.startswith("TE") and not isinstance(value, type):
            setattr(extension, name, type(name, (), {}))
    from nemo_fim.hosts.bridge import FIMDatasetProvider

    return FIMDatasetProvider


def datasets(config, kit):
    from megatron.bridge.data.utils import get_dataset_provider
    from megatron.bridge.training.tokenizers.config import TokenizerConfig
    from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer

    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(kit.path)))
    return get_dataset_provider(config)([80, 16, 0], config, tokenizer=tokenizer)


def test_bridge_builds_our_samples_and_reloads_the_config(provider, kit, corpus):
    from megatron.bridge.training.config import ConfigContainer
    from megatron.bridge.utils.instantiate_utils import instantiate

    config = provider(fim={"rate": 0.9}, seq_length=128, data_path=corpus, split="8,2,0", random_seed=1)
    config.finalize()
    expected = build(corpus, kit.tokenizer, {"rate": 0.9}, (80, 16, 0), split="8,2,0")
    train, valid, _ = datasets(config, kit)
    assert (all_tokens(train, 80), all_tokens(valid, 16)) == (all_tokens(expected[0], 80), all_tokens(expected[1], 16))
    assert instantiate(ConfigContainer._convert_value_to_dict(config)) == config


def test_mock_data_and_further_options(provider, kit):
    item = datasets(provider(fim={"rate": 1}, seq_length=256, options={"inter_document_masking": True}), kit)[0][0]
    assert kit.id("<fim_middle>") in item["tokens"]
    assert "cu_seqlens" in item
