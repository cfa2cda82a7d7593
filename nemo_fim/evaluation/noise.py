"""Intervals and p-values for tasks that may share a file or a commit.

Such tasks succeed and fail together, so they say less than as many independent ones. Linking tasks by both file and
commit would chain most of them into one cluster, so the two are kept apart: this is two-way clustering.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean, variance
from typing import NamedTuple

from nemo_fim.intervals import Interval, Z, mean_interval, proportion_interval, t_quantile, t_tail


class Origin(NamedTuple):
    """Where a task comes from. It shares an unknown file or commit with no other task."""

    file: Hashable | None = None
    commit: Hashable | None = None


Clusters = list[list[int]]
"""The positions of the tasks in each cluster."""


def score_interval(values: Sequence[float], origins: Sequence[Origin]) -> Interval:
    """Of the mean of scores from 0 to 1."""
    if not _is_binary(values):
        return _mean_interval(values, origins, lowest=0.0)
    share, count = fmean(values), float(len(values))
    if clusterings := _clusterings(origins):
        if min(map(len, clusterings)) == 1:
            return 0.0, 1.0
        if share in (0, 1):  # nothing shows how alike a cluster's tasks are, so take them as one
            count = min(map(_effective_count, clusterings))
        else:  # Korn and Graubard's effective number of tasks
            error, degrees = _standard_error(values, clusterings)
            count = min(share * (1 - share) * (Z / (t_quantile(degrees) * error)) ** 2, count)
    return proportion_interval(share, count)


def change_interval(differences: Sequence[float], origins: Sequence[Origin]) -> Interval:
    return _mean_interval(differences, origins, lowest=-1.0)


def p_value(differences: Sequence[float], origins: Sequence[Origin]) -> float:
    """How often chance would give a mean difference this large. Clusters never make it smaller."""
    independent, clusterings = _independent_p_value(differences), _clusterings(origins)
    if not clusterings:
        return independent
    changed = min(sum(any(differences[at] for at in cluster) for cluster in clusters) for clusters in clusterings)
    if changed < 2:
        return 1.0
    error, degrees = _standard_error(differences, clusterings)
    clustered = t_tail(fmean(differences) / error, degrees) if error else 0.0
    return max(independent, clustered, 2.0 ** (1 - changed))  # flipping whole clusters' signs can give no less


def _independent_p_value(differences: Sequence[float]) -> float:
    """How often a change this large would come of giving each task's difference a random sign."""
    changed = [difference for difference in differences if difference]
    if _is_binary(list(map(abs, changed))):  # McNemar's exact test
        fewer = min(changed.count(1), changed.count(-1))
        return min(2 * sum(math.comb(len(changed), count) for count in range(fewer + 1)) / 2 ** len(changed), 1.0)
    normal = math.erfc(abs(sum(changed)) / math.sqrt(2 * sum(difference**2 for difference in changed)))
    return max(normal, 2.0 ** (1 - len(changed)))  # the exact test can give no less


def _is_binary(values: Sequence[float]) -> bool:
    return all(value in (0, 1) for value in values)


def _mean_interval(values: Sequence[float], origins: Sequence[Origin], lowest: float) -> Interval:
    if not (clusterings := _clusterings(origins)):
        return mean_interval(values, lowest)
    if min(map(len, clusterings)) == 1:
        return lowest, 1.0
    error, degrees = _standard_error(values, clusterings)
    mean, spread = fmean(values), t_quantile(degrees) * error
    return max(mean - spread, lowest), min(mean + spread, 1.0)


def _clusterings(origins: Sequence[Origin]) -> list[Clusters]:
    """By file and by commit, each only if some tasks share one."""
    clusterings = []
    for keys in zip(*origins, strict=True):
        shared, alone = defaultdict(list), []
        for position, key in enumerate(keys):
            if key is None:
                alone.append([position])
            else:
                shared[key].append(position)
        if len(shared) + len(alone) < len(keys):
            clusterings.append([*shared.values(), *alone])
    return clusterings


def _standard_error(values: Sequence[float], clusterings: list[Clusters]) -> tuple[float, int]:
    """Of the mean, and its degrees of freedom. A two-way estimate can come out too small, so the largest is taken."""
    estimates = [_variance_of_mean(values, clusters) for clusters in clusterings]
    if len(clusterings) == 2:
        estimates.append(sum(estimates) - _variance_of_mean(values, _intersections(*clusterings)))
    degrees = max(round(min(map(_effective_count, clusterings))) - 1, 1)
    return math.sqrt(max(*estimates, variance(values) / len(values))), degrees


def _variance_of_mean(values: Sequence[float], clusters: Clusters) -> float:
    """A large cluster pulls the mean towards itself, which hides its deviation. The divisor undoes that (CR2)."""
    mean, count = fmean(values), len(values)
    squares = (sum(values[at] - mean for at in cluster) ** 2 / (1 - len(cluster) / count) for cluster in clusters)
    return sum(squares) / count**2


def _intersections(first: Clusters, second: Clusters) -> Clusters:
    in_second = {position: number for number, cluster in enumerate(second) for position in cluster}
    cells = defaultdict(list)
    for number, cluster in enumerate(first):
        for position in cluster:
            cells[number, in_second[position]].append(position)
    return list(cells.values())


def _effective_count(clusters: Clusters) -> float:
    """How many clusters of equal size these are worth (Kish)."""
    return sum(map(len, clusters)) ** 2 / sum(len(cluster) ** 2 for cluster in clusters)
