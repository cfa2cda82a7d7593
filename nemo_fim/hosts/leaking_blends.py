"""Warns when code that is blended with requests may hold what the requests held out."""

from collections.abc import Iterable
from pathlib import Path

from nemo_fim.corpus.manifest import read_manifest
from nemo_fim.hosts.example import Log

_SPLIT_KEYS = ("holdout_after", "valid_fraction", "valid_paths", "seed")


def warn_if_held_out_differently(requests: Path, code: Iterable[Path], log: Log) -> None:
    """`requests` is a prepared folder. Code that is not one has held out nothing of it."""
    for source in code:
        if _split_of(source) != _split_of(requests):
            log.warning(
                f"nemo-fim: {source} was not held out as the requests in {requests} were. If it has the same "
                "repository, the model is trained on its own tasks: prepare it with the same --holdout-after, --seed "
                "and --valid flags."
            )


def _split_of(folder: Path) -> list[object] | None:
    manifest = read_manifest(folder.expanduser())
    return None if manifest is None else [manifest["settings"].get(key) for key in _SPLIT_KEYS]
