"""Finds the n-th character, newline or byte of a run of tokens without decoding it."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.fim.window import Point, Window
from nemo_fim.tokenizer.codec import Codec


class Ruler:
    """Counts one kind of unit from the start of token `start` up to token `stop`."""

    __slots__ = ("_ends", "_start", "_stop", "_window", "total")

    def __init__(self, window: Window, start: int, stop: int) -> None:
        self._window, self._start, self._stop = window, start, stop
        self._ends = np.add.accumulate(self._counts(window.codec).take(window.array[start:stop])).data
        self.total: int = self._ends[-1] if stop > start else 0

    def point(self, unit: int) -> Point:
        """Where a unit starts. One past the last unit is the end."""
        index = bisect_right(self._ends, unit)
        if unit >= self.total:
            return (self._stop, 0)
        within = unit - self._ends[index - 1] if index else unit
        return (self._start + index, self._offsets(self._start + index)[within])

    def units_before(self, point: Point) -> int:
        index, offset = point
        before = self._ends[index - self._start - 1] if index > self._start else 0
        return before + (bisect_left(self._offsets(index), offset) if offset else 0)

    def _counts(self, codec: Codec) -> NDArray[Any]:
        """How many units each token of the vocabulary has."""
        raise NotImplementedError

    def _offsets(self, index: int) -> Sequence[int]:
        """The byte offsets at which units start, in one token of the window."""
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
        return [offset for offset, byte in enumerate(spelling) if byte & 0xC0 != 0x80]  # UTF-8's first bytes


class Newlines(Ruler):
    __slots__ = ()

    def _counts(self, codec: Codec) -> NDArray[Any]:
        return codec.newline_counts

    def _offsets(self, index: int) -> Sequence[int]:
        spelling = self._window.spelling(index)
        if spelling.count(b"\n") == 1:
            return (spelling.index(b"\n"),)
        return [offset for offset, byte in enumerate(spelling) if byte == ord("\n")]


class Bytes(Ruler):
    __slots__ = ()

    def _counts(self, codec: Codec) -> NDArray[Any]:
        return codec.byte_counts

    def _offsets(self, index: int) -> Sequence[int]:
        return range(len(self._window.spelling(index)))
