"""Scores for each task, their means, and the paired comparison of two models."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rapidfuzz.distance import Levenshtein

from nemo_fim.evaluation.answers import Answer, Answers
from nemo_fim.evaluation.execution import program
from nemo_fim.evaluation.tasks import Choice, Infill
from nemo_fim.intervals import mean_interval, proportion_interval

TITLES = {
    "exact_match": "Exact match",
    "edit_similarity": "Edit similarity",
    "stop_rate": "Stops by itself",
    "pass_at_1": "pass@1",
    "accuracy": "Accuracy",
    "normalized_accuracy": "Normalised accuracy",
}
Scores = dict[str, list[float]]
"""By measure, one value for each task."""
_NOISE_LEVEL = 0.05


def score(tasks: Sequence[Any], answers: Answers, passed: Mapping[str, bool] | None) -> Scores:
    """A task with no answer scores 0 on everything."""
    names = ["accuracy", "normalized_accuracy"]
    if isinstance(tasks[0], Infill):
        knows_stops = all(each.get("stopped") is not None for given in answers.values() for each in given)
        names = ["exact_match", "edit_similarity", *["stop_rate"] * knows_stops, *["pass_at_1"] * (passed is not None)]
    scores: Scores = {name: [] for name in names}
    for task in tasks:
        each = [_score_one(task, answer, passed or {}) for answer in answers.get(task.task_id, ())]
        for name in names:
            scores[name].append(fmean(one[name] for one in each) if each else 0.0)
    return scores


def _score_one(task: Infill | Choice, answer: Answer, passed: Mapping[str, bool]) -> dict[str, float]:
    if isinstance(task, Choice):
        raw = answer["log_likelihoods"]
        per_character = [value / len(ending) for value, ending in zip(raw, task.endings, strict=True)]
        best, best_normalized = (values.index(max(values)) for values in (raw, per_character))
        return {"accuracy": best == task.label, "normalized_accuracy": best_normalized == task.label}
    given, reference = _comparable(answer["completion"]), _comparable(task.canonical_solution)
    return {
        "exact_match": given == reference,
        "edit_similarity": Levenshtein.normalized_similarity(given, reference),
        "stop_rate": bool(answer.get("stopped")),
        "pass_at_1": passed.get(program(task, answer["completion"]), False),
    }


def _comparable(text: str) -> str:
    return text.replace("\r\n", "\n").strip()


def summarize(tasks: Sequence[Any], answers: Answers, scores: Scores) -> dict[str, Any]:
    means = {name: fmean(values) for name, values in scores.items()}
    intervals = {
        name: proportion_interval(means[name], len(values)) if _is_binary(values) else mean_interval(values)
        for name, values in scores.items()
    }
    by_language = defaultdict(list)
    for position, task in enumerate(tasks):
        if language := getattr(task, "language", None):
            by_language[language].append(position)
    return {
        "tasks": len(tasks),
        "missing": sum(not answers.get(task.task_id) for task in tasks),
        "shortened": sum(any(each.get("shortened") for each in given) for given in answers.values()),
        **means,
        "intervals": intervals,
        "languages": {
            language: {"tasks": len(own), **{name: fmean(values[at] for at in own) for name, values in scores.items()}}
            for language, own in sorted(by_language.items())
        },
    }


def compare(before: Scores, after: Scores) -> dict[str, dict[str, Any]]:
    changes = {}
    for name in after:
        if name in before:
            differences = [new - old for old, new in zip(before[name], after[name], strict=True)]
            p_value = _p_value(differences)
            changes[name] = {
                "change": fmean(differences),
                "interval": mean_interval(differences, lowest=-1),
                "p_value": p_value,
                "beyond_noise": p_value < _NOISE_LEVEL,
            }
    return changes


def _is_binary(values: Sequence[float]) -> bool:
    return all(value in (0, 1) for value in values)


def _p_value(differences: Sequence[float]) -> float:
    """How often a change this large would come of giving each task's difference a random sign."""
    changed = [difference for difference in differences if difference]
    if _is_binary(list(map(abs, changed))):  # McNemar's exact test
        fewer = min(changed.count(1), changed.count(-1))
        return min(2 * sum(math.comb(len(changed), count) for count in range(fewer + 1)) / 2 ** len(changed), 1.0)
    normal = math.erfc(abs(sum(changed)) / math.sqrt(2 * sum(difference**2 for difference in changed)))
    return max(normal, 2.0 ** (1 - len(changed)))  # the exact test can give no less
