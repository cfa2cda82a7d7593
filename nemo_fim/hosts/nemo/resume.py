"""Keeps the data position, and what the samples depend on, inside each checkpoint."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from megatron.core import dist_checkpointing
from nemo.utils import logging
from nemo.utils.model_utils import inject_model_parallel_rank

from nemo_fim.datasets.blends import leaves
from nemo_fim.datasets.gpt import GPTFIMDataset
from nemo_fim.errors import FIMError

STATE_KEY = "nemo_fim"
FORMAT_VERSION = 1
_ALLOW = "allow_changed_resume"


class DataPosition(Callback):
    """Stock NeMo ignores the state of a callback that it does not have, so it can still load these checkpoints."""

    def on_save_checkpoint(self, trainer: Any, model: Any, checkpoint: dict[str, Any]) -> None:
        if not hasattr(model, "_train_ds"):
            return
        steps = trainer.global_step - model.init_global_step
        consumed = model.prev_consumed_samples if model.rampup_batch_size else model.compute_consumed_samples(steps)
        record = {"format_version": FORMAT_VERSION, "consumed_samples": consumed, "identity": identity(model)}
        checkpoint.setdefault("callbacks", {})[STATE_KEY] = json.dumps(record)

    @property
    def state_key(self) -> str:
        return STATE_KEY


def identity(model: Any) -> dict[str, Any]:
    """All that training sample `i` depends on. No paths, since a corpus may move."""
    members = leaves(model._train_ds)
    facts = {
        "add_fim": isinstance(members[0], GPTFIMDataset),
        "seed": model.cfg.seed,
        "sample count (max_steps × global_batch_size)": model.trainer.max_steps * model.cfg.global_batch_size,
        "seq_length": model.cfg.data.seq_length,
    }
    if not facts["add_fim"]:
        return facts
    config = members[0].config
    facts |= {
        "corpus": [member._fingerprint[:16] for member in members],
        "blend weights": [round(float(weight), 9) for weight in getattr(model._train_ds, "weights", [1])],
        "training documents (splits_string)": [[int(member.indices[0]), len(member.indices)] for member in members],
        "tokenizer": members[0]._transform.vocabulary.codec.tokenizer.fingerprint[:16],
        "no_seqlen_plus_one_input_tokens": not config.add_extra_token_to_sequence,
        "dataloader_type": model.cfg.data.get("dataloader_type"),
        **{key: bool(getattr(config, key)) for key in ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")},
    }
    described = [member._transform.settings.describe() for member in members]
    for key in described[0]:
        values = [settings[key] for settings in described]
        facts[f"fim.{key}"] = values[0] if all(value == values[0] for value in values) else values
    return facts


def stored_position(path: str) -> int | None:
    record = _record(str(path))
    return None if record is None else record["consumed_samples"]


def check_unchanged(model: Any) -> None:
    path = model.trainer.ckpt_path
    if not path or model.continue_training:  # restore_from_ckpt starts a new run from old weights
        return
    record, now = _record(str(path)), identity(model)
    if record is None:
        logging.warning(f"nemo-fim: {path} has no record of its data, so changes since then cannot be detected.")
        return
    if not (record["identity"]["add_fim"] or now["add_fim"]):
        return
    changes = "; ".join(
        f"{key} was {was!r} and is now {now[key]!r}"
        for key, was in record["identity"].items()
        if key in now and was != now[key]
    )
    if changes and not model.cfg.data.get(_ALLOW):
        raise FIMError(
            f"Resuming from {path} would not continue the same samples: {changes}. Restore the old values, or add "
            f"++model.data.{_ALLOW}=true to go on from the same position, repeating or skipping some data."
        )
    if changes:
        logging.warning(f"nemo-fim: resuming with changes, as {_ALLOW} permits: {changes}.")


@cache
def _record(path: str) -> dict[str, Any] | None:
    folder = Path(path.removesuffix(".ckpt"))
    if folder.is_dir() or (folder := Path(path)).is_dir():
        common = dist_checkpointing.load_common_state_dict(folder)
    elif (file := Path(inject_model_parallel_rank(path))).is_file():
        common = torch.load(file, map_location="cpu", mmap=True, weights_only=False)
    elif "://" in path:
        return None
    else:
        raise FIMError(f"The checkpoint {path} does not exist. Check resume_from_checkpoint.")
    if STATE_KEY not in common.get("callbacks", {}):
        return None
    record = json.loads(common["callbacks"][STATE_KEY])
    if record["format_version"] > FORMAT_VERSION:
        raise FIMError(f"{path} was written by a later nemo-fim (format {record['format_version']}). Upgrade nemo-fim.")
    return record
