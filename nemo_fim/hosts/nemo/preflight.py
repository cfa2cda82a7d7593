"""Checks that need only the config, made before NeMo is imported or a rank is started."""

import os
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from nemo_fim.corpus.indexed import IndexedCorpus
from nemo_fim.errors import FIMError, require
from nemo_fim.hosts.nemo.epochs import split_blend
from nemo_fim.hosts.nemo.gpu_stack import check_gpu_stack
from nemo_fim.hosts.nemo.job import completed, fim_settings, uses_fim
from nemo_fim.hosts.nemo.layout import check_layout
from nemo_fim.planning.estimates import APEX_OPTIMIZER, MCORE_OPTIMIZER

TRIED_VERSIONS = {"nemo-toolkit": "2.4.1", "megatron-core": "0.13.1"}
_CPU_CALLBACK = "nemo_fim_cpu"
_APEX_ONLY_KEYS = ("dtype", "param_sync_dtype", "store_params", "store_param_remainders", "adam_w_mode")


def check_job(config: DictConfig) -> None:
    config = completed(config)
    if uses_fim(config.model):
        fim_settings(config.model)
        check_data(config.model.data)
    if not is_on_cpu():
        check_gpu_stack(bool(config.model.get("transformer_engine")))
    check_layout(config, _world_size(config.trainer, is_on_cpu()))


def is_on_cpu() -> bool:
    """Whether the job has `+platform=cpu`."""
    return _CPU_CALLBACK in (HydraConfig.get().callbacks or {})


def untried_versions() -> Iterator[str]:
    for package, tried in TRIED_VERSIONS.items():
        try:
            found = version(package)
        except PackageNotFoundError:
            found = "of an unknown version"
        if found.split(".")[:2] != tried.split(".")[:2]:
            yield f"{package} {found} has not been tried with nemo-fim, which is tested on {tried}."


def cautions(model: DictConfig, steps: int, has_rows: bool) -> Iterator[str]:
    """Settings that run, but perhaps not as the user thinks."""
    optimizer = model.get("optim") or {}
    if optimizer.get("name") == MCORE_OPTIMIZER:
        for key in filter(optimizer.__contains__, _APEX_ONLY_KEYS):
            yield f"model.optim.{key} does nothing with {MCORE_OPTIMIZER}. It needs model.optim.name={APEX_OPTIMIZER}."
    if not uses_fim(model):
        return
    data, settings = model.data, fim_settings(model)
    if data.get("reset_attention_mask") and (keys := _keys_that_drop_the_mask(model)):
        yield (
            f"reset_attention_mask does nothing with {', '.join(keys)}: the attention is causal over the whole "
            "sample, so a document sees those before it."
        )
    if data.get("reset_position_ids") and model.get("position_embedding_type") == "rope":
        yield "reset_position_ids does nothing with RoPE, which takes no position ids."
    if model.get("context_parallel_size", 1) > 1:
        yield "Context parallelism has not been tried with nemo-fim."
    if (warmup := OmegaConf.select(model, "optim.sched.warmup_steps") or 0) > steps:
        yield f"The job ends after {steps:,} steps, within model.optim.sched.warmup_steps ({warmup:,}). Lower that."
    has_untrained_tokens = has_rows or any(each.loss == "middle" for each in settings.with_members())
    if has_untrained_tokens and data.get("loss_average") != "global_batch":
        yield (
            "With loss: middle or rows, samples differ in trained tokens, and NeMo averages per micro-batch: "
            "one with ten trained tokens weighs as much as a full one. "
            "Set ++model.data.loss_average=global_batch to weigh every token alike."
        )


def _keys_that_drop_the_mask(model: DictConfig) -> list[str]:
    defaults = {"transformer_engine": False, "masked_softmax_fusion": False, "get_attention_mask_from_fusion": True}
    return [f"model.{key}" for key, default in defaults.items() if model.get(key, default)]


def check_data(data: DictConfig) -> None:
    if data.get("legacy_dataset"):
        raise FIMError("model.data.legacy_dataset: true ignores add_fim and trains without FIM. Set it to false.")
    if data.get("data_impl") == "mock":
        return
    blends = data.get("data_prefix")
    if not blends:
        raise FIMError(
            "model.data.data_prefix is not set. Add +data=FOLDER for what `nemo-fim prepare` wrote, "
            "or model.data.data_prefix=[PREFIX] for PREFIX.bin and PREFIX.idx."
        )
    if isinstance(blends, DictConfig):
        if not blends.get("train"):
            raise FIMError(f"model.data.data_prefix needs the key train. It has {list(blends)}.")
        blends = [blend for blend in blends.values() if blend]
    else:
        blends = [blends]
    for blend in blends:
        for weight, prefix in split_blend(blend):
            if weight is not None and weight <= 0:
                raise FIMError(
                    f"The weight of {prefix} is {weight}. Give it one above 0, or leave it out of the blend."
                )
            if "://" not in prefix:
                IndexedCorpus(prefix.strip())


def _world_size(trainer: DictConfig, on_cpu: bool) -> int:
    devices = trainer.get("devices", "auto")
    if OmegaConf.is_list(devices):
        devices = len(devices)
    elif str(devices) in ("-1", "auto"):
        devices = 1 if on_cpu else require("torch", "nemo", "Training").cuda.device_count()
    elif "," in str(devices):
        devices = len([device for device in devices.split(",") if device.strip()])
    wanted = int(devices) * int(trainer.get("num_nodes", 1))

    under_srun = "SLURM_PROCID" in os.environ and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")
    variable = "WORLD_SIZE" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM_NTASKS" if under_srun else None
    if variable and (started := int(os.environ.get(variable, wanted))) != wanted:
        raise FIMError(
            f"The launcher started {started} ranks ({variable}), but trainer.devices × trainer.num_nodes is {wanted}. "
            "Start one rank per device, or change those two keys."
        )
    return wanted
