"""Puts an example's sentinels and parts in order. Training samples and prompts both come from here."""

from array import array
from collections.abc import Mapping, Sequence
from typing import TypeAlias

Run: TypeAlias = "memoryview | array[int]"
"""Consecutive ids as 64-bit integers. Runs are joined as bytes, so a sample's ids are copied only once."""


def lay_out(
    layout: str, sentinels: Mapping[str, int], parts: Mapping[str, Sequence[Run]], start: int = 0
) -> tuple[list[Run], dict[str, slice]]:
    """Follow a layout such as "P prefix S suffix M middle".

    Returns the ids, and where each part lies in a sequence in which they begin at `start`.
    """
    runs: list[Run] = []
    places, end = {}, start
    for slot in layout.split():
        if slot in sentinels:
            runs.append(array("q", (sentinels[slot],)))
            end += 1
        else:
            part_start = end
            for run in parts[slot]:
                runs.append(run)
                end += len(run)
            places[slot] = slice(part_start, end)
    return runs, places
