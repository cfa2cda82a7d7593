"""Serves a corpus of instruction rows: whole rows in each sample, with loss on their answers."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.corpus.trained_ranges import pack
from nemo_fim.errors import FIMError
from nemo_fim.fim.draws import shuffler
from nemo_fim.fim.pieces import Excerpt
from nemo_fim.fim.sample import Sample
from nemo_fim.sampling.sequences import Sequences

logger = logging.getLogger(__name__)


class PackedRows:
    """Each epoch has the rows in a new order. They are never cut or transformed."""

    def __init__(self, sequences: Sequences, ranges: NDArray[Any], loss: str) -> None:
        self._sequences, self.ranges, self._loss = sequences, ranges, loss

    def arrange(self, rows: NDArray[Any], room: int, samples: int | None, key: str, path: str | None) -> None:
        """Enough whole epochs for `samples` samples of `room` ids. This is too quick to need a cache."""
        lengths = self._sequences.lengths
        fitting = rows[lengths[rows] <= room]
        if too_long := len(rows) - len(fitting):
            message = (
                f"{too_long:,} of the {len(rows):,} rows of {path} are longer than a sample of {room:,} tokens, and "
                f"are left out. Raise the length, or prepare them with --max-tokens {room} --long-rows truncate."
            )
            if not len(fitting):
                raise FIMError(message)
            logger.warning(message)
        rng = shuffler(key)
        epochs = (samples or 0) * room // int(lengths[fitting].sum(dtype=np.int64)) + 1
        self.order = np.concatenate([rng.permutation(fitting) for _ in range(epochs)])
        self.firsts = pack(lengths[self.order], room)
        self.samples_per_epoch = (len(self.firsts) - 1) / epochs

    def excerpts(self, index: int) -> list[Excerpt]:
        index = range(len(self.firsts) - 1)[index]
        first, stop = self.firsts[index : index + 2].tolist()
        rows = enumerate(self.order[first:stop].tolist(), first)
        return [Excerpt(stored := self._sequences[row], 0, len(stored), place, row) for place, row in rows]

    def sample(self, index: int) -> Sample:
        excerpts = self.excerpts(index)
        ids = np.concatenate([excerpt.stored[:] for excerpt in excerpts], dtype=np.int64)
        trained, at = np.zeros(len(ids), dtype=bool), 0
        for excerpt in excerpts:
            start, stop, is_fim = self.ranges[excerpt.sequence].tolist()
            trained[at + (0 if is_fim and self._loss == "all" else start) : at + stop] = True
            at += excerpt.stop
        return Sample(ids, [], own_mask=trained)
