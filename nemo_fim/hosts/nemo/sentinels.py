"""Makes sure that each sentinel has an id, and an embedding row."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nemo.utils import logging

from nemo_fim.datasets.blends import leaves
from nemo_fim.errors import FIMError
from nemo_fim.formats.settings import TOKEN_KEYS
from nemo_fim.hosts.nemo.job import fim_settings
from nemo_fim.tokenizer.wrappers import adapt


def add_before_sizing(model: Any) -> None:
    """NeMo adds sentinels to a `megatron` tokenizer only after the embedding is sized. Keep its order of ids."""
    if model.cfg.tokenizer.library != "megatron" or not hasattr(model.tokenizer, "additional_special_tokens"):
        return
    settings, tokenizer = fim_settings(model.cfg), adapt(model.tokenizer)
    names = [name for key in TOKEN_KEYS[:-1] if (name := getattr(settings.format, key))]
    known = [name for name in names if tokenizer.token_id(name) is not None]
    if not known:
        logging.warning(f"nemo-fim: adding {', '.join(names)} to the tokenizer. Their embeddings start untrained.")
    # Where only some are missing, they are misspelt: the dataset's own check will name them.
    separator = [settings.split_sample] if tokenizer.token_id(settings.split_sample or "") is not None else []
    model.tokenizer.add_special_tokens({"additional_special_tokens": (known or names) + separator})


@contextmanager
def frozen(tokenizer: Any) -> Iterator[None]:
    """Keeps NeMo from adding tokens for which the embedding has no row."""
    tokenizer.add_special_tokens = lambda tokens: 0
    try:
        yield
    finally:
        del tokenizer.add_special_tokens


def check_embedding(model: Any) -> None:
    rows = model.cfg.get("override_vocab_size") or model.padded_vocab_size
    for dataset in leaves(model._train_ds):
        vocabulary = dataset._transform.vocabulary
        used = (*vocabulary.sentinels.values(), vocabulary.eod, vocabulary.end, vocabulary.pad, vocabulary.separator)
        tokenizer = vocabulary.codec.tokenizer
        if (highest := max(token for token in used if token is not None)) >= rows:
            raise FIMError(
                f"The token {tokenizer.detokenize([highest])!r} has id {highest}, but the embedding has {rows} rows. "
                f"Raise model.override_vocab_size to at least {tokenizer.vocab_size}, or remove it."
            )
