"""Reads how a file truly starts: BOS, a dummy space, `no_prefix`, a header line."""

from typing import NamedTuple

from nemo_fim.fim.pieces import Piece
from nemo_fim.fim.rulers import Position
from nemo_fim.formats.vocabulary import Vocabulary

_LONGEST_HEADER = 4096
"""In tokens. A longer first line is code."""


class Opening(NamedTuple):
    """Token positions count from the file's true start."""

    bos_tokens: int
    has_header: bool
    code: Position
    """Where text may first be cut: after BOS, and after the header or the dummy space."""


class OpeningReader:
    def __init__(self, vocabulary: Vocabulary, no_prefix: str | None) -> None:
        self._vocabulary = vocabulary
        self._no_prefix = (no_prefix or "").encode()
        self._enders = {vocabulary.eod, vocabulary.separator}
        self._separator_has_path = vocabulary.separator in vocabulary.path_separators

    def read(self, piece: Piece) -> Opening | None:
        """None if the file must stay plain."""
        vocabulary, codec = self._vocabulary, self._vocabulary.codec
        head = piece.excerpt.stored[piece.origin : piece.origin + _LONGEST_HEADER].data
        bos_tokens = first = int(head[0] == vocabulary.bos)
        if first == len(head):
            return None
        after_separator = piece.follows_separator
        dummy = codec.has_dummy and codec.starts_with_dummy(codec.spell(head[first : first + 2]), after_separator)
        if self._no_prefix and (self._is_exempt(head[first:], dummy) or (first and self._is_exempt(head, False))):
            return None

        lone_dummy = dummy and len(codec.spellings[head[first]]) == 1
        opens_with_header = first + lone_dummy < len(head) and head[first + lone_dummy] in vocabulary.header_tokens
        if opens_with_header or (after_separator and self._separator_has_path):
            if (code := self._after_first_line(head)) is not None:
                return Opening(bos_tokens, True, code)
            if opens_with_header:
                return None
        return Opening(bos_tokens, False, (first + 1, 0) if lone_dummy else (first, int(dummy)))

    def _is_exempt(self, head: memoryview, dummy: bool) -> bool:
        text = b""
        for token in head:
            if token in self._enders or len(text) > len(self._no_prefix):
                break
            text += self._vocabulary.codec.spellings[token]
        return text.startswith(self._no_prefix, dummy)

    def _after_first_line(self, head: memoryview) -> Position | None:
        spellings = self._vocabulary.codec.spellings
        for index, token in enumerate(head):
            if token in self._enders:
                break
            if offset := spellings[token].find(b"\n") + 1:
                return (index, offset) if offset < len(spellings[token]) else (index + 1, 0)
        return None
