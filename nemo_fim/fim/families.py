"""Matches a tokenizer with a family's format."""

from typing import Any

from nemo_fim.errors import FIMError
from nemo_fim.fim.formats import FILE_HEADER_TOKENS, FORMATS, required_tokens
from nemo_fim.fim.vocabulary import fitting_formats
from nemo_fim.tokenizer.adapter import Tokenizer
from nemo_fim.tokenizer.saving import with_special_tokens


def default_format(tokenizer: Tokenizer) -> str:
    """A vocabulary settles the format only if the ones that it fits write a single file alike."""
    fitting = fitting_formats(tokenizer)
    if len({(FORMATS[name].prefix, FORMATS[name].end) for name in fitting}) > 1:
        raise FIMError(f"{tokenizer.name} fits the formats {', '.join(fitting)}. Name its own with --format.")
    lacks_headers = None in map(tokenizer.token_id, FILE_HEADER_TOKENS)
    return min(fitting, key=lambda name: FORMATS[name].file_header and lacks_headers, default="starcoder")


def with_format(tokenizer: Tokenizer, name: str, headers: bool = True) -> tuple[Tokenizer, list[str]]:
    """The tokenizer with every token that a format's documents use, and the ones that had to be added."""
    format = FORMATS[name]
    names = required_tokens(format)
    if format.pad and tokenizer.token_id(format.prefix) is None:
        names.append(format.pad)
    if headers and format.file_header:
        names += FILE_HEADER_TOKENS
    return with_special_tokens(tokenizer, names)


def fim_block(tokenizer: Tokenizer, name: str | None) -> dict[str, Any]:
    """The block for a format, ending documents as this tokenizer does. With no name, the one that it fits."""
    if name is None and not fitting_formats(tokenizer):
        raise FIMError(f"{tokenizer.name} has the sentinels of no known format, so it cannot fill in a middle.")
    return {"format": name or default_format(tokenizer), "extra_tokens": {"eod": tokenizer.detokenize([tokenizer.eod])}}
