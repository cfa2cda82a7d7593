"""Completes a job's config: prepared folders, epochs, the preset of `+fim=NAME`, and where indices are cached."""

import copy
import re
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict, read_write

from nemo_fim.corpus.manifest import is_requests
from nemo_fim.errors import FIMError, nearest
from nemo_fim.formats.resolver import complete_block
from nemo_fim.formats.settings import TOKEN_KEYS, Settings, parse_settings
from nemo_fim.hosts.nemo.epochs import set_steps, split_blend
from nemo_fim.hosts.nemo.model_settings import fit_model
from nemo_fim.hosts.nemo.trainer_settings import check_data_keys, fit_trainer
from nemo_fim.hosts.prepared import read_prepared

_OUR_DATA_KEYS = ("add_fim", "fim", "fim_preset", "allow_changed_resume", "loss_average")

# NeMo defines the same two, but only once it has been imported.
OmegaConf.register_new_resolver("multiply", lambda a, b: a * b, replace=True)
OmegaConf.register_new_resolver("sum", lambda a, b: a + b, replace=True)


def completed(config: DictConfig) -> DictConfig:
    duplicate = copy.deepcopy(config)
    complete(duplicate)
    return duplicate


def complete(config: DictConfig, corpus_tokens: int | None = None) -> None:
    """Changes the config in place. A second call changes nothing."""
    for section in ("model.data", "trainer"):
        if not isinstance(OmegaConf.select(config, section, throw_on_resolution_failure=False), DictConfig):
            raise FIMError(
                f"The config has no {section} section of keys and values. Check its indentation and colons, or name a "
                "GPT config with --config-path and --config-name."
            )
    with read_write(config), open_dict(config):
        data = config.model.data
        _refuse_stray_keys(config)
        if OmegaConf.is_missing(config, "name"):
            config.name = "default"
        if isinstance(config.get("data"), str | int | ListConfig):
            _use_prepared(config)
        data.allow_changed_resume = data.get("allow_changed_resume", False)
        data.loss_average = data.get("loss_average") or ("global_batch" if _has_requests(data) else "micro_batch")
        block = data.fim = _without_missing(data.get("fim") or {})  # NeMo refuses any "???", used or not
        config.epochs = config.get("epochs")
        check_data_keys(data)
        set_steps(config, corpus_tokens)
        fit_trainer(config)
        fit_model(config)
        if not uses_fim(config.model):
            return
        if not isinstance(block, dict):
            raise FIMError(f"model.data.fim must be a mapping such as {{rate: 0.5}}, not {block!r}.")
        stored_format = data.get("fim_preset") or OmegaConf.select(config, "prepared.format")
        block = complete_block(block, stored_format, OmegaConf.select(config, "prepared.eod"))
        if isinstance(tokens := block.get("extra_tokens") or {}, dict):
            block["extra_tokens"] = dict.fromkeys(TOKEN_KEYS) | tokens  # NeMo reads all five
        data.fim = block
        if data.get("data_impl") == "mock":
            data.data_prefix = []
        elif data.get("index_mapping_dir") is None:
            data.index_mapping_dir = literal(str(_run_folder(config) / "index_cache"))  # the corpus may be read-only
        if isinstance(prefix := data.get("data_prefix"), str):
            data.data_prefix = [prefix]
        elif isinstance(prefix, DictConfig):
            prefix.test = prefix.get("test") or None


def uses_fim(model: DictConfig) -> bool:
    return bool(OmegaConf.select(model, "data.add_fim"))


def fim_settings(model: DictConfig) -> Settings:
    return parse_settings(model.data.fim, "model.data.fim")


def literal(value: Any) -> Any:
    """Plain values, escaped so that OmegaConf reads every text in them as it stands."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", value)
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    return [literal(item) for item in value] if isinstance(value, list) else value


def checkpoint_folder(config: DictConfig) -> Path:
    """Where a job that resumes by itself looks."""
    given = OmegaConf.select(config, "exp_manager.checkpoint_callback_params.dirpath")
    return Path(
        given or _run_folder(config) / str(OmegaConf.select(config, "exp_manager.version") or "") / "checkpoints"
    )


def _has_requests(data: DictConfig) -> bool:
    blend = data.get("data_prefix")
    members = split_blend((blend.get("train") if isinstance(blend, DictConfig) else blend) or [])
    return any(is_requests(prefix.strip()) for _weight, prefix in members)


def _without_missing(node: Any) -> Any:
    if isinstance(node, DictConfig):
        return {key: _without_missing(node[key]) for key in node if key in node}
    return [_without_missing(item) for item in node] if isinstance(node, ListConfig) else node


def _refuse_stray_keys(config: DictConfig) -> None:
    """NeMo ignores a key that it does not know, so a slip here would train without FIM."""
    for key in config.model.data:
        if key not in _OUR_DATA_KEYS and (suggestion := nearest(str(key).lower(), _OUR_DATA_KEYS, cutoff=0.66)):
            raise FIMError(f"model.data.{key!s} is not a known key.{suggestion}")
    for place, section in (("", config), ("model.", config.model)):
        for key in ("add_fim", "fim", "loss_average"):
            if key in section:
                raise FIMError(f"{place}{key} has no effect there. Move it to model.data.{key}.")


def _run_folder(config: DictConfig) -> Path:
    manager = config.get("exp_manager") or {}
    default = Path(manager.get("exp_dir") or "nemo_experiments", manager.get("name") or "default")
    return Path(manager.get("explicit_log_dir") or default).absolute()


def _use_prepared(config: DictConfig) -> None:
    """`+data=FOLDER`, or `+data=[WEIGHT,FOLDER,WEIGHT,FOLDER]`."""
    members = [(weight, literal(read_prepared(path)._asdict())) for weight, path in split_blend(config.data)]
    if not members:
        raise FIMError("data is an empty list. Give it a folder that `nemo-fim prepare` wrote.")
    first = members[0][1]
    config.prepared = {key: first[key] for key in ("tokenizer", "format", "eod")}
    if first["tokenizer"].endswith(".model"):
        config.prepared.update(library="sentencepiece", model=first["tokenizer"])

    def blend(split: str) -> list[Any]:
        present = [(weight, data[split]) for weight, data in members if data[split]]
        return [item for pair in present for item in pair if item is not None]

    if not blend("valid") and config.trainer.get("limit_val_batches") != 0:
        raise FIMError(
            f"{config.data} has no validation split. Prepare it with --valid-fraction, or set "
            "trainer.limit_val_batches=0."
        )
    config.model.data.data_prefix = {"train": blend("train"), "validation": blend("valid"), "test": None}
