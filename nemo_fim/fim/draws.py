"""Random numbers that depend on a key and a place alone, so that no state can drift between ranks."""

import struct
from hashlib import blake2s, sha256
from typing import NamedTuple

import numpy as np

_pack_place = struct.Struct("<4q").pack
_unpack_word, _unpack_words = struct.Struct("<I").unpack_from, struct.Struct("<5I").unpack_from
_SCALE = 2.0**-32
_DOCUMENT, _FILE, _CUTS = range(3)


def shuffler(key: str) -> np.random.RandomState:
    """NumPy promises that this older generator gives the same numbers in every release."""
    return np.random.RandomState(np.frombuffer(sha256(key.encode()).digest(), "<u4"))


class CutDraws(NamedTuple):
    """Independent numbers from 0 up to 1."""

    layout: float
    kind: float
    first: float
    second: float
    third: float


class Draws:
    """`place` numbers one occurrence of a stored sequence, and `offset` is a position within that sequence."""

    def __init__(self, *key: object) -> None:
        self._key = sha256("\n".join(map(str, key)).encode()).digest()

    def for_document(self, place: int, offset: int) -> float:
        return _unpack_word(blake2s(self._key + _pack_place(_DOCUMENT, place, offset, 0)).digest())[0] * _SCALE

    def for_file(self, place: int, offset: int) -> float:
        return _unpack_word(blake2s(self._key + _pack_place(_FILE, place, offset, 0)).digest())[0] * _SCALE

    def for_cuts(self, place: int, offset: int, attempt: int) -> CutDraws:
        a, b, c, d, e = _unpack_words(blake2s(self._key + _pack_place(_CUTS, place, offset, attempt)).digest())
        return CutDraws(a * _SCALE, b * _SCALE, c * _SCALE, d * _SCALE, e * _SCALE)
