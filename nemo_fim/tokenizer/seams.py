"""Finds seams: pairs of bytes at which a tokenizer encodes the two sides independently.

A pair is a seam when three things hold. The usual pre-tokenizers split there whatever surrounds it. No token of the
vocabulary contains it. And a test text encodes to the same ids whole as it does cut at every such pair.
"""

import hashlib
import string
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nemo_fim.tokenizer.backend import Encoder
from nemo_fim.tokenizer.probe import PROBE

_WORD = (string.ascii_letters + string.digits).encode()
# The apostrophe is left out: some patterns join "'s" to the word before it.
_AFTER_WORD = (string.punctuation.replace("'", "") + " \t\r\n").encode()
_TEST_WORDS = ("self", "x", "Name", "the", "ID", "7", "2048", "return", "e", "s", "é", "語")
_TEST_GAPS = (*string.punctuation, " ", "  ", "\n", "\n\n", "\n    ", "\r\n", "\t", ", ", "):", " = ", "'s ")
_TEST_LENGTH = 1500


def find_seams(ordinary_tokens: list[bytes], encode: Encoder) -> NDArray[np.bool_]:
    """A 256 x 256 table, by the byte before and the byte after. All false if the tokenizer fails the test."""
    seams = np.zeros((256, 256), dtype=bool)
    seams[np.ix_(list(_WORD), list(_AFTER_WORD))] = True
    seams[list(string.punctuation.encode()), ord(" ")] = True
    joined = np.frombuffer(b"\0".join(ordinary_tokens), dtype=np.uint8)
    seams[joined[:-1], joined[1:]] = False

    text = _test_text()
    values = np.frombuffer(text, dtype=np.uint8)
    cuts = [0, *(np.flatnonzero(seams[values[:-1], values[1:]]) + 1), len(text)]
    in_stretches = [token for start, stop in pairwise(cuts) for token in encode(text[start:stop].decode())]
    return seams if in_stretches == encode(text.decode()) else np.zeros_like(seams)


def _test_text() -> bytes:
    rng = hashlib.shake_128(b"seams").digest(_TEST_LENGTH)
    parts = (_TEST_WORDS if step % 5 in (0, 2) else _TEST_GAPS for step in range(_TEST_LENGTH))
    return (PROBE + "".join(choices[die % len(choices)] for choices, die in zip(parts, rng, strict=True))).encode()
