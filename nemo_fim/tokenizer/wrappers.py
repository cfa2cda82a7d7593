"""Finds the library inside a NeMo, Megatron or transformers tokenizer."""

from typing import Any

from nemo_fim.errors import FIMError
from nemo_fim.tokenizer.adapter import Tokenizer, backend_of
from nemo_fim.tokenizer.backend import Backend
from nemo_fim.tokenizer.huggingface import HuggingFaceBackend
from nemo_fim.tokenizer.opaque import OpaqueBackend, host_encode, method
from nemo_fim.tokenizer.probe import PROBE
from nemo_fim.tokenizer.sentencepiece import SentencePieceBackend

_MAX_WRAPPERS = 4


def adapt(host: Any) -> Tokenizer:
    if isinstance(host, Tokenizer):
        return host
    name = type(host).__name__
    if method(host, "text_to_ids", "tokenize") is None:
        raise FIMError(
            f"tokenizer: a {name} is not a NeMo, Megatron or transformers tokenizer. "
            "Pass nemo_fim.load_tokenizer(name_or_path)."
        )
    eod = _optional_id(host, "eod", "eos_id", "eos_token_id")
    if eod is None:
        raise FIMError(
            f"tokenizer: this {name} has no end-of-document token. Give it an eos_token such as '<|endoftext|>'."
        )
    bos = _optional_id(host, "bos", "bos_id", "bos_token_id")
    backend = _inner_backend(host)
    if backend is None or not _same_ids(host_encode(host, PROBE), backend.encode(PROBE), (bos, eod)):
        backend = OpaqueBackend(host)
    if eod >= len(backend.spellings):
        raise FIMError(
            f"tokenizer: this {name} ends documents with id {eod}, but has {len(backend.spellings)} tokens. NeMo's "
            "`megatron` library keeps GPT-2's end token with any vocab_file: use library: huggingface with a folder."
        )
    saved = {
        key: value for key in ("chat_template", "add_bos_token") if (value := getattr(host, key, None)) is not None
    }
    return Tokenizer(backend, name, eod, bos, saved)


def host_disagreement(host: Any, tokenizer: Tokenizer, name: str, token: int) -> str | None:
    """What a look-up or an encoder makes of a token's name, if that is not the token."""
    encodings = [tokenizer.tokenize(name)]
    if host is not tokenizer:
        if hasattr(host, "tokens_to_ids") and (looked_up := list(host.tokens_to_ids([name]))) != [token]:
            return f"the tokenizer's look-up gives {looked_up}"
        # SentencePiece reads no control symbol from text, nor NeMo's wrappers a token that they added.
        is_by_id_only = hasattr(host, "special_token_to_id") or isinstance(backend_of(tokenizer), SentencePieceBackend)
        if encodings[0] != [token] or not is_by_id_only:
            encodings.append(host_encode(host, name))
    for ids in encodings:
        beside = [other for other in ids if other not in (token, tokenizer.bos, tokenizer.eod)]
        if token not in ids or tokenizer.detokenize(beside).strip():
            return f"the tokenizer's encoder gives {ids}"
    return None


def _same_ids(from_host: list[int], from_backend: list[int], added: tuple[int | None, int]) -> bool:
    return [token for token in from_host if token not in added] == from_backend


def _optional_id(host: Any, *names: str) -> int | None:
    for name in names:
        try:
            value = getattr(host, name)
        except (AttributeError, NotImplementedError, TypeError, KeyError):  # how wrappers say "I have none"
            continue
        if value is not None and value >= 0:
            return int(value)
    return None


def _inner_backend(host: Any) -> Backend | None:
    inner = host
    added: dict[str, int] = {}
    for _ in range(_MAX_WRAPPERS):
        added = getattr(inner, "special_token_to_id", None) or getattr(inner, "_special_tokens", None) or added
        if hasattr(inner, "to_str"):
            return HuggingFaceBackend(inner.to_str())
        if hasattr(inner, "serialized_model_proto"):
            return SentencePieceBackend(inner.serialized_model_proto(), added)
        if getattr(inner, "is_fast", None) is False:
            return _from_slow_tokenizer(inner)
        inner = next((vars(inner)[key] for key in ("tokenizer", "_tokenizer") if key in _attributes(inner)), None)
    return None


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def _from_slow_tokenizer(slow: Any) -> Backend | None:
    from transformers.convert_slow_tokenizer import SLOW_TO_FAST_CONVERTERS, convert_slow_tokenizer

    if type(slow).__name__ not in SLOW_TO_FAST_CONVERTERS:
        return None
    converted = convert_slow_tokenizer(slow)
    converted.add_tokens([token for _id, token in sorted(slow.added_tokens_decoder.items())])
    converted.add_special_tokens(slow.all_special_tokens)
    return HuggingFaceBackend(converted.to_str())
