"""A `tokenizer.json`, read with the tokenizers library."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import tokenizers

from nemo_fim.tokenizer.backend import Encoder, sentencepiece_bytes


def byte_alphabet() -> list[str]:
    """The character that byte-level BPE writes for each byte value."""
    stand_ins = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(stand_ins)) for byte in range(256)]


class HuggingFaceBackend:
    def __init__(self, serialized: str) -> None:
        self.serialized = serialized
        spec = json.loads(serialized)
        model, added = spec["model"], spec.get("added_tokens") or []
        vocab = model["vocab"]
        if isinstance(vocab, list):
            vocab = {piece: index for index, (piece, _score) in enumerate(vocab)}
        self._ids: dict[str, int] = vocab | {token["content"]: token["id"] for token in added}
        self.special = frozenset(token["id"] for token in added if token["special"])

        byte_level = any(step["type"] == "ByteLevel" for step in _steps(spec))
        to_latin1 = {ord(character): byte for byte, character in enumerate(byte_alphabet())}
        self.spellings = [b""] * (max(self._ids.values()) + 1)
        for piece, index in vocab.items():
            if byte_level:
                self.spellings[index] = piece.translate(to_latin1).encode("latin-1", "replace")
            else:
                self.spellings[index] = sentencepiece_bytes(piece, model.get("byte_fallback", False))
        for token in added:
            if byte_level or token["special"]:
                self.spellings[token["id"]] = token["content"].encode()
            else:
                self.spellings[token["id"]] = sentencepiece_bytes(token["content"], False)

        reads_neighbours = any(t["lstrip"] or t["rstrip"] or t["single_word"] for t in added if not t["special"])
        self.merges_locally = "merges" in model and not reads_neighbours
        processor = spec.get("post_processor") or {}
        templates = (step.get("single") for step in (processor, *processor.get("processors", ())))
        self.adds_bos = any(template and "SpecialToken" in template[0] for template in templates)

    def token_id(self, name: str) -> int | None:
        return self._ids.get(name)

    def encode(self, text: str) -> list[int]:
        return self._native.encode(text, add_special_tokens=False).ids

    def text_spec(self, reserved: frozenset[int]) -> dict[str, Any]:
        """This tokenizer's JSON with no dummy space, and with the reserved ids marked special."""
        spec = self._unpadded_spec()
        for token in spec.get("added_tokens") or []:
            token["special"] = token["special"] or token["id"] in reserved
        for step in _steps(spec):
            if step["type"] == "Prepend":
                step.clear()
                step.update(type="Sequence", normalizers=[])
            elif step["type"] == "Metaspace":
                step.pop("add_prefix_space", None)
                step["prepend_scheme"] = "never"
            elif step["type"] == "ByteLevel":
                step["add_prefix_space"] = False
        return spec

    def text_encoder(self, reserved: frozenset[int]) -> Encoder:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(self.text_spec(reserved)))
        tokenizer.encode_special_tokens = True
        return lambda text: tokenizer.encode(text, add_special_tokens=False).ids

    def _unpadded_spec(self) -> dict[str, Any]:
        spec = json.loads(self.serialized) | {"truncation": None, "padding": None, "post_processor": None}
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        return spec

    @cached_property
    def _native(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self.serialized)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        return tokenizer

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_native"}


def _steps(spec: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every normaliser and pre-tokenizer, with sequences opened."""
    pending = [spec.get("normalizer"), spec.get("pre_tokenizer")]
    while pending:
        if step := pending.pop():
            pending += step.get("normalizers", []) + step.get("pretokenizers", [])
            yield step
