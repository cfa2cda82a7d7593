"""Adds missing special tokens to a tokenizer, and saves the copy that training reads."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nemo_fim.tokenizer.adapter import Tokenizer, backend_of, companion_files, opens_with_bos, settings_of, with_changes
from nemo_fim.tokenizer.backend import Backend
from nemo_fim.tokenizer.huggingface import HuggingFaceBackend
from nemo_fim.tokenizer.notes import NOTES_KEY, ORIGINAL
from nemo_fim.tokenizer.sentencepiece import SentencePieceBackend, with_control_symbols

PLAIN_CLASS = "PreTrainedTokenizerFast"
"""Reads tokenizer.json as it stands, in every version of transformers and where NeMo asks for a slow tokenizer."""

_KEPT_SETTINGS = ("chat_template", "model_max_length", "add_bos_token")
_KEPT_TOKENS = ("pad_token", "unk_token")


def with_special_tokens(tokenizer: Tokenizer, names: Iterable[str]) -> tuple[Tokenizer, list[str]]:
    """The tokenizer with each name as one token, and the names that needed a new id."""
    names = list(dict.fromkeys(names))
    missing = [name for name in names if tokenizer.token_id(name) is None]
    unreadable = [name for name in names if tokenizer.token_id(name) not in tokenizer.tokenize(name)]
    if not unreadable:
        return tokenizer, []
    old = backend_of(tokenizer)
    new: Backend
    if isinstance(old, HuggingFaceBackend):
        new = old.with_special_tokens(unreadable)
    else:
        assert isinstance(old, SentencePieceBackend), "load_tokenizer returns one of these two"
        new = SentencePieceBackend(with_control_symbols(old.serialized, missing), {})
    return with_changes(tokenizer, backend=new), missing


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> Path:
    """Save a copy that gives NeMo our ids, with EOD as its EOS. Returns the vocabulary's file.

    The original's other settings go into a note, from which an export restores them.
    """
    original, settings = dict(settings_of(tokenizer)), training_settings(tokenizer)
    notes = original.pop(NOTES_KEY, {})
    differing = {key: value for key, value in original.items() if key not in settings or settings[key] != value}
    undo = {"settings": differing, "lacks": sorted(settings.keys() - original.keys())}
    return write_tokenizer(tokenizer, settings | {NOTES_KEY: notes | {ORIGINAL: undo}}, folder)


def training_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    backend, saved = backend_of(tokenizer), settings_of(tokenizer)
    settings = {key: saved[key] for key in _KEPT_SETTINGS if key in saved}
    settings |= {key: saved[key] for key in _KEPT_TOKENS if tokenizer.token_id(saved.get(key) or "") is not None}
    for key, token in (("eos_token", tokenizer.eod), ("bos_token", tokenizer.bos)):
        if token is not None:
            settings[key] = tokenizer.detokenize([token])
    if isinstance(backend, HuggingFaceBackend):
        settings |= {"tokenizer_class": PLAIN_CLASS, "clean_up_tokenization_spaces": False}
        return settings | {"model_input_names": ["input_ids", "attention_mask"]}
    # Only its legacy mode puts SentencePiece's dummy space before a text that starts with a space.
    # transformers reads a control symbol from text only if it is listed.
    listed = {str(token): {"content": tokenizer.detokenize([token]), "special": True} for token in backend.special}
    return settings | {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": saved.get("legacy", True),
        "added_tokens_decoder": listed,
    }


def write_tokenizer(tokenizer: Tokenizer, settings: dict[str, Any], folder: Path) -> Path:
    """Returns the vocabulary's file."""
    folder.mkdir(parents=True, exist_ok=True)
    backend = backend_of(tokenizer)
    if isinstance(backend, HuggingFaceBackend):
        bos = tokenizer.bos if opens_with_bos(tokenizer) else None
        path, content = folder / "tokenizer.json", backend.for_saving(bos).encode()
    else:
        assert isinstance(backend, SentencePieceBackend), "load_tokenizer returns one of these two"
        path, content = folder / "tokenizer.model", backend.serialized
    path.write_bytes(content)
    for file in companion_files(tokenizer):
        if file != (copy := folder.absolute() / file.name):
            shutil.copyfile(file, copy)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
    return path
