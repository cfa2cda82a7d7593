"""The member of a blend that holds instruction rows: whole rows in each sample, with loss on their answers."""

import hashlib
import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.corpus.rows import pack, read_trained_ranges
from nemo_fim.datasets.gpt import GPTFIMDataset
from nemo_fim.errors import FIMError
from nemo_fim.fim.pieces import Excerpt
from nemo_fim.fim.sample import Sample

logger = logging.getLogger(__name__)


class PackedRows(GPTFIMDataset):
    """`GPTFIMDataset` becomes this for a prefix that has trained ranges. Rows are never cut or transformed."""

    _holds_rows = True

    def _sample(self, idx: int) -> Sample:
        excerpts = self._excerpts(idx)
        ids = np.concatenate([excerpt.stored[:] for excerpt in excerpts], dtype=np.int64)
        trained, at = np.zeros(len(ids), dtype=bool), 0
        for excerpt in excerpts:
            start, stop, is_fim = self._ranges[excerpt.sequence].tolist()
            trained[at + (0 if is_fim and self._transform.settings.loss == "all" else start) : at + stop] = True
            at += excerpt.stop
        return Sample(ids, [], own_mask=trained)

    def _excerpts(self, idx: int) -> list[Excerpt]:
        first, stop = self.sample_index[idx : idx + 2].tolist()
        rows = enumerate(self.document_index[first:stop].tolist(), first)
        return [Excerpt(stored := self._sequences[row], 0, len(stored), place, row) for place, row in rows]

    def _build_document_sample_shuffle_indices(self) -> tuple[NDArray[Any], ...]:
        """The rows of every epoch in a new order, and where each sample starts among them. Too quick to cache."""
        ranges = read_trained_ranges(self.dataset_path)
        assert ranges is not None
        self._ranges, self._index_files = ranges, [None]
        self._fingerprint = hashlib.sha256(self._fingerprint.encode() + ranges.tobytes()).hexdigest()[:32]
        self._identify()
        room, lengths = self.config.sequence_length + self.config.add_extra_token_to_sequence, self._sequences.lengths
        rows = self.indices[lengths[self.indices] <= room]
        if too_long := len(self.indices) - len(rows):
            message = (
                f"{too_long:,} of the {len(self.indices):,} rows of {self.dataset_path} are longer than a sample of "
                f"{room:,} tokens, and are left out. Raise the length, or prepare them with --max-tokens {room} "
                "--long-rows truncate."
            )
            if not len(rows):
                raise FIMError(message)
            logger.warning(message)
        key = hashlib.sha256(f"{self.config.random_seed} {self.index_split.name} {self._fingerprint}".encode()).digest()
        dice = np.random.RandomState(np.frombuffer(key, "<u4"))
        # A sample holds at most `room` tokens, so this many epochs give enough of them.
        epochs = (self.num_samples or 0) * room // int(lengths[rows].sum(dtype=np.int64)) + 1
        order = np.concatenate([dice.permutation(rows) for _ in range(epochs)])
        firsts = pack(lengths[order], room)
        return order, firsts, np.zeros(0, dtype=np.int32)
