"""Chooses the checkpoint to resume from, and lets the learning rate follow the job's present schedule."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from nemo.utils import logging
from nemo.utils.model_utils import inject_model_parallel_rank
from omegaconf import DictConfig, open_dict

from nemo_fim.errors import FIMError
from nemo_fim.hosts.nemo.epochs import set_steps
from nemo_fim.hosts.nemo.saved import Saved, latest_checkpoint, read_checkpoint

_STARTED_FROM = "started_from_ckpt"
_PROGRESS_KEYS = ("last_epoch", "_step_count", "_last_lr")


def choose_checkpoint(
    check_resume: Callable[..., None],
    config: DictConfig,
    trainer: Any,
    log_dir: str,
    resume_if_exists: bool = False,
    resume_past_end: bool = False,
    resume_ignore_no_checkpoint: bool = False,
    dirpath: str | None = None,
    resume_from_checkpoint: str | None = None,
) -> None:
    """Stands before NeMo's `check_resume`, which goes by names and fails on two that end in "last"."""
    folder = Path(dirpath or Path(log_dir, "checkpoints"))
    # NeMo keeps the say over remote folders, and over checkpoints that are files.
    if resume_if_exists and "://" not in str(dirpath) and not any(folder.rglob("*.ckpt")):
        latest = latest_checkpoint(folder)
        if not (latest or resume_from_checkpoint or resume_ignore_no_checkpoint):
            raise FIMError(
                f"{folder} has no checkpoint to resume from. Check the folder, or set "
                "exp_manager.resume_ignore_no_checkpoint=true to start from the first step."
            )
        resume_if_exists, resume_from_checkpoint = False, str(latest) if latest else resume_from_checkpoint
    options = (resume_if_exists, resume_past_end, resume_ignore_no_checkpoint, dirpath, resume_from_checkpoint)
    check_resume(trainer, log_dir, *options)
    if trainer.ckpt_path and Path(trainer.ckpt_path).is_dir() and (saved := read_checkpoint(trainer.ckpt_path)):
        _fit_to_checkpoint(config, trainer, saved)


def resumed_from(model: Any) -> Saved | None:
    """None for a new run, which `restore_from_ckpt` starts too."""
    if not (path := model.trainer.ckpt_path) or model.continue_training:
        return None
    return read_checkpoint(str(path), inject_model_parallel_rank(str(path)))


def _fit_to_checkpoint(config: DictConfig, trainer: Any, saved: Saved) -> None:
    weights = config.model.get("restore_from_ckpt")
    if weights and weights in (saved.model.get("restore_from_ckpt"), saved.model.get(_STARTED_FROM)):
        # The run has begun from these weights already. NeMo would begin it again at every requeue.
        with open_dict(config):
            config.model.update({_STARTED_FROM: weights, "restore_from_ckpt": None})
    if config.epochs and not config.model.get("restore_from_ckpt"):
        set_steps(config, done=saved.done)  # earlier steps may have had another batch size
        trainer.fit_loop.epoch_loop.max_steps = config.trainer.max_steps


class FollowSchedule(Callback):
    """Lightning restores the whole schedule from a checkpoint, so a new length or rate would be ignored."""

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        # Only NeMo's own schedules, which have `max_steps`, give the rate from the step alone.
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs if hasattr(each.scheduler, "max_steps")]
        self._configured = [(scheduler, copy.deepcopy(_shape(scheduler))) for scheduler in schedulers]

    def on_train_start(self, trainer: Any, model: Any) -> None:
        for scheduler, configured in self._configured:
            if (restored := _shape(scheduler)) == configured or model.reset_lr:
                continue
            groups = scheduler.optimizer.param_groups
            before = groups[0]["lr"]
            scheduler.load_state_dict(configured | {"last_epoch": scheduler.last_epoch - 1})
            for group, rate in zip(groups, scheduler.base_lrs, strict=True):
                group["initial_lr"] = rate
            scheduler.step()
            logging.info(
                f"nemo-fim: the learning rate follows the new schedule, of {scheduler.max_steps:,} steps in place of "
                f"{restored['max_steps']:,}: it was {before:.6g} and is now {groups[0]['lr']:.6g}"
            )


def _shape(scheduler: Any) -> dict[str, Any]:
    return {key: value for key, value in scheduler.state_dict().items() if key not in _PROGRESS_KEYS}
