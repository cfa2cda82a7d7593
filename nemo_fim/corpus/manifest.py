"""`manifest.json`: what a prepared folder holds and what it was made from. Its presence marks the folder finished."""

import json
import os
from pathlib import Path
from typing import Any

from nemo_fim.errors import FIMError, WrongTokenizer
from nemo_fim.tokenizer.adapter import Tokenizer

FILE_NAME = "manifest.json"
DATA_FILE = "data.yaml"
TASKS_FILE = "tasks.jsonl"
MAKER = "nemo-fim prepare"
FORMAT_VERSION = 2
"""The latest that can be read. Only conversations of several turns and editor requests need 2."""
SPLITS = ("train", "valid")
LONGEST_REQUEST = 2048
"""In tokens, unless --max-tokens says otherwise."""


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if `prepare` did not make the folder. Other tools write files of this name too."""
    path = folder / FILE_NAME
    if not path.is_file():
        return None
    content = path.read_bytes()
    try:
        manifest = json.loads(content)
    except ValueError as error:
        if MAKER.encode() not in content:
            return None
        raise FIMError(f"{path} is damaged ({error}). Copy the folder again, or delete and prepare it again.") from None
    if not isinstance(manifest, dict) or manifest.get("made_by") != MAKER:
        return None
    if manifest["format_version"] > FORMAT_VERSION:
        raise FIMError(
            f"{path} has format version {manifest['format_version']}, and this nemo-fim reads up to {FORMAT_VERSION}. "
            "Upgrade nemo-fim."
        )
    return manifest


def holds_rows(manifest: dict[str, Any]) -> bool:
    """Whether the folder has instruction rows or editor requests, and not code."""
    return "template" in manifest["settings"] or holds_requests(manifest)


def holds_requests(manifest: dict[str, Any]) -> bool:
    return "editors" in manifest["settings"]


def request_length(manifest: dict[str, Any] | None) -> int | None:
    """The length of a sample that any request of the folder fits. None for other data."""
    return manifest["settings"]["max_tokens"] or LONGEST_REQUEST if manifest and holds_requests(manifest) else None


def is_requests(prefix: str | os.PathLike[str] | None) -> bool:
    """Whether a corpus is a split of a folder of editor requests."""
    manifest = read_manifest(Path(prefix).parent) if prefix and Path(prefix).name in SPLITS else None
    return manifest is not None and holds_requests(manifest)


def check_tokenizer(prefix: str | os.PathLike[str], tokenizer: Tokenizer) -> None:
    """Refuse a prepared corpus that another tokenizer encoded."""
    folder = Path(prefix).parent
    manifest = read_manifest(folder) if Path(prefix).name in SPLITS else None
    if manifest and (made_with := manifest["tokenizer"])["fingerprint"] != tokenizer.fingerprint:
        raise WrongTokenizer(
            f"{folder / FILE_NAME} says that the corpus was made with another tokenizer ({made_with['vocab_size']} "
            f"tokens, fingerprint {made_with['fingerprint'][:8]}) than the model's ({tokenizer.vocab_size} tokens, "
            f"{tokenizer.fingerprint[:8]}). Set model.tokenizer.type={folder / 'tokenizer'} with "
            "model.tokenizer.use_fast=true, or prepare the corpus again with the model's tokenizer."
        )
