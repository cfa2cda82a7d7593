"""Removes duplicates, and gives each remaining file its split."""

import logging
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_fim.corpus.cleaning.near_duplicates import NearDuplicates
from nemo_fim.corpus.preparing.encoded import EncodedFiles
from nemo_fim.corpus.preparing.encoding import chance
from nemo_fim.corpus.preparing.options import PrepareOptions
from nemo_fim.corpus.preparing.shards import HASHED, TRAIN, VALID
from nemo_fim.errors import FIMError

logger = logging.getLogger(__name__)

MANY_REPOSITORIES = 20
DUPLICATE, NEAR_DUPLICATE = 3, 4


class Selection(NamedTuple):
    assignments: NDArray[np.uint8]
    """For each file: TRAIN, VALID, DUPLICATE or NEAR_DUPLICATE."""

    split_by: str


def select(files: EncodedFiles, options: PrepareOptions) -> Selection:
    rows = files.rows
    assignments = rows["split"].copy()
    # Where copies lie on both sides, the held-out one counts as the first.
    order = np.argsort(assignments != VALID, kind="stable")
    digests = np.ascontiguousarray(rows["digest"][order]).view("V16").ravel()
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    original = np.empty(len(rows), dtype=np.int64)
    original[order] = order[first[inverse.ravel()]]
    is_copy = original != np.arange(len(rows))
    assignments[is_copy] = DUPLICATE

    if options.near_duplicates:
        seen = NearDuplicates(options.near_duplicates)
        for file in order[~is_copy[order]].tolist():
            if seen.seen_or_add(files.signature(file)):
                assignments[file] = NEAR_DUPLICATE

    if options.valid_paths and not (assignments == VALID).any():
        raise FIMError(f"--valid-path {' '.join(options.valid_paths)} matches no kept file. Write it as in .gitignore.")
    if options.valid_paths:
        assignments[assignments == HASHED] = TRAIN
    split_by = "path" if options.valid_paths else "source"
    if len(undecided := np.flatnonzero(assignments == HASHED)):
        assignments[undecided], split_by = _split_by_hash(
            rows[undecided], options, has_valid=bool((assignments == VALID).any())
        )
    if "duplicate" in options.sources.keep:
        assignments[is_copy] = assignments[original[is_copy]]
    return Selection(assignments, split_by)


def _split_by_hash(rows: NDArray[Any], options: PrepareOptions, has_valid: bool) -> tuple[NDArray[Any], str]:
    if options.sources.instructions:
        # The first row trains and the second is held out, so that two rows are enough for NeMo.
        is_valid = rows["draw"] < options.valid_fraction
        is_valid[1:2] |= bool(options.valid_fraction and not has_valid)
        is_valid[0] = False
        return np.where(is_valid, VALID, TRAIN), "row"
    repositories = rows["repository"]
    by_repository = len(np.unique(repositories[repositories != 0])) >= MANY_REPOSITORIES
    keys = np.where((repositories != 0) & by_repository, repositories, rows["digest"][:, 0])
    units, unit_of = np.unique(keys, return_inverse=True)
    draws = np.fromiter((chance(options.seed, "split", int(unit)) for unit in units), dtype=float, count=len(units))
    is_valid = draws < options.valid_fraction
    if options.valid_fraction and not has_valid:
        is_valid[draws.argmin()] = True
    is_valid[draws.argmax()] = False  # however few files there are, training has some
    return np.where(is_valid[unit_of], VALID, TRAIN), "repository" if by_repository else "file"
