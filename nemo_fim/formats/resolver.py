"""Decides which format is meant. The dataset, the stream, prompts and every command ask here.

The first of these that names a format wins:

1. the caller's argument;
2. what was stored with the data or the model: a prepared folder, a checkpoint or an imported folder;
3. the note in a tokenizer that nemo-fim saved, which is how an adapter or an export keeps its format;
4. the vocabulary.

A block that names no format skips the last two, and has StarCoder's sentinels.
"""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from nemo_fim.errors import FIMError
from nemo_fim.formats.presets import FILE_HEADER_TOKENS, FORMATS, Format, required_tokens
from nemo_fim.formats.settings import Settings, parse_settings
from nemo_fim.formats.vocabulary import fitting_formats
from nemo_fim.tokenizer.adapter import Tokenizer, with_changes
from nemo_fim.tokenizer.end_tokens import base_eod
from nemo_fim.tokenizer.notes import noted, with_notes
from nemo_fim.tokenizer.saving import with_special_tokens

logger = logging.getLogger(__name__)


def resolve(fim: Any, tokenizer: Tokenizer, stored_format: str | None = None, **changes: Any) -> Settings:
    """The settings that `fim` stands for: a block, a format's name, or None. `changes` are further keys of a block."""
    if fim is None and stored_format is None and (trained := noted(tokenizer, "format")):
        fim = {"format": trained, "extra_tokens": {"eod": tokenizer.detokenize([tokenizer.eod])}}
        fim |= {"spm_rate": 1} if noted(tokenizer, "layout") == "spm" else {}
    elif fim is None:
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
    """The noted format, else the vocabulary's. That settles it only if the ones that fit write a single file alike."""
    if (name := noted(tokenizer, "format")) is not None:
        if not isinstance(name, str) or name not in FORMATS:
            raise FIMError(f"{tokenizer.name} was trained in the format {name}, which is no preset. Give --format.")
        return name
    fitting = fitting_formats(tokenizer)
    if len({(FORMATS[name].prefix, FORMATS[name].end) for name in fitting}) > 1:
        raise FIMError(f"{tokenizer.name} fits the formats {', '.join(fitting)}. Name its own with --format.")
    if "mellum" in fitting:
        return "mellum"
    lacks_headers = None in map(tokenizer.token_id, FILE_HEADER_TOKENS)
    return min(fitting, key=lambda name: FORMATS[name].file_header and lacks_headers, default="starcoder")


def name_of(tokenizer: Tokenizer) -> str:
    """What a report calls the format that `resolve` takes from this tokenizer."""
    return "custom" if isinstance(noted(tokenizer, "format"), Mapping) else default_format(tokenizer)


def resolve_for_model(requested: str | None, tokenizer: Tokenizer, data_format: str | None) -> tuple[Settings, str]:
    """The settings to prompt a model with, and their name. The data's format decides only among several that fit."""
    if requested is None and not noted(tokenizer, "format") and data_format in fitting_formats(tokenizer):
        try:
            default_format(tokenizer)
        except FIMError:
            requested = data_format
    return resolve(requested, tokenizer), requested or name_of(tokenizer)


def with_trained_format(tokenizer: Tokenizer, settings: Settings, name: Any) -> Tokenizer:
    """Notes how a run laid out its examples: a preset's name if one does the same, and `name` if that one does."""

    def examples_of(format: Format) -> tuple[Any, ...]:
        return (*required_tokens(replace(format, repository_token=None)), format.psm, format.spm, format.bos)

    trained = replace(settings.format, file_separator=settings.split_sample, eod=None)
    alike = [each for each, format in FORMATS.items() if examples_of(format) == examples_of(trained)]
    format = name if name in alike else alike[0] if alike else asdict(trained)
    return with_notes(tokenizer, format=format, layout="spm" if trained.psm and settings.spm_rate == 1 else None)


def choose_format(
    tokenizer: Tokenizer, requested: str | None, stored_format: str | None = None
) -> tuple[Tokenizer, str]:
    """The tokenizer to train with, and its format's name. A chat model's is given its base model's EOD.

    `stored_format` is that of the imported or prepared folder which the tokenizer must match. Its EOD then stays.
    """
    name = requested or stored_format or default_format(tokenizer)
    if (eod := base_eod(tokenizer)) == tokenizer.eod:
        return tokenizer, name
    found = f"{tokenizer.name} ends a chat turn with {tokenizer.detokenize([tokenizer.eod])}"
    usual = tokenizer.detokenize([eod])
    if stored_format:
        logger.warning("%s, and code will end so too. To end it in %s, import or prepare it again.", found, usual)
        return tokenizer, name
    logger.warning("%s. Code and middles will end in %s, as they did for its base model.", found, usual)
    return with_changes(tokenizer, eod=eod), name


def with_format(tokenizer: Tokenizer, name: str, headers: bool = True) -> tuple[Tokenizer, list[str]]:
    """The tokenizer with a note of the format and every token that its documents use, and the tokens that are new."""
    format = FORMATS[name]
    names = required_tokens(format)
    if format.pad and tokenizer.token_id(format.prefix) is None:
        names.append(format.pad)
    if headers and format.file_header:
        names += FILE_HEADER_TOKENS
    return with_special_tokens(with_notes(tokenizer, format=name, layout=None), names)
