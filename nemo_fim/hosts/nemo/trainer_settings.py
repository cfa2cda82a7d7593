"""Makes the keys that touch data, validation, saving and resume do what they say, or refuses them.

docs/settings.md lists them. NeMo trains in one long Lightning epoch; whatever ends that epoch early makes the loader
start again, and so repeats samples.
"""

import re
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from nemo_fim.errors import FIMError

LOSS_AVERAGES = ("micro_batch", "global_batch")
_REPEATS = "it ends Lightning's epoch early, and the loader would then repeat its samples"
_SAVING = "exp_manager.checkpoint_callback_params"
_FIXED = {
    "trainer.accumulate_grad_batches": (1, "NeMo accumulates by itself, up to model.global_batch_size"),
    "trainer.overfit_batches": (0, _REPEATS),
    "trainer.check_val_every_n_epoch": (1, "a run is one Lightning epoch, so it would never validate or save"),
    "trainer.use_distributed_sampler": (False, "NeMo's own sampler shares the samples among the ranks"),
    f"{_SAVING}.train_time_interval": (
        None,
        "it must be a timedelta, which no config can hold. Use every_n_train_steps",
    ),
    f"{_SAVING}.save_weights_only": (False, "NeMo 2.4 fails at its first save with it"),
    "model.rampup_batch_size": (
        None,
        "NeMo 2.4 fails in its first step with it. Start a new stage with a larger batch",
    ),
}
"""Each key's only value besides null, and why."""
_SWITCHES = (
    "add_fim", "allow_changed_resume", "reset_position_ids", "reset_attention_mask", "eod_mask_loss", "mmap_bin_files",
    "validation_drop_last", "no_seqlen_plus_one_input_tokens", "pad_samples_to_global_batch_size", "shuffle_documents",
    "legacy_dataset", "data_cache_generation_only",
)  # fmt: skip
_SPLITS = re.compile(r"\s*\[?\s*(\d+\.?\d*|\.\d+)((\s*[,/]\s*|\s+)(\d+\.?\d*|\.\d+)){0,2}\s*\]?\s*")


def check_data_keys(data: DictConfig) -> None:
    """NeMo takes any text for true, and picks the numbers out of `splits_string` whatever stands between them."""
    for key in _SWITCHES:
        if data.get(key) not in (None, True, False):
            raise FIMError(f"model.data.{key} must be true or false, with no quotes, not {data[key]!r}.")
    if data.get("loss_average") not in (None, *LOSS_AVERAGES):
        raise FIMError(f"model.data.loss_average must be {' or '.join(LOSS_AVERAGES)}, not {data.loss_average!r}.")
    if data.get("dataloader_type") not in ("single", "cyclic"):
        raise FIMError(f"model.data.dataloader_type must be single or cyclic, not {data.get('dataloader_type')!r}.")
    if data.get("shuffle_documents") is False and not data.get("legacy_dataset"):
        raise FIMError("model.data.shuffle_documents is false, but megatron-core always shuffles. Set it to true.")
    if not isinstance(data.get("data_prefix"), DictConfig) and data.get("data_impl") != "mock":
        text = data.get("splits_string")
        if isinstance(text, ListConfig | int):
            text = data.splits_string = ",".join(map(str, text if isinstance(text, ListConfig) else [text]))
        if not isinstance(text, str) or not _SPLITS.fullmatch(text) or not split_shares(data)[0]:
            raise FIMError(
                "model.data.splits_string must be up to three numbers, the shares for training (above 0), validation "
                f"and testing, such as '990,10,0'. It is {text!r}."
            )


def split_shares(data: DictConfig) -> list[float]:
    return [*map(float, re.findall(r"[.0-9]+", data.splits_string)), 0.0, 0.0][:3]


def fit_trainer(config: DictConfig) -> None:
    """Changes the config in place, once `trainer.max_steps` is known. A second call changes nothing."""
    for key, (value, reason) in _FIXED.items():
        if (given := OmegaConf.select(config, key)) not in (None, value):
            raise FIMError(
                f"{key} cannot be {given}: {reason}. Set it to {str(value).lower().replace('none', 'null')}."
            )
    trainer = config.trainer
    if not _is_count(trainer.max_steps) or not trainer.max_steps:
        raise FIMError(f"trainer.max_steps must be a whole number above 0, not {trainer.max_steps!r}.")
    limit = trainer.get("limit_train_batches")
    if not (limit is None or (limit >= trainer.max_steps if _is_count(limit) else limit == 1)):
        raise FIMError(f"trainer.limit_train_batches cannot be {limit}: {_REPEATS}. Use trainer.max_steps or epochs.")
    # A finished run has ended its Lightning epoch, which must neither stop a longer one nor shift its validations.
    trainer.update(limit_train_batches=None, max_epochs=-1, check_val_every_n_epoch=None, use_distributed_sampler=False)
    _fit_validation(trainer, config.model.data)
    manager = config.get("exp_manager")
    if manager is not None and manager.get("create_checkpoint_callback", True):
        if trainer.get("enable_checkpointing"):
            raise FIMError("trainer.enable_checkpointing must be false: exp_manager makes the checkpoints.")
        trainer.enable_checkpointing = False
        if manager.get("checkpoint_callback_params") is None:
            manager.checkpoint_callback_params = {}
        _fit_saving(manager.checkpoint_callback_params, trainer, manager.get("name") or "default")


def _fit_validation(trainer: DictConfig, data: DictConfig) -> None:
    interval = _count_or_share(trainer, "val_check_interval")
    if not interval:
        raise FIMError(
            "trainer.val_check_interval cannot be 0. To turn validation off, set trainer.limit_val_batches=0."
        )
    steps = interval if _is_count(interval) else max(int(interval * trainer.max_steps), 1)
    trainer.val_check_interval = min(steps, trainer.max_steps)
    trainer.limit_test_batches = _count_or_share(trainer, "limit_test_batches")
    trainer.limit_val_batches = (_count_or_share(trainer, "limit_val_batches") or 0) if _has_validation(data) else 0
    if data.get("validation_drop_last") is False and data.dataloader_type == "single":
        data.pad_samples_to_global_batch_size = True  # else the last batch lacks micro-batches, and ranks hang


def _has_validation(data: DictConfig) -> bool:
    if isinstance(prefix := data.get("data_prefix"), DictConfig):
        return bool(prefix.get("validation"))
    return data.get("data_impl") == "mock" or split_shares(data)[1] > 0


def _fit_saving(saving: DictConfig, trainer: DictConfig, name: str) -> None:
    monitor = saving.get("monitor", "val_loss")
    if not isinstance(monitor, str) or (monitor.startswith("val") and monitor != "val_loss"):
        raise FIMError(f"{_SAVING}.monitor is {monitor}, which NeMo's GPT does not log. Set it to val_loss or step.")
    if saving.get("save_top_k", 3) != 0:
        saving.save_last = True  # a time limit, a preemption and the run's end all save through it
    filename = saving.get("filename") or f"{name}--{{{monitor}:.4f}}-{{epoch}}"
    if not trainer.limit_val_batches:
        filename = re.sub(r"-?\{val_loss[^}]*\}", "", filename)
        if not saving.get("every_n_train_steps"):
            saving.every_n_train_steps = trainer.val_check_interval  # NeMo saves only after a validation
    if saving.get("every_n_train_steps"):
        saving.every_n_epochs = 0  # Lightning takes one trigger, and NeMo's default is this one
    # NeMo does not save under a name that is taken, and says so only in passing.
    saving.filename = filename if re.search(r"\{step[:}]", filename) else f"{filename}-{{step}}"


def _count_or_share(trainer: DictConfig, key: str) -> Any:
    value = 1.0 if trainer.get(key) is None else trainer[key]
    if not (_is_count(value) or (isinstance(value, float) and 0 <= value <= 1)):
        raise FIMError(f"trainer.{key} must be a whole number, or a share from 0.0 to 1.0, not {value!r}.")
    return value


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
