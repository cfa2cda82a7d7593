"""A `tokenizer.json`, read with tokenizers 0.2x or 1.x.

The file's own text is what is kept and saved, since 1.x would write a version of it that 0.2x cannot read.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import tokenizers

from nemo_fim.tokenizer.backend import Encoder, sentencepiece_bytes

IS_COMPILED = hasattr(tokenizers.Tokenizer, "compile")
"""True from 1.0, which is also several times faster."""

_READS_NEIGHBOURS = ("lstrip", "rstrip", "single_word")


def byte_alphabet() -> list[str]:
    """The character that byte-level BPE writes for each byte value."""
    stand_ins = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(stand_ins)) for byte in range(256)]


def added_token(name: str, token: int) -> dict[str, Any]:
    """A special token's entry in the file."""
    return {"id": token, "content": name, **dict.fromkeys((*_READS_NEIGHBOURS, "normalized"), False), "special": True}


class HuggingFaceBackend:
    def __init__(self, serialized: str) -> None:
        self.serialized = serialized
        spec = json.loads(serialized)
        model, added = spec["model"], spec.get("added_tokens") or []
        self._ids = _number_tokens(model, added)
        self._added = {token["content"]: token["special"] for token in added}
        self._never_merged = _never_merged(model, self._ids)
        self.special = frozenset(token["id"] for token in added if token["special"])
        self.spellings = _spell_tokens(spec, self._ids)
        self.adds_bos = _adds_bos(spec)
        self._cuts_or_pads = bool(spec.get("truncation") or spec.get("padding"))

        loose = [token for token in added if any(map(token.get, _READS_NEIGHBOURS))]
        self.merges_locally = "merges" in model and all(token["special"] for token in loose)
        # Building a large tokenizer takes most of start-up, so one serves for everything where it can.
        had_dummy_space = [_remove_dummy_space(step) for step in _steps(spec)]
        self._is_plain = not (any(had_dummy_space) or model.get("dropout"))
        has_normalized_special = any(token["normalized"] and token["special"] for token in added)
        self._splits_simply = self._is_plain and bool(added) and not (loose or has_normalized_special)
        self._encoders: dict[tuple[frozenset[str], frozenset[int]], Encoder] = {}

    def token_id(self, name: str) -> int | None:
        return self._ids.get(name)

    def encode(self, text: str) -> list[int]:
        if not self._splits_simply or self._reached_by_merges(frozenset()):
            return self._native(text)
        with_all_merges = (encoder for (_names, dropped), encoder in self._encoders.items() if not dropped)
        plain = next(with_all_merges, None) or self.text_encoder(frozenset())
        parts = self._added_names.split(text)
        return [
            token for at, part in enumerate(parts) if part for token in ([self._ids[part]] if at % 2 else plain(part))
        ]

    def with_special_tokens(self, names: Iterable[str]) -> "HuggingFaceBackend":
        spec, ids = json.loads(self.serialized), dict(self._ids)
        entries = {token["content"]: token for token in spec.get("added_tokens") or []}
        entries |= {name: added_token(name, ids.setdefault(name, len(ids))) for name in names}
        spec["added_tokens"] = sorted(entries.values(), key=lambda token: token["id"])
        return HuggingFaceBackend(json.dumps(spec, ensure_ascii=False))

    def for_saving(self, bos: int | None) -> str:
        """The file's text, changed only so that it encodes whole texts and starts them with `bos`.

        Some classes of transformers add BOS in their own code, which other readers of the file do not run.
        """
        lacks_bos = bos is not None and not self.adds_bos
        if not (lacks_bos or self._cuts_or_pads):
            return self.serialized
        spec = json.loads(self.serialized) | {"truncation": None, "padding": None}
        if bos is not None and lacks_bos:
            spec["post_processor"] = _bos_template(self.spellings[bos].decode(), bos)
        return json.dumps(spec, ensure_ascii=False)

    def text_spec(self, reserved: frozenset[int]) -> dict[str, Any]:
        """This tokenizer's JSON with no dummy space, and with no way for text to become a special or reserved id."""
        spec = self._steady_spec()
        if reached := self._reached_by_merges(reserved):
            model = spec["model"]
            model["merges"] = [pair for pair in model["merges"] if self._ids.get(_joined(pair)) not in reached]
        for token in spec.get("added_tokens") or []:
            token["special"] = token["special"] or self._ids[token["content"]] in reserved
        for step in _steps(spec):
            _remove_dummy_space(step)
        if not spec.get("piece_normalizer"):
            spec.pop("piece_normalizer", None)
        return spec

    def text_encoder(self, reserved: frozenset[int]) -> Encoder:
        unmarked = frozenset(
            name for name, is_special in self._added.items() if not is_special and self._ids[name] in reserved
        )
        reached = self._reached_by_merges(reserved)
        if (unmarked, reached) not in self._encoders:
            source = self.serialized if self._is_plain and not reached else json.dumps(self.text_spec(reserved))
            self._encoders[unmarked, reached] = _encoder(source, True, unmarked)
        return self._encoders[unmarked, reached]

    def _reached_by_merges(self, reserved: frozenset[int]) -> frozenset[int]:
        """The special and reserved ids that ordinary text merges into, as " <PRE>" does with CodeLlama's."""
        return frozenset() if self._never_merged is None else (self.special | reserved) - self._never_merged

    def _steady_spec(self) -> dict[str, Any]:
        spec = json.loads(self.serialized) | {"truncation": None, "padding": None, "post_processor": None}
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        return spec

    @cached_property
    def _added_names(self) -> re.Pattern[str]:
        return re.compile("({})".format("|".join(map(re.escape, sorted(self._added, key=len, reverse=True)))))

    @cached_property
    def _native(self) -> Encoder:
        return _encoder(self.serialized if self._is_plain else json.dumps(self._steady_spec()), False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_native"} | {"_encoders": {}}


def _number_tokens(model: dict[str, Any], added: list[dict[str, Any]]) -> dict[str, int]:
    """Each token's id. Added tokens are numbered as the library does it, whatever ids the file states."""
    vocab = model["vocab"]
    ids = {piece: index for index, (piece, _score) in enumerate(vocab)} if isinstance(vocab, list) else dict(vocab)
    for token in added:
        token["id"] = ids.setdefault(token["content"], len(ids))
    return ids


def _spell_tokens(spec: dict[str, Any], ids: dict[str, int]) -> list[bytes]:
    model = spec["model"]
    byte_level = model.get("byte_level") or any(step["type"] == "ByteLevel" for step in _steps(spec))
    byte_fallback = model.get("byte_fallback", False)
    spelled = _byte_level_bytes(ids) if byte_level else (sentencepiece_bytes(piece, byte_fallback) for piece in ids)
    spellings = [b""] * (max(ids.values()) + 1)
    for index, spelling in zip(ids.values(), spelled, strict=True):
        spellings[index] = spelling
    for token in spec.get("added_tokens") or []:
        name, is_literal = token["content"], byte_level or token["special"]
        spellings[token["id"]] = name.encode() if is_literal else sentencepiece_bytes(name, False)
    return spellings


def _never_merged(model: dict[str, Any], ids: dict[str, int]) -> frozenset[int] | None:
    """The few ids that no merge makes. None for a model that has no merges."""
    if not model.get("merges"):
        return None
    return frozenset(ids[name] for name in ids.keys() - map(_joined, model["merges"]))


def _joined(merge: str | list[str]) -> str:
    return merge.replace(" ", "", 1) if isinstance(merge, str) else merge[0] + merge[1]


def _adds_bos(spec: dict[str, Any]) -> bool:
    processor = spec.get("post_processor") or {}
    templates = (step.get("single") for step in (processor, *processor.get("processors", ())))
    return any(template and template[0].keys() & {"SpecialToken", "ids"} for template in templates)


def _bos_template(name: str, token: int) -> dict[str, Any]:
    def opened(text: str, type_id: int) -> list[dict[str, Any]]:
        return [{"SpecialToken": {"id": name, "type_id": type_id}}, {"Sequence": {"id": text, "type_id": type_id}}]

    return {
        "type": "TemplateProcessing",
        "single": opened("A", 0),
        "pair": opened("A", 0) + opened("B", 1),
        "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]}},
    }


def _encoder(serialized: str, special_is_text: bool, further_special: Iterable[str] = ()) -> Encoder:
    tokenizer = tokenizers.Tokenizer.from_str(serialized)
    if further_special:
        tokenizer.add_special_tokens(sorted(further_special))
    if IS_COMPILED:
        encode, options = tokenizer.compile().encode, {"padding": None, "truncation": None}
        return lambda text: encode(text, add_special_tokens=False, encode_special_tokens=special_is_text, **options).ids
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = special_is_text
    return lambda text: tokenizer.encode(text, None, False, False).ids  # no pair, not split yet, nothing added


def _byte_level_bytes(pieces: Iterable[str]) -> Iterator[bytes]:
    table = codecs.charmap_build("".join(byte_alphabet()))
    return (codecs.charmap_encode(piece, "ignore", table)[0] for piece in pieces)


def _remove_dummy_space(step: dict[str, Any]) -> bool:
    """Returns whether the step had one."""
    before = dict(step)
    if step["type"] == "Prepend":
        step.clear()
        step.update(type="Sequence", normalizers=[])
    elif step["type"] == "PrefixSpace":
        step.clear()
    elif step["type"] == "Metaspace":
        step.pop("add_prefix_space", None)
        step["prepend" if "prepend" in step else "prepend_scheme"] = "never"
    elif step["type"] == "ByteLevel" and "add_prefix_space" in step:
        step["add_prefix_space"] = False
    return step != before


def _steps(spec: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every normaliser and pre-tokenizer, with sequences opened."""
    pending = [spec.get(key) for key in ("normalizer", "piece_normalizer", "pre_tokenizer")]
    while pending:
        if step := pending.pop():
            pending += step.get("normalizers", []) + step.get("pretokenizers", [])
            yield step
