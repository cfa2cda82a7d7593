"""The path and language of every file in a prepared corpus: a JSON line per document, and the lines' offsets."""

import json
from pathlib import Path
from typing import Any

import numpy as np

LINES_SUFFIX = ".files.jsonl"
OFFSETS_SUFFIX = ".files.offsets"
OFFSET_TYPE = "<i8"


def has_catalog(prefix: str | None) -> bool:
    return prefix is not None and all(Path(prefix + suffix).is_file() for suffix in (LINES_SUFFIX, OFFSETS_SUFFIX))


def catalog_entry(prefix: str, document: int) -> dict[str, Any]:
    """`repository`, and `files`: a list of `path` and `language`, in the document's order."""
    (offset,) = np.fromfile(prefix + OFFSETS_SUFFIX, OFFSET_TYPE, count=1, offset=8 * document)
    with open(prefix + LINES_SUFFIX, "rb") as lines:
        lines.seek(int(offset))
        return json.loads(lines.readline())
