"""Sees to it that a job which exits with 0 has a checkpoint of its last step."""

import signal
import time
import uuid
from pathlib import Path
from typing import Any

import torch.distributed
from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from nemo_fim.errors import FIMError, stopping_on_user_error
from nemo_fim.hosts.nemo.saved import STATE_KEY

SECONDS_TO_SEE_A_FILE = 60
"""A network file system may take this long to show one node what another wrote."""


class DataPosition(Callback):
    """Stock NeMo ignores the state of a callback that it does not have, so it can still load these checkpoints."""

    def on_save_checkpoint(self, trainer: Any, model: Any, checkpoint: dict[str, Any]) -> None:
        if (history := getattr(model, "fim_history", None)) is not None:
            consumed = model.compute_consumed_samples(trainer.global_step - model.init_global_step)
            checkpoint.setdefault("callbacks", {})[STATE_KEY] = history.to_json(consumed)

    @property
    def state_key(self) -> str:
        return STATE_KEY


class SaveLastStep(Callback):
    """NeMo counts on a validation to have saved a last step that was due for one, and that may not have run."""

    def setup(self, trainer: Any, model: Any, stage: str) -> None:
        if (saver := trainer.checkpoint_callback) and saver.save_last and "://" not in str(saver.dirpath):
            with stopping_on_user_error():
                _check_folder(Path(saver.dirpath))

    def on_train_end(self, trainer: Any, model: Any) -> None:
        if (saver := trainer.checkpoint_callback) and trainer.global_step > model.init_global_step:
            metrics = saver._monitor_candidates(trainer)
            if saver.last_model_path != saver.format_checkpoint_name(metrics, saver.CHECKPOINT_NAME_LAST):
                saver._save_last_checkpoint(trainer, metrics)

    def teardown(self, trainer: Any, model: Any, stage: str) -> None:
        _finish_saves(trainer)  # the time limit leaves the trainer by this way

    def on_exception(self, trainer: Any, model: Any, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):
            exception.code = 128 + signal.SIGTERM  # Lightning would exit with 0, having saved nothing
        elif isinstance(exception, SystemExit) and not exception.code:  # NeMo has saved on a preemption
            _finish_saves(trainer)


def _finish_saves(trainer: Any) -> None:
    """With `async_save`, a checkpoint is whole only once this has run."""
    if finish := getattr(trainer.strategy.checkpoint_io, "maybe_finalize_save_checkpoint", None):
        finish(blocking=True)


def _check_folder(folder: Path) -> None:
    """Each rank writes its own part of a checkpoint, so all must be able to write to the same folder."""
    names = [f".nemo-fim-{uuid.uuid4().hex}"]
    torch.distributed.broadcast_object_list(names)
    mark, is_first = folder / names[0], torch.distributed.get_rank() == 0
    problem = _try_to_write(mark) if is_first else None
    if not any(problems := _gather(problem)):
        deadline = time.monotonic() + SECONDS_TO_SEE_A_FILE
        while not mark.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        problems = _gather(None if mark.exists() else "does not see what rank 0 writes there")
        if is_first:
            mark.unlink()
    if failed := [f"rank {rank} {problem}" for rank, problem in enumerate(problems) if problem]:
        raise FIMError(
            f"Checkpoints cannot be saved in {folder}: {failed[0]}. Set exp_manager.explicit_log_dir to a folder "
            "that every node shares and can write to."
        )


def _try_to_write(path: Path) -> str | None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("nemo-fim checks that this folder is shared.\n")
    except OSError as error:
        return f"cannot write there ({error.strerror})"
    return None


def _gather(value: str | None) -> list[str | None]:
    values: list[str | None] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
