"""Chooses the format for a model's tokenizer."""

from typing import Any

from nemo_fim.errors import FIMError
from nemo_fim.fim.formats import FORMATS
from nemo_fim.fim.vocabulary import fitting_formats
from nemo_fim.tokenizer.adapter import Tokenizer


def fim_block(tokenizer: Tokenizer, format: str | None) -> dict[str, Any]:
    """A vocabulary settles the format only if the ones that it fits write a single file alike."""
    if format is None:
        fitting = fitting_formats(tokenizer)
        if not fitting:
            raise FIMError(f"{tokenizer.name} has the sentinels of no known format, so it cannot fill in a middle.")
        if len({(FORMATS[name].prefix, FORMATS[name].end) for name in fitting}) > 1:
            raise FIMError(f"{tokenizer.name} fits the formats {', '.join(fitting)}. Name its own with --format.")
        format = fitting[-1]
    return {"format": format, "extra_tokens": {"eod": tokenizer.detokenize([tokenizer.eod])}}
