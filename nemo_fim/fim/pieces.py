"""Divides a window into pieces, each the visible part of one file, and looks past the window for their true ends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nemo_fim.errors import FIMError
from nemo_fim.fim.window import WindowIndex
from nemo_fim.formats.vocabulary import Vocabulary

StoredIndex: TypeAlias = int
"""A token, counted from the start of its sequence."""

_FIRST_SCAN = 4096
"""In tokens. A search beyond the window reads this many, then four times as many each time."""


class Stored(Protocol):
    """One sequence of a corpus. Only the slices that are asked for need be read."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> NDArray[Any]: ...


class Excerpt(NamedTuple):
    """The part of one stored sequence that lies in a window."""

    stored: Stored
    start: StoredIndex
    stop: StoredIndex
    place: int
    """Numbers this occurrence of the sequence; each epoch's has another."""

    sequence: int = 0
    """Which sequence of the corpus it is."""


def window_ids(excerpts: Sequence[Excerpt]) -> NDArray[np.int64]:
    return np.concatenate([excerpt.stored[excerpt.start : excerpt.stop] for excerpt in excerpts], dtype=np.int64)


@dataclass(slots=True)
class Piece:
    """The part of one file that lies in a window."""

    start: WindowIndex
    stop: WindowIndex
    separator: int | None
    """The EOD or file separator at `stop`. None if the window or the sequence ends first."""

    excerpt: Excerpt
    stored_start: StoredIndex
    """The same token as `start`."""

    file_start: StoredIndex
    document_start: StoredIndex
    """Where its file and its document truly start, which may be before the window."""

    holds_sentinel: bool

    @property
    def stored_stop(self) -> StoredIndex:
        return self.stored_start + (self.stop - self.start)

    @property
    def unseen_tokens(self) -> int:
        """How many tokens of its file lie before the window."""
        return self.stored_start - self.file_start

    @property
    def starts_file(self) -> bool:
        return self.stored_start == self.file_start

    @property
    def ends_file(self) -> bool:
        return self.separator is not None or self.stored_stop == len(self.excerpt.stored)

    @property
    def follows_separator(self) -> bool:
        return self.file_start != self.document_start


class Divider:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._eod, self._separator = vocabulary.eod, vocabulary.separator
        self._sentinels = frozenset(vocabulary.sentinels.values())
        self._file_enders = (self._eod,) if self._separator is None else (self._eod, self._separator)
        self._is_mark = np.zeros(len(vocabulary.codec.spellings), dtype=bool)
        self._is_mark[[*self._file_enders, *self._sentinels]] = True

    def divide(self, window: NDArray[np.int64], excerpts: Sequence[Excerpt]) -> list[Piece]:
        """A piece ends at EOD, at a file separator, and where its excerpt does."""
        marks, no_more_marks = self._marks(window), (len(window), 0)
        index, token = next(marks, no_more_marks)
        pieces, start = [], 0
        for excerpt in excerpts:
            excerpt_stop = start + (excerpt.stop - excerpt.start)
            stored_start, holds_sentinel = excerpt.start, False
            file_start, document_start = self._true_starts(excerpt) if excerpt.start else (0, 0)
            while index < excerpt_stop:
                if token in self._sentinels:
                    holds_sentinel = True
                else:
                    pieces.append(
                        Piece(start, index, token, excerpt, stored_start, file_start, document_start, holds_sentinel)
                    )
                    file_start = stored_start = stored_start + (index + 1 - start)
                    start, holds_sentinel = index + 1, False
                    if token == self._eod:
                        document_start = file_start
                index, token = next(marks, no_more_marks)
            if start < excerpt_stop:
                pieces.append(
                    Piece(start, excerpt_stop, None, excerpt, stored_start, file_start, document_start, holds_sentinel)
                )
            start = excerpt_stop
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

    def file_stop(self, piece: Piece) -> StoredIndex:
        """Where the piece's file truly ends."""
        stored, start, size = piece.excerpt.stored, piece.stored_stop, _FIRST_SCAN
        while piece.separator is None and start < len(stored):
            found = _positions(stored[start : start + size], self._file_enders)
            if len(found):
                return start + int(found[0])
            start, size = start + size, size * 4
        return min(start, len(stored))

    def _marks(self, window: NDArray[np.int64]) -> Iterator[tuple[WindowIndex, int]]:
        """Each sentinel, EOD and file separator of the window, after its index."""
        try:
            indices = self._is_mark.take(window).nonzero()[0]
        except IndexError:
            raise FIMError(
                f"The corpus holds id {window.max()}, but the tokenizer has {len(self._is_mark)} tokens. "
                "Use the tokenizer that the corpus was made with."
            ) from None
        return zip(indices.tolist(), window[indices].tolist(), strict=True)

    def _true_starts(self, excerpt: Excerpt) -> tuple[StoredIndex, StoredIndex]:
        """Those of the file and of the document in which an excerpt begins."""
        file_start = _after_last(excerpt.stored, excerpt.start, self._file_enders)
        if self._separator is None:
            return file_start, file_start
        return file_start, _after_last(excerpt.stored, file_start, (self._eod,))


def _positions(ids: NDArray[Any], wanted: tuple[int, ...]) -> NDArray[np.intp]:
    matches = ids == wanted[0]
    for token in wanted[1:]:
        matches |= ids == token
    return matches.nonzero()[0]


def _after_last(stored: Stored, stop: StoredIndex, wanted: tuple[int, ...]) -> StoredIndex:
    """Just after the last wanted token before `stop`, or the sequence's start."""
    size = _FIRST_SCAN
    while stop > 0:
        start = max(stop - size, 0)
        found = _positions(stored[start:stop], wanted)
        if len(found):
            return start + int(found[-1]) + 1
        stop, size = start, size * 4
    return 0
