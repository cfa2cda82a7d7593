"""Turns the token names in the settings into ids, and refuses any that the tokenizer cannot carry."""

from dataclasses import dataclass
from typing import Any

from nemo_fim.errors import FIMError, nearest
from nemo_fim.formats.presets import FILE_HEADER_TOKENS, FORMATS, required_tokens
from nemo_fim.formats.settings import Settings
from nemo_fim.tokenizer.adapter import Tokenizer, backend_of
from nemo_fim.tokenizer.codec import Codec
from nemo_fim.tokenizer.wrappers import host_disagreement

_MELLUM_VOCAB_SIZE = 98_304


@dataclass(frozen=True)
class Vocabulary:
    """The ids that have a role in the transform."""

    codec: Codec
    sentinels: dict[str, int]
    """By their letters in a layout."""

    eod: int
    end: int | None
    pad: int | None
    bos: int | None
    separator: int | None
    header_tokens: frozenset[int]
    """A piece that starts with one of these starts with a header line."""

    path_separators: frozenset[int]
    """A path line follows each of these."""


def bind(settings: Settings, tokenizer: Tokenizer, host: Any = None) -> Vocabulary:
    """`host` is the wrapper that `tokenizer` came from. Its own look-up and encoder must agree too."""
    format = settings.format

    def needed(key: str, name: str | None) -> int | None:
        return None if name is None else _one_token(key, name, tokenizer, tokenizer if host is None else host)

    def present(*names: str | None) -> frozenset[int]:
        return frozenset(token for name in names if name and (token := tokenizer.token_id(name)) is not None)

    roles = {f"extra_tokens.{key}": getattr(format, key) for key in ("prefix", "suffix", "middle")}
    roles |= {"split_sample": settings.split_sample, "format.end": format.end}
    ids = {key: needed(key, name) for key, name in roles.items()}
    if format.eod is not None and tokenizer.token_id(format.eod) != tokenizer.eod:
        actual = tokenizer.detokenize([tokenizer.eod])
        raise FIMError(
            f"fim.extra_tokens.eod is {format.eod!r}, but the tokenizer ends documents with {actual!r}. "
            f"Set it to {actual!r}, or make the token that ends your corpus's documents the tokenizer's eos_token."
        )
    has_pad = settings.pad_is_required or present(format.pad)
    pad = needed("extra_tokens.pad", format.pad) if has_pad else None
    sentinels = {slot: token for slot, token in zip("PSM", ids.values(), strict=False) if token is not None}
    _refuse_shared_ids(ids | {"extra_tokens.eod": tokenizer.eod}, pad)
    if format.bos and tokenizer.bos is None:
        raise FIMError(
            f"fim.format starts documents with BOS, but {tokenizer.name} has no bos_token. "
            "Give it one, or define the format as {base: NAME, bos: false}."
        )

    every_format = (format, *FORMATS.values())
    # <filename> separates Mellum's files. In any other format it is a field of StarCoder's header line.
    usual_separators = {each.file_separator for each in FORMATS.values()}.difference(FILE_HEADER_TOKENS)
    separators = present(format.file_separator, *usual_separators)
    headers = separators | present(*FILE_HEADER_TOKENS, *(each.repository_token for each in every_format))
    reserved = headers | present(
        *roles.values(), *(name for each in every_format for name in (each.pad, *required_tokens(each)))
    )
    return Vocabulary(
        codec=Codec(tokenizer, reserved | ({tokenizer.bos} if tokenizer.bos is not None else set())),
        sentinels=sentinels,
        eod=tokenizer.eod,
        end=ids["format.end"],
        pad=pad,
        bos=tokenizer.bos,
        separator=ids["split_sample"],
        header_tokens=headers,
        path_separators=separators,
    )


def fitting_formats(tokenizer: Tokenizer) -> list[str]:
    """Mellum has StarCoder's sentinels and Granite has Qwen's, so these two fit only a vocabulary like their own."""
    is_like_its_own = {
        "mellum": tokenizer.vocab_size == _MELLUM_VOCAB_SIZE,
        "granite": tokenizer.token_id("<|end_of_text|>") is not None,
    }
    return [
        name
        for name, format in FORMATS.items()
        if None not in map(tokenizer.token_id, required_tokens(format)) and is_like_its_own.get(name, True)
    ]


def _one_token(key: str, name: str, tokenizer: Tokenizer, host: Any) -> int:
    token = tokenizer.token_id(name)
    if token is None:
        raise FIMError(f"fim.{key} is {name!r}, which is not one token of {tokenizer.name}.{_advice(name, tokenizer)}")
    if disagreement := host_disagreement(host, tokenizer, name, token):
        raise FIMError(
            f"fim.{key} is {name!r}, which is id {token} in the vocabulary, but {disagreement}. "
            "Add it to the tokenizer as a special token."
        )
    return token


def _advice(name: str, tokenizer: Tokenizer) -> str:
    backend = backend_of(tokenizer)
    candidates = [
        spelling.decode(errors="replace")
        for token, spelling in enumerate(backend.spellings)
        if token in backend.special or (spelling.startswith(b"<") and spelling.endswith(b">"))
    ]
    if fitting := fitting_formats(tokenizer):
        return f"{nearest(name, candidates)} The vocabulary fits these formats: {', '.join(fitting)}."
    return (
        f"{nearest(name, candidates, cutoff=0.75)} The vocabulary fits no known format. Add the sentinels as special "
        "tokens; `nemo-fim prepare` does so in the copy of the tokenizer that it saves."
    )


def _refuse_shared_ids(ids: dict[str, int | None], pad: int | None) -> None:
    for sentinel in ("extra_tokens.prefix", "extra_tokens.suffix", "extra_tokens.middle"):
        for key, token in (ids | {"extra_tokens.pad": pad}).items():
            if key != sentinel and token is not None and token == ids[sentinel]:
                raise FIMError(f"fim.{sentinel} and fim.{key} are the same token, id {token}. Give each its own.")
    if ids["split_sample"] == ids["extra_tokens.eod"]:
        raise FIMError("fim.split_sample is the end-of-document token, which always ends a piece. Set it to null.")
