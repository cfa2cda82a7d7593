"""Reads, checks and fingerprints the sequences of one of megatron-core's low-level datasets."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.errors import WrongTokenizer
from nemo_fim.fim.pieces import Stored

_BLOCKS = 256
_FINGERPRINT_BLOCK = 1 << 15
_RANGE_CHECK_BLOCK = 1 << 19
"""In tokens. A corpus of up to `_BLOCKS` blocks is read whole; a larger one at that many evenly spaced places."""


class LazySequence:
    """A sequence in a file that is not memory-mapped, where reading all of it would cost."""

    def __init__(self, dataset: Any, sequence: int) -> None:
        self._dataset, self._sequence = dataset, sequence

    def __len__(self) -> int:
        return int(self._dataset.sequence_lengths[self._sequence])

    def __getitem__(self, part: slice, /) -> NDArray[Any]:
        start, stop, _ = part.indices(len(self))
        return self._dataset.get(self._sequence, offset=start, length=max(stop - start, 0))


class Sequences:
    """Gives each sequence as something to slice."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.lengths = dataset.sequence_lengths
        self._mapped = None
        if hasattr(dataset, "bin_reader"):
            self._pointers, self._itemsize = dataset.index.sequence_pointers, dataset.index.dtype_size
            self._total = int(self._pointers[-1]) // self._itemsize + int(self.lengths[-1])
            if dataset.mmap:
                self._mapped = self._read(0, self._total)

    def __getitem__(self, sequence: int) -> Stored:
        if self._mapped is not None:
            start = self._pointers.item(sequence) // self._itemsize
            return self._mapped[start : start + self.lengths.item(sequence)]
        if hasattr(self._dataset, "bin_reader"):
            return LazySequence(self._dataset, sequence)
        return self._dataset[sequence]

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Sequences, (self._dataset,)

    def fingerprint(self) -> str:
        """Covers every sequence's length, and the ids or a sample of them. Not where the files lie."""
        digest = hashlib.sha256(np.ascontiguousarray(self.lengths).data)
        for block in self._blocks(_FINGERPRINT_BLOCK):
            digest.update(block.astype("<i4").data)
        return digest.hexdigest()[:32]

    def check_ids(self, vocab_size: int, path: str | None) -> None:
        for block in self._blocks(_RANGE_CHECK_BLOCK):
            if (worst := block.max()) >= vocab_size or (worst := block.min()) < 0:
                raise WrongTokenizer(
                    f"{path}.bin holds id {worst}, but the tokenizer has {vocab_size} tokens. "
                    "Use the tokenizer that the corpus was made with, or prepare the corpus again."
                )

    def _blocks(self, size: int) -> Iterator[NDArray[Any]]:
        if not hasattr(self._dataset, "bin_reader"):
            yield from (self._dataset[sequence] for sequence in range(min(_BLOCKS, len(self.lengths))))
            return
        for start in range(0, self._total, max(size, self._total // _BLOCKS)):
            yield self._read(start, min(size, self._total - start))

    def _read(self, start: int, count: int) -> NDArray[Any]:
        return self._dataset.bin_reader.read(
            dtype=self._dataset.index.dtype, count=count, offset=start * self._itemsize
        )
