"""What the adapter needs from a tokenizer library."""

from collections.abc import Callable
from typing import Protocol

Encoder = Callable[[str], list[int]]


class Backend(Protocol):
    spellings: list[bytes]
    """The bytes that each id stands for. A special token has its name."""

    special: frozenset[int]

    merges_locally: bool
    """True for plain BPE, whose choice of tokens in one place does not depend on distant text."""

    adds_bos: bool
    """Whether the library or its usual wrapper starts a text with BOS."""

    def token_id(self, name: str) -> int | None: ...

    def encode(self, text: str) -> list[int]:
        """The library's own encoding, with no BOS or EOS added."""

    def text_encoder(self, reserved: frozenset[int]) -> Encoder:
        """An encoder that adds no dummy space, and reads the names of special and reserved ids as text."""


def sentencepiece_bytes(piece: str, byte_fallback: bool) -> bytes:
    if byte_fallback and len(piece) == 6 and piece.startswith("<0x") and piece.endswith(">"):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()
