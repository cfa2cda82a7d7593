"""Reads how a file truly starts: BOS, a dummy space, `no_prefix`, a header line."""

from dataclasses import dataclass

from nemo_fim.fim.pieces import Piece
from nemo_fim.formats.vocabulary import Vocabulary

_LONGEST_HEADER = 4096
"""In tokens. A longer first line is code."""


@dataclass(slots=True)
class Opening:
    bos_tokens: int
    """1 if BOS is stored before the file, else 0."""

    has_header: bool
    code: tuple[int, int]
    """Where text may first be cut: after BOS, and after the header or the dummy space. It is a count of tokens from the
    file's true start, and a byte offset into the next."""


class OpeningReader:
    def __init__(self, vocabulary: Vocabulary, no_prefix: str | None) -> None:
        self._vocabulary = vocabulary
        self._no_prefix = (no_prefix or "").encode()
        self._file_enders = {vocabulary.eod, vocabulary.separator}
        self._separator_has_path = vocabulary.separator in vocabulary.path_separators

    def read(self, piece: Piece) -> Opening | None:
        """None if the file must stay plain: it is empty, starts with `no_prefix`, or is all header."""
        vocabulary, codec = self._vocabulary, self._vocabulary.codec
        head = piece.excerpt.stored[piece.file_start : piece.file_start + _LONGEST_HEADER].data
        bos_tokens = int(head[0] == vocabulary.bos)
        if bos_tokens == len(head):
            return None
        follows_separator, text = piece.follows_separator, head[bos_tokens:]
        has_dummy = codec.has_dummy and codec.starts_with_dummy(codec.spell(text[:2]), follows_separator)
        # `no_prefix` may be written with or without BOS.
        if self._no_prefix and (self._is_exempt(text, has_dummy) or (bos_tokens and self._is_exempt(head, False))):
            return None

        dummy_is_a_token = has_dummy and len(codec.spellings[text[0]]) == 1
        first_word = bos_tokens + dummy_is_a_token
        opens_with_header = first_word < len(head) and head[first_word] in vocabulary.header_tokens
        if opens_with_header or (follows_separator and self._separator_has_path):
            if (code := self._after_first_line(head)) is not None:
                return Opening(bos_tokens, True, code)
            if opens_with_header:
                return None
        return Opening(bos_tokens, False, (first_word, int(has_dummy and not dummy_is_a_token)))

    def _is_exempt(self, head: memoryview, has_dummy: bool) -> bool:
        text = b""
        for token in head:
            if token in self._file_enders or len(text) > len(self._no_prefix):
                break
            text += self._vocabulary.codec.spellings[token]
        return text.startswith(self._no_prefix, int(has_dummy))

    def _after_first_line(self, head: memoryview) -> tuple[int, int] | None:
        spellings = self._vocabulary.codec.spellings
        for index, token in enumerate(head):
            if token in self._file_enders:
                break
            if offset := spellings[token].find(b"\n") + 1:
                return (index, offset) if offset < len(spellings[token]) else (index + 1, 0)
        return None
