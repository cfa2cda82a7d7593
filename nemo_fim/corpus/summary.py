"""What a prepared folder is made of, for `prepare`'s last lines and `inspect`'s page."""

from pathlib import Path
from typing import Any

from nemo_fim.corpus.manifest import SPLITS, holds_rows, read_manifest

_DOMINANT_SHARE = 0.05
_TIMES_THE_MEAN = 10
"""In a corpus of a few files, each has a large share."""


def dominant_file(manifest: dict[str, Any]) -> str | None:
    """A warning, if one file has much of the corpus's tokens."""
    largest = manifest["largest_files"][0]
    share = largest["tokens"] / manifest["tokens"]
    if holds_rows(manifest) or share < max(_DOMINANT_SHARE, _TIMES_THE_MEAN / manifest["files"]):
        return None
    return (
        f"{largest['name']} alone has {share:.1%} of the tokens. If it is not worth that, leave it out with --exclude."
    )


def corpus_summary(prefix: str | None) -> dict[str, Any] | None:
    """None unless the prefix is of a prepared folder of code that has these counts. Older ones do not."""
    manifest = read_manifest(Path(prefix).parent) if prefix and Path(prefix).name in SPLITS else None
    if prefix is None or manifest is None or "languages" not in manifest or holds_rows(manifest):
        return None
    counts = {key: manifest[key] for key in ("files", "tokens", "languages", "largest_files")}
    return {"folder": str(Path(prefix).parent), **counts, "warning": dominant_file(manifest)}
