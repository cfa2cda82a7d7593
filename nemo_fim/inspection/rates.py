"""Measured against configured rates, allowing for pieces that share a draw."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from nemo_fim.inspection.checks import Chance
from nemo_fim.intervals import proportion_interval

_STANDARD_ERRORS = 4.5
"""Wide, since a false alarm stops a job."""


def compare(hits: int, count: int, expected: float, variance: float) -> dict[str, Any]:
    """`expected` and `variance` are those of `hits`, if the dataset is true to its rates."""
    measured, configured = hits / count, expected / count
    independent = count * count * configured * (1 - configured) / variance if variance > 1e-9 else count
    return {
        "configured": configured,
        "measured": measured,
        "interval": proportion_interval(measured, min(independent, count)),
        "count": count,
        "ok": abs(hits - expected) <= _STANDARD_ERRORS * math.sqrt(max(variance, 0)) + 1 + count / 200,
    }


def transform_rate(chances: Sequence[tuple[int, Chance]]) -> dict[str, Any]:
    """Each chance comes with the number of its member of the blend."""
    documents: dict[tuple[int, tuple[int, int], float, float], Counter[int]] = defaultdict(Counter)
    for member, chance in chances:
        documents[member, chance.document, chance.rate, chance.fragment_rate][chance.file] += 1
    expected = variance = 0.0
    for (_member, _document, rate, fragment_rate), files in documents.items():
        mean = fragment_rate * sum(files.values())  # given that the document is drawn
        within = fragment_rate * (1 - fragment_rate) * sum(windows**2 for windows in files.values())
        expected += rate * mean
        variance += rate * within + rate * (1 - rate) * mean**2
    return compare(sum(chance.transformed for _, chance in chances), len(chances), expected, variance)


def independent_rate(outcomes: Sequence[tuple[bool, float]]) -> dict[str, Any]:
    """Each outcome comes with its configured chance."""
    hits, rates = sum(hit for hit, _ in outcomes), [rate for _, rate in outcomes]
    return compare(hits, len(outcomes), sum(rates), sum(rate * (1 - rate) for rate in rates))
