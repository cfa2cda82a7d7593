"""Counts a job's training tokens from its index files, and turns `epochs` into steps."""

import math
import re
from typing import Any

import numpy as np
from omegaconf import DictConfig, ListConfig

from nemo_fim.corpus.indexed import IndexedCorpus
from nemo_fim.corpus.trained_ranges import packed_samples, read_trained_ranges
from nemo_fim.errors import FIMError


def split_blend(blend: Any) -> list[tuple[float | None, str]]:
    """NeMo's list of paths, or of weights and paths in turn."""
    items = list(blend) if isinstance(blend, list | ListConfig) else [blend]
    try:
        return [(float(weight), str(path)) for weight, path in zip(items[::2], items[1::2], strict=True)]
    except ValueError:
        return [(None, str(path)) for path in items]


def tokens_per_epoch(data: DictConfig) -> int:
    """Of all the training data together. Packed rows count with their padding."""
    blend, share = data.get("data_prefix"), 1.0
    if not blend:
        raise FIMError("Epochs need a corpus. Add +data=FOLDER, or set trainer.max_steps instead.")
    if isinstance(blend, DictConfig):
        blend = blend.get("train")
    elif shares := [float(number) for number in re.findall(r"[.0-9]+", str(data.splits_string))]:
        share = shares[0] / (sum(shares) or 1)
    total = 0
    for _weight, prefix in split_blend(blend):
        corpus = IndexedCorpus(prefix.strip())
        lengths = corpus.lengths[: round(share * len(corpus))]
        is_rows = read_trained_ranges(prefix.strip()) is not None
        total += (
            packed_samples(lengths, data.seq_length + 1) * data.seq_length
            if is_rows
            else int(lengths.sum(dtype=np.int64))
        )
    return total


def set_steps(config: DictConfig, tokens: int | None = None) -> None:
    """`epochs` wins over trainer.max_steps. With neither, the job is one epoch. `tokens` stands in for a corpus."""
    trainer, model, epochs = config.trainer, config.model, config.get("epochs")
    if epochs is None and trainer.get("max_steps") is not None:
        return
    if epochs is None:
        epochs = config.epochs = max(trainer.get("max_epochs") or 1, 1)
    if isinstance(epochs, bool) or not isinstance(epochs, int | float) or not 0 < epochs < math.inf:
        raise FIMError(f"epochs must be a number above 0, not {epochs!r}.")
    if model.get("rampup_batch_size"):
        raise FIMError("epochs cannot be counted with model.rampup_batch_size. Set trainer.max_steps instead.")
    per_step = model.global_batch_size * model.data.seq_length
    trainer.max_steps = max(math.ceil(epochs * (tokens or tokens_per_epoch(model.data)) / per_step), 1)
