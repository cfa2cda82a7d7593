"""Random numbers that depend on a key and a place alone, so that no state can drift between ranks."""

import struct
from dataclasses import dataclass
from hashlib import blake2s, sha256

import numpy as np

_pack_place = struct.Struct("<4q").pack
_first_word, _first_five_words = struct.Struct("<I").unpack_from, struct.Struct("<5I").unpack_from
_SCALE = 2.0**-32
"""Takes a 32-bit word to a number from 0 up to 1."""
_DOCUMENT, _FILE, _CUTS = range(3)


def shuffler(key: str) -> np.random.RandomState:
    """NumPy promises that this older generator gives the same numbers in every release."""
    return np.random.RandomState(np.frombuffer(sha256(key.encode()).digest(), "<u4"))


@dataclass(slots=True)
class CutDraws:
    """Independent numbers from 0 up to 1. Each kind of span has its own use for the last three."""

    layout: float
    kind: float
    first: float
    second: float
    third: float


class Draws:
    """`place` numbers one occurrence of a sequence in the epochs. The other argument is an index into that sequence."""

    def __init__(self, *key: object) -> None:
        self._key = sha256("\n".join(map(str, key)).encode()).digest()

    def for_document(self, place: int, document_start: int) -> float:
        return _first_word(self._hash(_DOCUMENT, place, document_start))[0] * _SCALE

    def for_file(self, place: int, file_start: int) -> float:
        return _first_word(self._hash(_FILE, place, file_start))[0] * _SCALE

    def for_cuts(self, place: int, piece_start: int, attempt: int) -> CutDraws:
        a, b, c, d, e = _first_five_words(self._hash(_CUTS, place, piece_start, attempt))
        return CutDraws(a * _SCALE, b * _SCALE, c * _SCALE, d * _SCALE, e * _SCALE)

    def _hash(self, purpose: int, place: int, index: int, attempt: int = 0) -> bytes:
        return blake2s(self._key + _pack_place(purpose, place, index, attempt)).digest()
