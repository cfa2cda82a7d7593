"""The ids of one sample before the transform, and what can be asked of their text without decoding it."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nemo_fim.tokenizer.codec import Codec

WindowIndex: TypeAlias = int
"""A token, counted from the window's start."""

Point: TypeAlias = tuple[WindowIndex, int]
"""A token and a byte offset inside it. The end of a token is the start of the next, so points compare as tuples."""


class Cluster(NamedTuple):
    """Neighbouring tokens that share the bytes of a character."""

    start: WindowIndex
    stop: WindowIndex
    is_text: bool
    """False if their bytes are not whole UTF-8 characters."""


class Window:
    __slots__ = ("array", "codec", "ids")

    def __init__(self, array: NDArray[np.int64], codec: Codec) -> None:
        self.array = array
        self.ids = array.data  # a memoryview: far quicker than NumPy for single items and slices
        self.codec = codec

    def spelling(self, index: WindowIndex) -> bytes:
        return self.codec.spellings[self.ids[index]]

    def next_byte(self, point: Point) -> Point:
        index, offset = point
        return (index, offset + 1) if offset + 1 < len(self.spelling(index)) else (index + 1, 0)

    def next_seam(self, index: WindowIndex, limit: WindowIndex) -> WindowIndex:
        """The first token from `index` on that starts at a seam. The search stops at `limit`."""
        ids, codec = self.ids, self.codec
        while index < limit and not codec.seams[codec.tails[ids[index - 1]] + codec.heads[ids[index]]]:
            index += 1
        return index

    def previous_seam(self, index: WindowIndex, limit: WindowIndex) -> WindowIndex:
        """The same, going back."""
        ids, codec = self.ids, self.codec
        while index > limit and not codec.seams[codec.tails[ids[index - 1]] + codec.heads[ids[index]]]:
            index -= 1
        return index

    def cluster(self, index: WindowIndex, lowest: WindowIndex, highest: WindowIndex) -> Cluster:
        """The cluster around a token, within two limits."""
        ids, continues = self.ids, self.codec.continues
        start, stop = index, index + 1
        while start > lowest and continues[ids[start]]:
            start -= 1
        while stop < highest and continues[ids[stop]]:
            stop += 1
        try:
            self.codec.spell(ids[start:stop]).decode()
        except UnicodeDecodeError:
            return Cluster(start, stop, False)
        return Cluster(start, stop, True)

    def stop_between_characters(self, start: WindowIndex, stop: WindowIndex) -> WindowIndex:
        """The largest stop, up to this one, that leaves no character split."""
        if stop <= start:
            return start
        if self.spelling(stop - 1).isascii():
            return stop
        last = self.cluster(stop - 1, start, stop)
        return stop if last.is_text else last.start
