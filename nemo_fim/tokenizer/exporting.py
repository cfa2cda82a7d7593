"""Saves a tokenizer as its makers published it, plus the tokens that we added."""

import json
from pathlib import Path
from typing import Any

from nemo_fim.tokenizer.adapter import Tokenizer, backend_of, settings_of
from nemo_fim.tokenizer.huggingface import HuggingFaceBackend
from nemo_fim.tokenizer.notes import NOTES_KEY
from nemo_fim.tokenizer.saving import PLAIN_CLASS, training_settings, write_tokenizer
from nemo_fim.tokenizer.sentencepiece import SentencePieceBackend
from nemo_fim.tokenizer.translating import as_tokenizer_json

_OF_ANOTHER_FOLDER = ("auto_map", "backend", "is_local", "name_or_path", "special_tokens_map_file", "tokenizer_file")


def export_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    backend, original = backend_of(tokenizer), settings_of(tokenizer)
    settings = training_settings(tokenizer)
    is_bare_model = isinstance(backend, SentencePieceBackend) and original.get("tokenizer_class") in (None, PLAIN_CLASS)
    if original.get("tokenizer_class") and not is_bare_model:
        settings = _portable(original, settings)
    else:
        settings |= {key: original[key] for key in ("eos_token", NOTES_KEY) if original.get(key)}
    if isinstance(backend, HuggingFaceBackend):
        spec = json.loads(backend.serialized)
        listed = {str(token.pop("id")): token for token in spec.get("added_tokens") or []}
        settings["added_tokens_decoder"] = settings.get("added_tokens_decoder", {}) | listed
        if "auto_map" in original or _class_alters_ids(settings["tokenizer_class"], spec):
            settings = _with_plain_class(settings)
    write_tokenizer(tokenizer, settings, folder)
    if is_bare_model and (translated := as_tokenizer_json(tokenizer)) is not None:
        write_tokenizer(translated, _with_plain_class(settings), folder)


def _portable(original: dict[str, Any], for_training: dict[str, Any]) -> dict[str, Any]:
    """The original's settings, under the names that transformers 4 and 5 both read."""
    settings: dict[str, Any] = {key: for_training[key] for key in ("eos_token", "bos_token") if key in for_training}
    settings |= {key: value for key, value in original.items() if key not in _OF_ANOTHER_FOLDER}
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if further := settings.get("additional_special_tokens"):
        settings["additional_special_tokens"] = [
            each["content"] if isinstance(each, dict) else each for each in further
        ]
    if listed := for_training.get("added_tokens_decoder"):
        settings["added_tokens_decoder"] = listed | settings.get("added_tokens_decoder", {})
    return settings


def _class_alters_ids(name: str, spec: dict[str, Any]) -> bool:
    """Whether one version of transformers lacks the class, or gives other ids with it than tokenizer.json does.

    Version 5 builds each class's own pipeline and takes only the vocabulary from the file. GPT-2's then loses
    StarCoder's splitting of digits, and Llama's loses the spaces of DeepSeek's byte-level vocabulary.
    """
    splitting = spec.get("pre_tokenizer") or {}
    match name.removesuffix("Fast"):
        case "GPT2Tokenizer":
            return splitting.get("type") != "ByteLevel" or bool(spec.get("normalizer"))
        case "LlamaTokenizer":
            return not spec["model"].get("byte_fallback")
    return name == "TokenizersBackend"


def _with_plain_class(settings: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"model_input_names": ["input_ids", "attention_mask"]}
    if settings["tokenizer_class"].startswith("Llama"):
        defaults["padding_side"] = "left"
    return defaults | settings | {"tokenizer_class": PLAIN_CLASS}
