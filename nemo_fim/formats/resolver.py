"""Decides which format is meant. The dataset, the stream, prompts and every command ask here.

The first of these that names a format wins:

1. the caller's argument;
2. what was stored with the data or the model: a prepared folder, a checkpoint or an imported folder;
3. the vocabulary, unless the argument is a block. A block that names no format has StarCoder's sentinels.
"""

from collections.abc import Mapping
from typing import Any

from nemo_fim.errors import FIMError
from nemo_fim.formats.presets import FILE_HEADER_TOKENS, FORMATS, required_tokens
from nemo_fim.formats.settings import Settings, parse_settings
from nemo_fim.formats.vocabulary import fitting_formats
from nemo_fim.tokenizer.adapter import Tokenizer
from nemo_fim.tokenizer.saving import with_special_tokens


def resolve(fim: Any, tokenizer: Tokenizer, stored_format: str | None = None, **changes: Any) -> Settings:
    """The settings that `fim` stands for: a block, a format's name, or None. `changes` are further keys of a block."""
    if fim is None:
        if stored_format is None and not fitting_formats(tokenizer):
            raise FIMError(f"{tokenizer.name} has the sentinels of no known format, so it cannot fill in a middle.")
        fim = stored_format or default_format(tokenizer)
    block = complete_block(fim, stored_format, tokenizer.detokenize([tokenizer.eod]))
    return parse_settings(block | changes if changes else block)


def complete_block(fim: Any, stored_format: str | None, eod: str | None) -> Any:
    """`resolve` for a caller that has no tokenizer yet. `eod` is the token that ends the documents, if known."""
    if isinstance(fim, str):
        return {"format": fim, "extra_tokens": {"eod": eod}}
    if not isinstance(fim, Mapping) or stored_format is None:
        return fim
    block = {key: fim[key] for key in fim if key in fim}  # a DictConfig lists "???" keys that it does not contain
    # StarCoder's tokens are the default already, and naming the format would forbid the block to have others.
    if block.get("format") is None and stored_format != "starcoder":
        block["format"] = stored_format
    if isinstance(tokens := block.get("extra_tokens") or {}, Mapping) and not tokens.get("eod"):
        block["extra_tokens"] = {key: tokens[key] for key in tokens if key in tokens} | {"eod": eod}
    return block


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
