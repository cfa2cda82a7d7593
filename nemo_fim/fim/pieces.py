"""Divides a window into pieces, each the visible part of one file, and looks past the window for their true ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_fim.formats.vocabulary import Vocabulary

_FIRST_SCAN = 4096


class Stored(Protocol):
    """One sequence of a corpus. Only the slices that are asked for need be read."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> NDArray[Any]: ...


class Excerpt(NamedTuple):
    """The part of one stored sequence that lies in a window."""

    stored: Stored
    start: int
    stop: int
    place: int
    """Numbers this occurrence of the sequence; each epoch's has another."""

    sequence: int = 0
    """Which sequence of the corpus it is."""


@dataclass(slots=True)
class Piece:
    start: int
    stop: int
    """Where its text lies in the window."""

    separator: int | None
    """The EOD or file separator that follows it in the window."""

    excerpt: Excerpt
    shift: int
    """Add it to a position in the window to get the position in the stored sequence."""

    origin: int
    document_origin: int
    """Where its file and its document truly start, in the stored sequence."""

    holds_sentinel: bool = False

    @property
    def starts_file(self) -> bool:
        return self.start + self.shift == self.origin

    @property
    def ends_file(self) -> bool:
        return self.separator is not None or self.stop + self.shift == len(self.excerpt.stored)

    @property
    def follows_separator(self) -> bool:
        return self.origin != self.document_origin


class Divider:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._eod, self._separator = vocabulary.eod, vocabulary.separator
        self._sentinels = frozenset(vocabulary.sentinels.values())
        self._enders = (self._eod,) if self._separator is None else (self._eod, self._separator)
        self._is_mark = np.zeros(len(vocabulary.codec.spellings), dtype=bool)
        self._is_mark[[*self._enders, *self._sentinels]] = True

    def divide(self, window: NDArray[np.int64], excerpts: Sequence[Excerpt]) -> list[Piece]:
        positions = self._is_mark.take(window).nonzero()[0]
        marks = zip(positions.tolist(), window[positions].tolist(), strict=True)
        past_the_end = (len(window), 0)
        position, mark = next(marks, past_the_end)
        pieces, start = [], 0
        for excerpt in excerpts:
            shift = excerpt.start - start
            stop = excerpt.stop - shift
            origin, document_origin = self._origins(excerpt) if excerpt.start else (0, 0)
            holds_sentinel = False
            while position < stop:
                if mark in self._sentinels:
                    holds_sentinel = True
                else:
                    pieces.append(Piece(start, position, mark, excerpt, shift, origin, document_origin, holds_sentinel))
                    start, holds_sentinel = position + 1, False
                    origin = start + shift
                    if mark == self._eod:
                        document_origin = origin
                position, mark = next(marks, past_the_end)
            if start < stop:
                pieces.append(Piece(start, stop, None, excerpt, shift, origin, document_origin, holds_sentinel))
            start = stop
        return pieces

    def closing(self, piece: Piece) -> int:
        """The separator that ends the piece's file, in the window or beyond it. EOD if none is stored."""
        if piece.separator is not None:
            return piece.separator
        if self._separator is None:
            return self._eod
        stored, stop = piece.excerpt.stored, self.file_stop(piece)
        return int(stored[stop : stop + 1][0]) if stop < len(stored) else self._eod

    def is_in_repository(self, piece: Piece) -> bool:
        """Whether its document has a file separator anywhere."""
        return piece.follows_separator or self.closing(piece) != self._eod

    def file_stop(self, piece: Piece) -> int:
        """Where the piece's file ends, in the stored sequence."""
        stored, start, size = piece.excerpt.stored, piece.stop + piece.shift, _FIRST_SCAN
        while piece.separator is None and start < len(stored):
            found = _positions(stored[start : start + size], self._enders)
            if len(found):
                return start + int(found[0])
            start, size = start + size, size * 4
        return min(start, len(stored))

    def _origins(self, excerpt: Excerpt) -> tuple[int, int]:
        origin = _after_last(excerpt.stored, excerpt.start, self._enders)
        return origin, origin if self._separator is None else _after_last(excerpt.stored, origin, (self._eod,))


def _positions(ids: NDArray[Any], wanted: tuple[int, ...]) -> NDArray[np.intp]:
    matches = ids == wanted[0]
    for token in wanted[1:]:
        matches |= ids == token
    return matches.nonzero()[0]


def _after_last(stored: Stored, stop: int, wanted: tuple[int, ...]) -> int:
    size = _FIRST_SCAN
    while stop > 0:
        start = max(stop - size, 0)
        found = _positions(stored[start:stop], wanted)
        if len(found):
            return start + int(found[-1]) + 1
        stop, size = start, size * 4
    return 0
