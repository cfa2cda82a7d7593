"""Adds missing special tokens to a tokenizer, and saves a copy that NeMo and transformers load."""

import json
from collections.abc import Iterable
from pathlib import Path

from nemo_fim.tokenizer.adapter import Tokenizer, backend_of, settings_of
from nemo_fim.tokenizer.backend import Backend
from nemo_fim.tokenizer.huggingface import HuggingFaceBackend
from nemo_fim.tokenizer.sentencepiece import SentencePieceBackend, with_control_symbols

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
    return Tokenizer(new, tokenizer.name, tokenizer.eod, tokenizer.bos, settings_of(tokenizer)), missing


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> Path:
    """Returns the vocabulary's file."""
    folder.mkdir(parents=True, exist_ok=True)
    backend, saved = backend_of(tokenizer), settings_of(tokenizer)
    settings = {key: saved[key] for key in _KEPT_SETTINGS if key in saved}
    settings |= {key: saved[key] for key in _KEPT_TOKENS if tokenizer.token_id(saved.get(key) or "") is not None}
    for key, token in (("eos_token", tokenizer.eod), ("bos_token", tokenizer.bos)):
        if token is not None:
            settings[key] = tokenizer.detokenize([token])
    if isinstance(backend, HuggingFaceBackend):
        # This class reads tokenizer.json as it stands, even where NeMo asks for a slow tokenizer.
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        path, content = folder / "tokenizer.json", backend.serialized.encode()
    else:
        assert isinstance(backend, SentencePieceBackend), "load_tokenizer returns one of these two"
        # transformers reads a control symbol from text only if it is listed.
        listed = {str(token): {"content": tokenizer.detokenize([token]), "special": True} for token in backend.special}
        settings |= {"tokenizer_class": "LlamaTokenizer", "legacy": False, "added_tokens_decoder": listed}
        path, content = folder / "tokenizer.model", backend.serialized
    path.write_bytes(content)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
    return path
