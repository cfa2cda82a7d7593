"""Chooses a middle from a file's syntax tree, by the AST-FIM recipe (arXiv 2506.00204)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from nemo_fim.fim.draws import CutDraws
from nemo_fim.fim.pieces import Piece
from nemo_fim.fim.rulers import Bytes
from nemo_fim.fim.spans import Region, Span

Nodes = NDArray[np.int32]
"""Three rows with a column per node, parents first: start byte, stop byte, and the parent's column (-1 at the top)."""

NodeSource = Callable[[Piece], Nodes | None]
"""The nodes of a piece's whole file, in bytes from its true start. None for another language or a broken file."""


def syntax_span(region: Region, piece: Piece, nodes: Nodes, draws: CutDraws) -> Span | None:
    """Half the time one node, drawn by size. Otherwise the run of siblings that best overlaps a random span."""
    window, first_token = region.window, region.start[0]
    ruler = Bytes(window, first_token, region.stop)
    earlier = piece.excerpt.stored[piece.file_start : piece.stored_start + (first_token - piece.start)]
    # Nodes count bytes from the file's true start, and the ruler from the region's first token.
    base = int(window.codec.byte_counts.take(earlier).sum())
    low, high = base + region.start[1], base + ruler.total

    left, right = nodes[0].searchsorted(np.array([low, high], dtype=np.int32))
    starts, stops, _parents = inside = nodes[:, left:right]
    cap = region.max_characters or high  # a span has no more characters than bytes
    sizes = stops - starts
    sizes[(stops > high) | (sizes > cap)] = 0  # never drawn
    ends = sizes.cumsum(dtype=np.int64)
    if not len(ends) or not ends[-1]:
        return None

    span = None
    if draws.third >= 0.5:
        target = sorted(low + int(draw * (high - low + 1)) for draw in (draws.first, draws.second))
        span = _sibling_run(inside, sizes > 0, target[0], min(target[1], target[0] + cap), cap)
    if span is None:
        chosen = ends.searchsorted(int(draws.first * ends[-1]), side="right")
        span = int(starts[chosen]), int(stops[chosen])
    start, stop = ruler.point(span[0] - base), ruler.point(span[1] - base)
    splits_special = any(offset and window.ids[index] in window.codec.special for index, offset in (start, stop))
    return None if splits_special else (start, stop)


def _sibling_run(nodes: Nodes, usable: NDArray[np.bool_], low: int, high: int, cap: int) -> tuple[int, int] | None:
    """The run of siblings that is most like the bytes from `low` to `high`, by intersection over union."""
    starts, stops, parents = nodes
    overlapping = (usable & (stops > low) & (starts < high) & ((starts >= low) | (stops <= high))).nonzero()[0]
    if not len(overlapping):
        return None
    # Of the nodes that the target cuts through or holds, those nearest the root are one node's children.
    their_parents = parents[overlapping]
    siblings = overlapping[their_parents == their_parents.min()]
    runs = [
        (start, stop)
        for start in starts[siblings[:2]].tolist()
        for stop in stops[siblings[-2:]].tolist()
        if 0 < stop - start <= cap
    ]

    def overlap(run: tuple[int, int]) -> float:
        return (min(run[1], high) - max(run[0], low)) / (max(run[1], high) - min(run[0], low))

    return max(runs, key=overlap, default=None)
