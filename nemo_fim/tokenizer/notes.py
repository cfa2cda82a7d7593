"""What nemo-fim notes in the `tokenizer_config.json` that it saves, so that it travels with the tokenizer.

transformers keeps a key that it does not know when it saves a tokenizer again.
"""

from typing import Any

from nemo_fim.tokenizer.adapter import Tokenizer, settings_of, with_changes

NOTES_KEY = "nemo_fim"

ORIGINAL_SETTINGS = "original_settings"
"""In a copy made for training: the settings of the original that the copy lacks or changes."""


def noted(tokenizer: Tokenizer, key: str) -> Any:
    """`format` is what `fim.format` was in training. `layout` is there if only one of the two was trained."""
    return settings_of(tokenizer).get(NOTES_KEY, {}).get(key)


def with_notes(tokenizer: Tokenizer, **notes: Any) -> Tokenizer:
    """A note of None is removed."""
    settings = settings_of(tokenizer)
    kept = {key: value for key, value in (settings.get(NOTES_KEY, {}) | notes).items() if value is not None}
    return with_changes(tokenizer, saved_settings=settings | {NOTES_KEY: kept})
