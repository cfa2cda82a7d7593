"""A corpus of instruction rows: each document is one row, and a third file says which of its ids are trained."""

import os
from bisect import bisect_left, bisect_right
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.corpus.manifest import SPLITS, holds_rows, read_manifest
from nemo_fim.errors import FIMError

RANGES_SUFFIX = ".trained"
RANGE = np.dtype([("start", "<i4"), ("stop", "<i4"), ("is_fim", "<i4")])
"""Where a row's answer or middle lies, with its terminator. With several answers, from the first to the last."""
GAPS_SUFFIX = ".gaps"
GAP = np.dtype([("row", "<i8"), ("start", "<i4"), ("stop", "<i4")])
"""What lies between two answers of a row, and has no loss. Gaps are stored in the order of their rows."""


def read_trained_ranges(prefix: str | os.PathLike[str] | None) -> NDArray[Any] | None:
    """None for a corpus of code."""
    if prefix is None:
        return None
    path, split = Path(f"{prefix}{RANGES_SUFFIX}"), Path(prefix).name
    manifest = read_manifest(path.parent) if split in SPLITS else None
    if not (manifest and holds_rows(manifest)):
        return np.fromfile(path, RANGE) if path.is_file() else None
    if not path.is_file() or path.stat().st_size != RANGE.itemsize * manifest["splits"][split]["documents"]:
        raise FIMError(f"{path} is missing or cut off, so the prompts would be trained. Copy the folder again.")
    return np.fromfile(path, RANGE)


def read_gaps(prefix: str | os.PathLike[str] | None) -> NDArray[Any]:
    """Empty unless some row has several answers."""
    path, split = Path(f"{prefix}{GAPS_SUFFIX}"), Path(prefix or "").name
    gaps = np.fromfile(path, GAP) if prefix is not None and path.is_file() else np.zeros(0, GAP)
    manifest = read_manifest(path.parent) if split in SPLITS else None
    if manifest and len(gaps) != manifest["splits"][split].get("gaps", 0):
        raise FIMError(f"{path} is missing or cut off, so the questions would be trained. Copy the folder again.")
    return gaps


def answer_mask(ranges: NDArray[Any], gaps: NDArray[Any], row: int, length: int) -> NDArray[np.bool_]:
    """True on the row's answers."""
    mask = np.zeros(length, dtype=bool)
    mask[ranges["start"][row] : ranges["stop"][row]] = True
    rows = gaps["row"]  # NumPy's own search would copy this column for each call
    for _row, start, stop in gaps[bisect_left(rows, row) : bisect_right(rows, row)].tolist():
        mask[start:stop] = False
    return mask


def check_requests_fit(lengths: NDArray[Any], room: int, name: str) -> None:
    """Leaving the long ones out would leave out those with the most snippets."""
    if too_long := int(np.count_nonzero(lengths > room)):
        raise FIMError(
            f"{too_long:,} of the {len(lengths):,} requests of {name} are longer than a sample of {room:,} tokens. "
            f"Raise the sequence length to {int(lengths.max()):,}, or prepare them with --max-tokens {room}."
        )


def pack(lengths: NDArray[Any], room: int) -> NDArray[np.int64]:
    """The first row of each sample, and the count of rows. No row may be longer than `room`."""
    ends = np.concatenate(([0], lengths.cumsum(dtype=np.int64)))
    following = (ends.searchsorted(ends + room, side="right") - 1).data
    firsts = [0]
    while firsts[-1] < len(lengths):
        firsts.append(following[firsts[-1]])
    return np.array(firsts)


def packed_samples(lengths: NDArray[Any], room: int) -> int:
    return len(pack(np.random.RandomState(0).permutation(lengths[lengths <= room]), room)) - 1
