"""Builds the inference prompt that matches training."""

from array import array
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from nemo_fim.errors import FIMError
from nemo_fim.formats.headers import File, encode_segments, file_segments, one_line, repository_segments
from nemo_fim.formats.layout import lay_out
from nemo_fim.formats.resolver import resolve
from nemo_fim.formats.settings import Settings
from nemo_fim.formats.vocabulary import Vocabulary, bind
from nemo_fim.tokenizer.wrappers import adapt


class Prompt(NamedTuple):
    ids: list[int]
    text: str
    """For a server that takes text. Prefer the ids: a server may add a BOS, or read a token's name in your code."""

    stop_ids: list[int]
    stop: list[str]
    """The middle ends at any of these tokens."""


def build_prompt(
    tokenizer: Any,
    prefix: str,
    suffix: str,
    *,
    fim: Any = "starcoder",
    layout: str | None = None,
    path: str | None = None,
    repository: str | None = None,
    files: Mapping[str, str] | None = None,
) -> Prompt:
    """The ids after which a model writes the middle, and the tokens that stop it.

    `fim` is a format's name or the `fim:` block of the training run. `layout` is "psm" or "spm"; the default is PSM
    where it was trained. `path` and `repository` go into the header, if the format has one. `files` maps the paths of
    other files to their text.
    """
    settings = resolve(fim, _adapt(tokenizer))
    vocabulary = _bind(settings, tokenizer)
    codec, format = vocabulary.codec, settings.format
    layout = layout or ("psm" if format.psm and settings.spm_rate < 1 else "spm")
    order = {"psm": format.psm, "spm": format.spm}.get(layout)
    if order is None:
        choices = [name for name in ("psm", "spm") if getattr(format, name)]
        raise FIMError(f"layout cannot be {layout!r} in this format. The choices are {', '.join(choices)}.")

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
        ids = [token for file in others for token in (*bos, *single_file(file), vocabulary.eod)] + bos
        prefix_ids = single_file(File(path, prefix))

    parts = {"prefix": [array("q", prefix_ids)], "suffix": [array("q", codec.encode_unchecked(suffix))], "middle": []}
    runs, _places = lay_out(order, vocabulary.sentinels, parts)
    ids += [token for run in runs for token in run]
    stop_ids = _stop_tokens(vocabulary)
    return Prompt(ids, codec.tokenizer.detokenize(ids), stop_ids, [codec.tokenizer.detokenize([t]) for t in stop_ids])


def _stop_tokens(vocabulary: Vocabulary) -> list[int]:
    """END first, then every other token that cannot be part of a middle."""
    structure = (vocabulary.pad, *vocabulary.sentinels.values(), *sorted(vocabulary.header_tokens))
    # A chat model's tokenizer has another EOD, yet the model still ends a middle as its base did.
    usual_end = vocabulary.codec.tokenizer.token_id("<|endoftext|>")
    separators = sorted(vocabulary.path_separators)
    candidates = (vocabulary.end, vocabulary.eod, vocabulary.separator, usual_end, *separators, *structure)
    return list(dict.fromkeys(token for token in candidates if token is not None))


_adapt = lru_cache(maxsize=4)(adapt)


@lru_cache(maxsize=4)
def _bind(settings: Settings, tokenizer: Any) -> Vocabulary:
    return bind(settings, _adapt(tokenizer), tokenizer)
