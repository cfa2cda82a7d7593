"""Makes sure that each sentinel has an id, and an embedding row."""

from typing import Any

from nemo.utils import logging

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
