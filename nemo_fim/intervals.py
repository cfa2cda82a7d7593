"""95% confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from functools import cache

Z = 1.96
Interval = tuple[float, float]


def proportion_interval(share: float, count: float) -> Interval:
    """Wilson's, which stays sound at 0 and 1."""
    if not count:
        return 0.0, 1.0
    centre, scale = share + Z**2 / (2 * count), 1 + Z**2 / count
    spread = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    return max(min((centre - spread) / scale, share), 0.0), min(max((centre + spread) / scale, share), 1.0)


def mean_interval(values: Sequence[float], lowest: float = 0.0) -> Interval:
    """Of values from `lowest` to 1."""
    if len(values) < 2:
        return lowest, 1.0
    mean, spread = statistics.fmean(values), Z * statistics.stdev(values) / math.sqrt(len(values))
    return max(mean - spread, lowest), min(mean + spread, 1.0)


def t_tail(t: float, degrees: int) -> float:
    """The chance that Student's t is further from 0 than `t`. For whole degrees of freedom it is a finite series."""
    angle, is_odd = math.atan(abs(t) / math.sqrt(degrees)), degrees % 2
    total, term = 0.0, math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = 2 / math.pi * (angle + math.sin(angle) * total) if is_odd else math.sin(angle) * total
    return max(1 - inside, 0.0)


@cache
def t_quantile(degrees: int) -> float:
    """What takes the place of `Z` when a variance is estimated from few values."""
    low, high = Z, 13.0  # one degree of freedom gives 12.7
    while high - low > 1e-6:
        middle = (low + high) / 2
        low, high = (middle, high) if t_tail(middle, degrees) > 0.05 else (low, middle)
    return high
