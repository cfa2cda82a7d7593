"""Puts a prepared folder into one of Bridge's recipes."""

import os
from dataclasses import fields
from typing import Any

from megatron.bridge.data.base import DataloaderConfig
from megatron.bridge.training.tokenizers.config import TokenizerConfig

from nemo_fim.corpus.manifest import is_requests
from nemo_fim.errors import FIMError
from nemo_fim.hosts.bridge.provider import FIMDatasetProvider
from nemo_fim.hosts.prepared import read_prepared
from nemo_fim.tokenizer.adapter import backend_of
from nemo_fim.tokenizer.loading import load_tokenizer

_MASK_OPTIONS = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask", "inter_document_masking")


def use_fim(config: Any, data: str | os.PathLike[str], fim: dict[str, Any] | str | None = None) -> None:
    """Replace the dataset and the tokenizer of a `ConfigContainer` by those of a prepared folder.

    `fim` is a block or a format's name. The recipe's length, seed, masks and loader settings stay.
    """
    prepared, old = read_prepared(data), config.dataset
    if config.tokenizer.tokenizer_type == "HuggingFaceTokenizer" and config.tokenizer.tokenizer_model:
        _check_vocabulary(prepared.tokenizer, str(config.tokenizer.tokenizer_model))
    config.tokenizer = TokenizerConfig(
        tokenizer_type="SentencePieceTokenizer" if prepared.tokenizer.endswith(".model") else "HuggingFaceTokenizer",
        tokenizer_model=prepared.tokenizer,
        use_tokenizer_vocab_size=config.tokenizer.use_tokenizer_vocab_size,
    )
    names = (*(field.name for field in fields(DataloaderConfig)), "random_seed", "path_to_cache")
    names += ("seq_length", "skip_getting_attention_mask_from_dataset")
    kept: dict[str, Any] = {name: getattr(old, name) for name in names if hasattr(old, name)}
    kept["dataloader_type"] = "single"  # the samples are shuffled already, and only so can a run grow
    masks = {name: True for name in _MASK_OPTIONS if getattr(old, name, False)}
    config.dataset = FIMDatasetProvider(
        fim=prepared.block(fim or {}),
        options={"blend_per_split": prepared.blend_per_split, **masks},
        **kept,
    )
    if is_requests(prepared.train):  # a short middle must not weigh as much as a long one
        config.model.calculate_per_token_loss, config.ddp.average_in_collective = True, False


def _check_vocabulary(prepared_with: str, model: str) -> None:
    """`prepare` may have added sentinels at the end."""
    theirs = backend_of(load_tokenizer(model)).spellings
    if backend_of(load_tokenizer(prepared_with)).spellings[: len(theirs)] != theirs:
        raise FIMError(
            f"{prepared_with} has another vocabulary than {model}, so the model would misread the data. "
            f"Prepare it again with --tokenizer {model}."
        )
