"""Per-token tables and a checked encoder: what the transform needs to know about a tokenizer."""

from array import array
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.errors import FIMError
from nemo_fim.tokenizer.adapter import Tokenizer, backend_of
from nemo_fim.tokenizer.backend import Encoder
from nemo_fim.tokenizer.seams import find_seams

_SPECIAL = 256
"""Takes the place of a special token's first and last byte in the table of seams."""
_CACHED_STRETCHES = 1 << 17
_LONGEST_CACHED = 96


class Codec:
    """`reserved` ids count as special even if the tokenizer does not mark them so, as with Qwen's sentinels."""

    def __init__(self, tokenizer: Tokenizer, reserved: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self._backend = backend_of(tokenizer)
        self.special = self._backend.special | {tokenizer.eod, *reserved}
        self.spellings = self._backend.spellings
        self.ordinary: list[bytes | None] = list(self.spellings)
        """The spellings, with None for special tokens."""
        for token in self.special:
            self.ordinary[token] = None
        self.encoded: dict[bytes, array[int]] = {}
        """The short texts that `encode` has seen."""
        self._check_lossless()
        self._measure_tokens()
        self._find_dummy_space()

    def encode(self, text: bytes) -> "array[int] | None":
        """The ids of plain text, or None if it is not UTF-8 or would not come back byte for byte."""
        try:
            listed = self.encode_unchecked(text.decode())
        except UnicodeDecodeError:
            return None
        if self.spell(listed) != text or not self.special.isdisjoint(listed):
            return None
        ids = array("q", listed)
        if len(text) <= _LONGEST_CACHED:
            if len(self.encoded) >= _CACHED_STRETCHES:
                self.encoded.clear()
            self.encoded[text] = ids
        return ids

    def spell(self, ids: Iterable[int]) -> bytes:
        spellings = self.spellings
        return b"".join([spellings[token] for token in ids])

    def dummy_space(self, text: bytes, follows_special: bool) -> bytes:
        """What the tokenizer would put before this text."""
        adds = self._dummy_after_special if follows_special else self.has_dummy
        return b" " if adds and text and (self._dummy_before_space or not text.startswith(b" ")) else b""

    def starts_with_dummy(self, spelled: bytes, follows_special: bool) -> bool:
        """Whether the first byte of stored text is a dummy space. The first two bytes decide."""
        return spelled.startswith(b" ") and bool(self.dummy_space(spelled[1:] or b"x", follows_special))

    @cached_property
    def encode_unchecked(self) -> Encoder:
        return self._backend.text_encoder(self.special)

    @property
    def can_splice(self) -> bool:
        """False when the tokenizer has no known seams, so that whole pieces are encoded again."""
        return bool(self._byte_seams.any())

    def first_seam(self, text: bytes) -> int:
        """The offset of the first seam in a text, or its length."""
        if not self.can_splice:
            return len(text)
        seams = (at for at in range(1, len(text)) if self.seams[text[at - 1] * (_SPECIAL + 1) + text[at]])
        return next(seams, len(text))

    def use_seams(self, byte_seams: NDArray[np.bool_]) -> None:
        self._byte_seams = byte_seams
        self.seams = np.pad(byte_seams, (0, 1), constant_values=True).tobytes()
        """`seams[tails[a] + heads[b]]` is true if there is a seam between tokens a and b."""

    def _check_lossless(self) -> None:
        if self.encode(b"a test") is None:
            returned = self.spell(self.encode_unchecked("a test")).decode(errors="replace")
            raise FIMError(
                f"tokenizer: {self.tokenizer.name} turns 'a test' into {returned!r}, so text cannot be cut without "
                "loss. Use a byte-level BPE or SentencePiece tokenizer, for example through nemo_fim.load_tokenizer."
            )

    def _measure_tokens(self) -> None:
        special = list(self.special)
        self.byte_counts = np.fromiter(map(len, self.spellings), dtype=np.int64, count=len(self.spellings))
        ends = self.byte_counts.cumsum()
        starts = ends - self.byte_counts
        values = np.frombuffer(b"".join(self.spellings) + b"\0", dtype=np.uint8)

        def count(matches: NDArray[np.bool_], in_special: int) -> NDArray[np.int64]:
            before = np.concatenate(([0], matches.cumsum()))
            counts = before[ends] - before[starts]
            counts[special] = in_special
            return counts

        self.character_counts = count(values & 0xC0 != 0x80, in_special=1)
        self.newline_counts = count(values == ord("\n"), in_special=0)

        heads, tails = values[starts].astype(np.int64), values[ends - 1].astype(np.int64)
        heads[special] = tails[special] = _SPECIAL
        self.heads: list[int] = heads.tolist()
        self.tails: list[int] = (tails * (_SPECIAL + 1)).tolist()
        self.continues = (heads & 0x1C0 == 0x80).tobytes()
        """True for a token that starts inside a character."""

        if self._backend.merges_locally:
            self.use_seams(find_seams(list(filter(None, self.ordinary)), self.encode_unchecked))
        else:
            self.use_seams(np.zeros((256, 256), dtype=bool))

    def _find_dummy_space(self) -> None:
        def round_trip(text: str) -> bytes:
            return self.spell(self.tokenizer.tokenize(text))

        self.has_dummy = round_trip("a") == b" a"
        self._dummy_before_space = round_trip(" a") == b"  a"
        end_token = self.tokenizer.detokenize([self.tokenizer.eod])
        self._dummy_after_special = self.has_dummy and round_trip(end_token + "a").endswith(b" a")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "encode_unchecked"} | {"encoded": {}}
