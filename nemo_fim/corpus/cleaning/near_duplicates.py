"""Near-duplicate files, by datasketch's MinHash over runs of five words."""

import re
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.errors import require

PERMUTATIONS = 128
SIGNATURE_TYPE = np.dtype("<u4")
_WORDS_PER_SHINGLE = 5
_WORD = re.compile(rb"[\w\x80-\xff]+")


def signature(content: bytes) -> NDArray[Any]:
    words = _WORD.findall(content) or [content]
    starts = range(max(len(words) - _WORDS_PER_SHINGLE + 1, 1))
    shingles = list({b" ".join(words[start : start + _WORDS_PER_SHINGLE]) for start in starts})
    minhash = _empty_minhash().copy()
    for start in range(0, len(shingles), 10_000):  # a batch takes memory for each shingle and permutation
        minhash.update_batch(shingles[start : start + 10_000])
    return minhash.hashvalues.astype(SIGNATURE_TYPE)


class NearDuplicates:
    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        # Candidates are checked afterwards, so the index is tuned to miss few.
        self._index = _library().MinHashLSH(min(threshold, 0.95), PERMUTATIONS, weights=(0.05, 0.95))
        self._signatures: list[NDArray[Any]] = []

    def seen_or_add(self, values: NDArray[Any]) -> bool:
        minhash = _empty_minhash().copy()
        minhash.hashvalues[:] = values
        if any((self._signatures[key] == values).mean() >= self._threshold for key in self._index.query(minhash)):
            return True
        self._index.insert(len(self._signatures), minhash, check_duplication=False)
        self._signatures.append(values)
        return False


def _library() -> Any:
    return require("datasketch", "prepare", "--near-duplicates")


@cache
def _empty_minhash() -> Any:
    return _library().MinHash(PERMUTATIONS)
