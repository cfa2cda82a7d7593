"""Builds a job's datasets as NeMo's trainer would, with no model and no ranks."""

import copy
import io
import logging
import os
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from nemo_fim.checkpoints.folders import RECIPE, imported_format
from nemo_fim.errors import FIMError, nearest
from nemo_fim.hosts.nemo.job import complete, fim_settings, uses_fim
from nemo_fim.hosts.nemo.preflight import check_data


def compose_job(name_or_yaml: str, overrides: Sequence[str], corpus_tokens: int | None = None) -> DictConfig:
    """A YAML file, an imported folder or a recipe, with overrides. `corpus_tokens` stands in for a corpus."""
    path, recipes = Path(name_or_yaml), Path(str(files("nemo_fim.conf")))
    path = path / f"{RECIPE}.yaml" if imported_format(name_or_yaml) else path
    if not path.is_file() and not (path := recipes / f"{name_or_yaml.removesuffix('.yaml')}.yaml").is_file():
        suggestion = nearest(name_or_yaml, (recipe.stem for recipe in recipes.glob("*.yaml")))
        raise FIMError(
            f"{name_or_yaml} is not a folder that this command takes, a YAML file or a recipe's name.{suggestion}"
        )
    try:
        with initialize_config_dir(str(path.parent.absolute()), version_base="1.3"):
            composed = compose(path.name, list(dict.fromkeys(overrides)), return_hydra_config=True)
        HydraConfig.instance().set_config(composed)
        had_cache = composed.get("model", {}).get("data", {}).get("index_mapping_dir")
        complete(config := copy.deepcopy(composed), corpus_tokens)
    except (HydraException, OmegaConfBaseException, YAMLError, UnicodeError) as error:
        raise FIMError(f"{path}: {error}") from None
    if uses_fim(config.model) and not had_cache and not os.path.isdir(config.model.data.get("index_mapping_dir") or ""):
        config.model.data.index_mapping_dir = None  # looking at a job should not start its folder
    return config


def load_job(name_or_yaml: str, overrides: Sequence[str]) -> DictConfig:
    """A job whose samples can be read."""
    config = compose_job(name_or_yaml, overrides)
    if not uses_fim(config.model):
        raise FIMError(f"{name_or_yaml} trains without FIM, since model.data.add_fim is not true. Add +fim=starcoder.")
    fim_settings(config.model)
    check_data(config.model.data)
    return config


def samples_of_step(config: DictConfig, step: int) -> range:
    """`step` is NeMo's global_step, which counts from 0."""
    model = config.model
    if model.get("rampup_batch_size") or model.data.get("dataloader_type") != "single":
        raise FIMError("--step needs dataloader_type: single and no rampup_batch_size. Use --index instead.")
    if not 0 <= step < config.trainer.max_steps:
        raise FIMError(f"--step must be from 0 to {config.trainer.max_steps - 1}, as trainer.max_steps is set.")
    return range(step * model.global_batch_size, (step + 1) * model.global_batch_size)


def build_split(config: DictConfig, split: int, scratch: str, with_nemos_class: bool) -> tuple[Any, Any]:
    """Our dataset for a split, and the dataset to look at: the same one, or NeMo's on the same windows."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # NeMo's import noise
        from nemo.collections.nlp.data.language_modeling.megatron import gpt_fim_dataset as nemo_fim_module
        from nemo.collections.nlp.models.language_modeling.megatron_base_model import MegatronBaseModel
        from nemo.utils import logging as nemo_logging

    from nemo_fim.datasets.blends import leaves
    from nemo_fim.datasets.config import GPTFIMDatasetConfig
    from nemo_fim.datasets.gpt import GPTFIMDataset
    from nemo_fim.datasets.mock import MockGPTFIMDataset
    from nemo_fim.hosts.nemo.sentinels import add_before_sizing

    nemo_logging.setLevel(logging.ERROR)
    model = SimpleNamespace(cfg=config.model, _cfg=config.model, register_artifact=lambda key, path: path)
    try:
        MegatronBaseModel._build_tokenizer(model)
    except (ValueError, OSError) as error:
        raise FIMError(f"model.tokenizer does not load: {error}") from None
    add_before_sizing(model)
    fields = _dataset_fields(config.model) | {"tokenizer": model.tokenizer}
    ours_config = GPTFIMDatasetConfig(config.model.data.fim, **fields)
    ours_config.path_to_cache = config.model.data.get("index_mapping_dir") or scratch
    ours = _build(MockGPTFIMDataset if ours_config.mock else GPTFIMDataset, config, ours_config)[split]
    if ours is None:
        raise FIMError("The job has no such split. Check splits_string.")
    if not with_nemos_class:
        return ours, ours
    if ours_config.mock or any(member._rows for member in leaves(ours)):
        raise FIMError("NeMo's class cannot read mock data or instruction rows. Give the job a corpus of code.")
    theirs_config = nemo_fim_module.GPTFIMDatasetConfig(_nemos_block(ours_config), **fields, path_to_cache=scratch)
    return ours, _build(nemo_fim_module.GPTFIMDataset, config, theirs_config)[split]


def _dataset_fields(model: DictConfig) -> dict[str, Any]:
    from megatron.core.datasets.utils import get_blend_from_list

    data = model.data
    fields = {key: data.get(key, False) for key in ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")}
    fields |= {
        "random_seed": model.seed,
        "sequence_length": data.seq_length,
        "create_attention_mask": False,
        "drop_last_partial_validation_sequence": data.get("validation_drop_last", True),
        "add_extra_token_to_sequence": not data.get("no_seqlen_plus_one_input_tokens", False),
    }
    if isinstance(prefix := data.data_prefix, DictConfig):
        blends = ([each] if isinstance(each, str) else each for each in (prefix.train, prefix.validation, prefix.test))
        return fields | {"blend_per_split": [get_blend_from_list(blend) for blend in blends]}
    return fields | {"blend": get_blend_from_list(prefix) if prefix else None, "split": data.splits_string}


def _build(dataset_type: type, config: DictConfig, dataset_config: Any) -> list[Any]:
    from megatron.core.datasets.blended_dataset import BlendedDataset
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder

    class Builder(BlendedMegatronDatasetBuilder):
        @staticmethod
        def build_generic_dataset(kind: type, is_built_on_rank: Any, synchronize: bool, *arguments: Any) -> Any:
            if kind is BlendedDataset:  # it cannot write its cache without a process group
                arguments = (*arguments[:-1], copy.copy(arguments[-1]))
                arguments[-1].path_to_cache = None
            return kind(*arguments)

    trainer, batch = config.trainer, config.model.global_batch_size
    validations = trainer.max_steps // trainer.val_check_interval + 1
    valid = None if isinstance(trainer.limit_val_batches, float) else validations * trainer.limit_val_batches * batch
    sizes = [trainer.max_steps * batch, valid, trainer.limit_test_batches * batch]
    return Builder(dataset_type, sizes, lambda: True, dataset_config).build()


def _nemos_block(config: Any) -> DictConfig:
    """Our settings in the keys that NeMo's class has, with all five tokens spelled out."""
    settings = config._settings
    format, tokenizer = settings.format, config._vocabulary(settings).codec.tokenizer
    eod = tokenizer.detokenize([tokenizer.eod])
    pad = next((name for name in (format.pad, "<fim_pad>") if name and tokenizer.token_id(name) is not None), eod)
    if format.middle is None:
        raise FIMError("NeMo's class needs three sentinels, and this format has two.")
    tokens = {"prefix": format.prefix, "middle": format.middle, "suffix": format.suffix, "pad": pad, "eod": eod}
    keys = ("rate", "spm_rate", "fragment_rate", "split_sample", "no_prefix")
    return DictConfig({key: getattr(settings, key) for key in keys} | {"extra_tokens": tokens})
