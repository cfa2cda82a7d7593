"""Loads a tokenizer from a folder, a file or the Hugging Face Hub, without transformers."""

import json
import os
from pathlib import Path
from typing import Any

from nemo_fim.errors import FIMError
from nemo_fim.tokenizer.adapter import Tokenizer
from nemo_fim.tokenizer.backend import Backend
from nemo_fim.tokenizer.huggingface import HuggingFaceBackend, byte_alphabet
from nemo_fim.tokenizer.sentencepiece import SentencePieceBackend
from nemo_fim.tokenizer.wrappers import adapt

BUILT_IN = "bytes"
STARCODER_SPECIALS = (
    "<|endoftext|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>",
    "<reponame>", "<filename>", "<gh_stars>", "<repo_name>", "<file_sep>",
)  # fmt: skip
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model")
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_TEMPLATE_FILE = "chat_template.jinja"
_USUAL_END_TOKENS = ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>", "<｜end▁of▁sentence｜>")


def load_tokenizer(name_or_path: str | os.PathLike[str], *, eod: str | None = None) -> Tokenizer:
    """Load a folder, a `tokenizer.json`, a SentencePiece model, or a model's name on the Hugging Face Hub.

    The name "bytes" gives a built-in tokenizer with one token per byte and StarCoder's special tokens.
    `eod` names the token that ends a document, where the tokenizer's `eos_token` is missing or is another one.
    """
    name = os.fspath(name_or_path)
    backend: Backend
    if name == BUILT_IN and not os.path.exists(name):
        backend, settings = _byte_backend(), {}
    else:
        path = _locate(name)
        backend, settings = _read_backend(path), _read_settings(path.parent)

    named_end = eod or settings.get("eos_token")
    candidates = [named_end] if named_end else _USUAL_END_TOKENS
    end = next((token for token in map(backend.token_id, candidates) if token is not None), None)
    if end is None:
        raise FIMError(
            f"Tokenizer {name} has no end-of-document token: it lacks {', '.join(map(repr, candidates))}. "
            "Name one of its tokens as eos_token in tokenizer_config.json, or pass eod= to load_tokenizer."
        )
    bos = backend.token_id(settings.get("bos_token") or "<s>")
    return Tokenizer(backend, name, end, bos if bos in backend.special else None, settings)


def as_tokenizer(given: Any) -> Tokenizer:
    """A name or path is loaded. Any other library's tokenizer is adapted."""
    return load_tokenizer(given) if isinstance(given, str | os.PathLike) else adapt(given)


def _locate(name: str) -> Path:
    """The vocabulary file of a tokenizer, downloaded with its settings if it is not on disk."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        path = _download(name)
    for file_name in _VOCABULARY_FILES:
        if (path / file_name).is_file():
            return path / file_name
    raise FIMError(
        f"Tokenizer {name} has no {' or '.join(_VOCABULARY_FILES)}. "
        "Write one with transformers: AutoTokenizer.from_pretrained(...).save_pretrained(folder)."
    )


def _read_settings(folder: Path) -> dict[str, Any]:
    """What transformers saved beside the vocabulary, with each named token as a plain string."""
    settings: dict[str, Any] = {}
    for path in (folder / file_name for file_name in _SETTINGS_FILES):
        if path.is_file():
            try:
                settings |= json.loads(path.read_bytes())
            except (ValueError, TypeError) as error:
                raise FIMError(f"{path} is not a JSON object ({error}). Save the tokenizer again.") from error
    if (template := folder / _TEMPLATE_FILE).is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8-sig")
    return {
        key: value["content"] if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in settings.items()
    }


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    def fetch(file_name: str) -> Path | Exception:
        try:
            return Path(hf_hub_download(name, file_name))
        except Exception as error:  # the hub's errors share no base class across its versions
            return error

    for file_name in _VOCABULARY_FILES:
        if isinstance(found := fetch(file_name), Path):
            for settings_file in (*_SETTINGS_FILES, _TEMPLATE_FILE):
                fetch(settings_file)
            return found.parent
    raise FIMError(
        f"Tokenizer {name!r} is not a file or folder, and did not download from huggingface.co "
        f"({type(found).__name__}). Check the name, and set HF_TOKEN if the model is gated."
    )


def _read_backend(path: Path) -> Backend:
    content = path.read_bytes()
    try:
        if path.suffix == ".json":
            backend = HuggingFaceBackend(content.decode(json.detect_encoding(content)))
            backend.encode("a")  # the library reads the file only when it is first used
            return backend
        return SentencePieceBackend(content, {})
    except FIMError:
        raise
    except Exception as error:  # tokenizers raises bare Exception
        raise FIMError(f"{path} is not a tokenizer that can be read ({error}). Copy or download it again.") from error


def _byte_backend() -> Backend:
    vocab = {character: byte for byte, character in enumerate(byte_alphabet())}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    spec = {"version": "1.0", "pre_tokenizer": byte_level, "decoder": byte_level}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    return HuggingFaceBackend(json.dumps(spec | {"model": model})).with_special_tokens(STARCODER_SPECIALS)
