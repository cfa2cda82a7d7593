"""Finds the n-th character, newline or byte of a run of tokens without decoding it."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.tokenizer.codec import Codec

Position = tuple[int, int]
"""A token's index and a byte offset inside that token. The end of a token is the start of the next."""


class Window:
    """The ids of one sample before the transform."""

    __slots__ = ("array", "codec", "ids")

    def __init__(self, array: NDArray[np.int64], codec: Codec) -> None:
        self.array = array
        self.ids = array.data  # a memoryview: far quicker than NumPy for single items and slices
        self.codec = codec

    def spelling(self, index: int) -> bytes:
        return self.codec.spellings[self.ids[index]]

    def after(self, position: Position) -> Position:
        """One byte further on."""
        index, offset = position
        return (index, offset + 1) if offset + 1 < len(self.spelling(index)) else (index + 1, 0)

    def cluster(self, index: int, start: int, stop: int) -> tuple[int, int, bool]:
        """The tokens around `index` that share characters, and whether they spell whole ones."""
        ids, continues = self.ids, self.codec.continues
        low, high = index, index + 1
        while low > start and continues[ids[low]]:
            low -= 1
        while high < stop and continues[ids[high]]:
            high += 1
        try:
            self.codec.spell(ids[low:high]).decode()
        except UnicodeDecodeError:
            return low, high, False
        return low, high, True


class Ruler:
    """Counts one kind of unit from the start of token `start` up to token `stop`."""

    __slots__ = ("_ends", "_start", "_stop", "_window", "total")

    def __init__(self, window: Window, start: int, stop: int) -> None:
        self._window, self._start, self._stop = window, start, stop
        self._ends = np.add.accumulate(self._counts(window.codec)[window.array[start:stop]]).data
        self.total: int = self._ends[-1] if stop > start else 0

    def position(self, unit: int) -> Position:
        """Where a unit starts. One past the last unit is the end."""
        index = bisect_right(self._ends, unit)
        if unit >= self.total:
            return (self._stop, 0)
        within = unit - self._ends[index - 1] if index else unit
        return (self._start + index, self._offsets(self._start + index)[within])

    def units_before(self, position: Position) -> int:
        index, offset = position
        before = self._ends[index - self._start - 1] if index > self._start else 0
        return before + bisect_right(self._offsets(index), offset - 1) if offset else before

    def _counts(self, codec: Codec) -> NDArray[Any]:
        raise NotImplementedError

    def _offsets(self, index: int) -> Sequence[int]:
        raise NotImplementedError


class Characters(Ruler):
    """A special token counts as one character."""

    __slots__ = ()

    def _counts(self, codec: Codec) -> NDArray[Any]:
        return codec.character_counts

    def _offsets(self, index: int) -> Sequence[int]:
        spelling = self._window.spelling(index)
        if spelling.isascii():
            return range(len(spelling))
        return [offset for offset, byte in enumerate(spelling) if byte & 0xC0 != 0x80]


class Newlines(Ruler):
    __slots__ = ()

    def _counts(self, codec: Codec) -> NDArray[Any]:
        return codec.newline_counts

    def _offsets(self, index: int) -> Sequence[int]:
        spelling = self._window.spelling(index)
        if spelling.count(b"\n") == 1:
            return (spelling.index(b"\n"),)
        return [offset for offset, byte in enumerate(spelling) if byte == 10]


class Bytes(Ruler):
    __slots__ = ()

    def _counts(self, codec: Codec) -> NDArray[Any]:
        return codec.byte_counts

    def _offsets(self, index: int) -> Sequence[int]:
        return range(len(self._window.spelling(index)))
