"""95% confidence intervals."""

import math
import statistics
from collections.abc import Sequence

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
