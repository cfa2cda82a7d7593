"""Builds the inference prompt that matches training."""

from array import array
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from nemo_fim.errors import FIMError
from nemo_fim.formats.headers import File, encode_segments, file_segments, one_line, repository_segments
from nemo_fim.formats.layout import lay_out
from nemo_fim.formats.settings import Settings
from nemo_fim.formats.vocabulary import Vocabulary, bind
from nemo_fim.tokenizer.end_tokens import base_eod, original_eos
from nemo_fim.tokenizer.wrappers import adapt


class Prompt(NamedTuple):
    ids: list[int]
    text: str
    """For a server that takes text. Prefer the ids: a server may add a BOS, or read a token's name in your code."""

    stop_ids: list[int]
    stop: list[str]
    """The middle ends at any of these tokens."""


def make_prompt(
    tokenizer: Any,
    prefix: str,
    suffix: str,
    settings: Settings,
    layout: str | None = None,
    *,
    path: str | None = None,
    repository: str | None = None,
    files: Mapping[str, str] | None = None,
) -> Prompt:
    """`build_prompt` for a caller that has resolved the format, and that uses the ids."""
    vocabulary = bound_vocabulary(settings, tokenizer)
    codec, format = vocabulary.codec, settings.format
    order = order_of(settings, layout)

    encode = partial(encode_segments, codec)
    bos = [vocabulary.bos or 0] if format.bos else []
    others = [File(*item) for item in (files or {}).items()]
    if format.file_separator and (others or path or repository):
        ids = bos + encode(repository_segments(format, repository, [*others, File(None, "")]), False)
        header = f"{one_line(path)}\n" if path else ""
        if format.path_in_prefix:
            prefix_ids = encode([header + prefix], True)
        else:
            ids += encode([header], True)
            prefix_ids = codec.encode_unchecked(prefix) if header else encode([prefix], True)
    else:

        def single_file(file: File) -> list[int]:
            named = format.file_header
            return encode(
                file_segments(file.text, repository if named else None, file.path if named else None, None), False
            )

        # Without a file separator, other files are earlier documents of the same window.
        ids = [token for file in others for token in (*bos, *single_file(file), base_eod(codec.tokenizer))] + bos
        prefix_ids = single_file(File(path, prefix))

    parts = {"prefix": [array("q", prefix_ids)], "suffix": [array("q", codec.encode_unchecked(suffix))], "middle": []}
    runs, _places = lay_out(order, vocabulary.sentinels, parts)
    return finished_prompt(ids + [token for run in runs for token in run], vocabulary)


def finished_prompt(ids: list[int], vocabulary: Vocabulary) -> Prompt:
    spell, stop_ids = vocabulary.codec.tokenizer.detokenize, _stop_tokens(vocabulary)
    return Prompt(ids, spell(ids), stop_ids, [spell([token]) for token in stop_ids])


def order_of(settings: Settings, layout: str | None) -> str:
    """The sentinels and parts of "psm" or "spm", in order."""
    format = settings.format
    layout = layout or default_layout(settings)
    order = {"psm": format.psm, "spm": format.spm}.get(layout)
    if order is None:
        choices = [name for name in ("psm", "spm") if getattr(format, name)]
        raise FIMError(f"layout cannot be {layout!r} in this format. The choices are {', '.join(choices)}.")
    return order


def default_layout(settings: Settings) -> str:
    return "psm" if settings.format.psm and settings.spm_rate < 1 else "spm"


def middle_ends(vocabulary: Vocabulary) -> list[int]:
    """The tokens that can follow a trained middle, the usual one first. A chat model also ends one as its base did."""
    tokenizer = vocabulary.codec.tokenizer
    ends = (vocabulary.end, base_eod(tokenizer), vocabulary.separator, vocabulary.eod, original_eos(tokenizer))
    return list(dict.fromkeys(token for token in ends if token is not None))


def _stop_tokens(vocabulary: Vocabulary) -> list[int]:
    """The ends of a middle, then every other token that cannot be part of one."""
    structure = (vocabulary.pad, *vocabulary.sentinels.values(), *sorted(vocabulary.header_tokens))
    usual_end = vocabulary.codec.tokenizer.token_id("<|endoftext|>")
    candidates = (*middle_ends(vocabulary), usual_end, *sorted(vocabulary.path_separators), *structure)
    return list(dict.fromkeys(token for token in candidates if token is not None))


adapted_tokenizer = lru_cache(maxsize=4)(adapt)


@lru_cache(maxsize=4)
def bound_vocabulary(settings: Settings, tokenizer: Any) -> Vocabulary:
    adapted = adapted_tokenizer(tokenizer)
    if adapted.token_id(settings.format.eod or "") == base_eod(adapted):  # a chat model's EOS may be another
        settings = replace(settings, format=replace(settings.format, eod=None))
    return bind(settings, adapted, tokenizer)
