"""Compares a served sample of instruction rows with the stored rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.fim.pieces import Excerpt
from nemo_fim.inspection.checks import Findings
from nemo_fim.inspection.reading import Served, ServedPiece, unshifted


def read_rows(
    item: dict[str, Any], excerpts: Sequence[Excerpt], ranges: NDArray[Any], extra_token: bool
) -> tuple[Served, Findings]:
    ids, trained = unshifted(item, extra_token)
    segments, breaches, at = [], [], 0
    for excerpt in excerpts:
        start, stop, is_fim = ranges[excerpt.sequence].tolist()
        breaches += ["lost_text"] * (not np.array_equal(ids[at : at + excerpt.stop], excerpt.stored[:]))
        breaches += ["untrained_end"] * (not trained[at + start : at + stop].all())
        breaches += ["trained_prompt"] * bool(not is_fim and trained[at : at + start].any())
        segments.append(ServedPiece(at, at + excerpt.stop - 1))
        at += excerpt.stop
    return Served(ids, trained, at, segments), Findings(breaches + ["trained_padding"] * bool(trained[at:].any()))
