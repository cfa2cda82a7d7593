"""A SentencePiece model, with the tokens that a wrapper added after it.

The model is read at the wire level because the latest sentencepiece's protobuf classes do not import beside NeMo's.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from nemo_fim.errors import require
from nemo_fim.tokenizer.backend import Encoder, sentencepiece_bytes

# Field numbers and values from sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_PIECE_TYPE, _NORMAL, _CONTROL, _USER_DEFINED = 3, 1, 3, 4
_MODEL_TYPE, _BPE = 3, 2
_ADD_DUMMY_PREFIX, _REMOVE_EXTRA_WHITESPACES = 3, 4


class SentencePieceBackend:
    adds_bos = True

    def __init__(self, serialized: bytes, added: Mapping[str, int]) -> None:
        self.serialized = serialized
        self._processor = processor = _processor(serialized)
        pieces = range(processor.get_piece_size())
        self._ids = {processor.id_to_piece(index): index for index in pieces} | dict(added)
        unreadable = {index for index in pieces if processor.is_control(index) or processor.is_unknown(index)}
        self.special = frozenset(added.values()) | unreadable
        self.spellings = [b""] * (max(self._ids.values()) + 1)
        for name, index in self._ids.items():
            is_special = index in self.special
            self.spellings[index] = name.encode() if is_special else sentencepiece_bytes(name, processor.is_byte(index))
        # Unigram breaks ties by sums over the whole text, so its rounding reaches across any boundary.
        self.merges_locally = dict(_fields(dict(_fields(serialized))[_TRAINER])).get(_MODEL_TYPE) == _BPE

    def token_id(self, name: str) -> int | None:
        return self._ids.get(name)

    def scored_pieces(self) -> list[tuple[str, float]]:
        """By id. BPE makes the piece with the highest score first."""
        processor = self._processor
        return [(processor.id_to_piece(token), processor.get_score(token)) for token in range(len(processor))]

    def encode(self, text: str) -> list[int]:
        # The library never reads a control symbol from text: such a token is reached by its name alone.
        token = self._ids.get(text)
        return [token] if token is not None and token in self.special else self._processor.encode(text)

    def text_encoder(self, reserved: frozenset[int]) -> Encoder:
        # In protobuf, a field that is written again replaces the earlier value.
        fields, index = [], 0
        for number, value in _fields(self.serialized):
            if number == _PIECES:
                if index in reserved and dict(_fields(value)).get(_PIECE_TYPE, _NORMAL) in (_NORMAL, _USER_DEFINED):
                    value += _field(_PIECE_TYPE, _CONTROL)
                index += 1
            fields.append(_field(number, value))
        fields.append(_field(_NORMALIZER, _field(_ADD_DUMMY_PREFIX, 0) + _field(_REMOVE_EXTRA_WHITESPACES, 0)))
        return _processor(b"".join(fields)).encode


def with_control_symbols(serialized: bytes, names: list[str]) -> bytes:
    """The model with further special tokens after its last id."""
    return serialized + b"".join(
        _field(_PIECES, _field(1, name.encode()) + _field(_PIECE_TYPE, _CONTROL)) for name in names
    )


def _processor(serialized: bytes) -> Any:
    library = require("sentencepiece", "prepare", "A SentencePiece tokenizer")
    return library.SentencePieceProcessor(model_proto=serialized)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with an integer or with bytes."""
    at = 0

    def varint() -> int:
        nonlocal at
        value = shift = 0
        while True:
            byte, at = message[at], at + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    while at < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
        else:
            size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            yield number, message[at : at + size]
            at += size


def _field(number: int, value: int | bytes) -> bytes:
    return (
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
    )


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
