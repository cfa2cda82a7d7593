"""Scores for each task, their means, and the paired comparison of two models.

Answering nothing must never look like a gain. So an empty answer has not stopped well, and a task whose right answer
is nothing is left out of every score but pass@1, and counted apart.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rapidfuzz.distance import Levenshtein

from nemo_fim.evaluation.answers import Answer, Answers
from nemo_fim.evaluation.execution import program
from nemo_fim.evaluation.noise import Origin, change_interval, p_value, score_interval
from nemo_fim.evaluation.tasks import Choice, Infill

TITLES = {
    "exact_match": "Exact match",
    "first_line_match": "First line matches",
    "edit_similarity": "Edit similarity",
    "empty_rate": "Empty answers",
    "stop_rate": "Answers and stops",
    "pass_at_1": "pass@1",
    "accuracy": "Accuracy",
    "normalized_accuracy": "Normalised accuracy",
}
GROUPS = {"languages": "language", "kinds": "kind"}
"""A report's key, and the field that sorts tasks under it."""
_NOISE_LEVEL = 0.05


class Scores(dict[str, list[float | None]]):
    """By measure, one value for each task, or None where the measure does not apply."""

    def __init__(self, values: Mapping[str, Sequence[float | None]], origins: Sequence[Origin]) -> None:
        super().__init__({name: list(each) for name, each in values.items() if any(one is not None for one in each)})
        self.origins = origins

    def of(self, positions: Sequence[int]) -> "Scores":
        """Those of some tasks."""
        values = {name: [each[at] for at in positions] for name, each in self.items()}
        return Scores(values, [self.origins[at] for at in positions])

    def applying(self, name: str) -> tuple[list[float], list[Origin]]:
        """A measure's values and their tasks' origins, without the Nones."""
        pairs = [(value, origin) for value, origin in zip(self[name], self.origins, strict=True) if value is not None]
        return [value for value, _ in pairs], [origin for _, origin in pairs]

    def means(self) -> dict[str, float]:
        return {name: fmean(self.applying(name)[0]) for name in self}


def score(tasks: Sequence[Any], answers: Answers, passed: Mapping[str, bool] | None = None) -> Scores:
    """A task with no answer has an empty one, and scores 0 on everything else."""
    names = ["accuracy", "normalized_accuracy"]
    if isinstance(tasks[0], Infill):
        knows_stops = all(each.get("stopped") is not None for given in answers.values() for each in given)
        names = ["exact_match", "first_line_match", "edit_similarity", "empty_rate"]
        names += [*["stop_rate"] * knows_stops, *["pass_at_1"] * (passed is not None)]
    values: dict[str, list[float | None]] = {name: [] for name in names}
    for task in tasks:
        each = [_score_one(task, answer, passed or {}) for answer in answers.get(task.task_id, ())]
        for name in names:
            if wants_nothing(task) and name != "pass_at_1":
                values[name].append(None)
            else:
                values[name].append(fmean(one[name] for one in each) if each else float(name == "empty_rate"))
    return Scores(values, _origins(tasks))


def wants_nothing(task: Infill | Choice) -> bool:
    return isinstance(task, Infill) and not task.canonical_solution.strip()


def _origins(tasks: Sequence[Any]) -> list[Origin]:
    origins = [Origin(task.file, task.commit or None) if isinstance(task, Infill) else Origin() for task in tasks]
    if len({origin.commit for origin in origins}) == 1:  # the commit then names a snapshot, and not a change
        return [Origin(origin.file) for origin in origins]
    return origins


def _score_one(task: Infill | Choice, answer: Answer, passed: Mapping[str, bool]) -> dict[str, float]:
    if isinstance(task, Choice):
        raw = answer["log_likelihoods"]
        per_character = [value / len(ending) for value, ending in zip(raw, task.endings, strict=True)]
        best, best_normalized = (values.index(max(values)) for values in (raw, per_character))
        return {"accuracy": best == task.label, "normalized_accuracy": best_normalized == task.label}
    given, reference = comparable(answer["completion"]), comparable(task.canonical_solution)
    return {
        "exact_match": given == reference,
        "first_line_match": _first_line(given) == _first_line(reference),
        "edit_similarity": Levenshtein.normalized_similarity(given, reference),
        "empty_rate": not given,
        "stop_rate": bool(given and answer.get("stopped")),
        "pass_at_1": passed.get(program(task, answer["completion"]), False),
    }


def comparable(text: str) -> str:
    return text.replace("\r\n", "\n").strip()


def _first_line(text: str) -> str:
    return text.partition("\n")[0].rstrip()


def summarize(tasks: Sequence[Any], answers: Answers, scores: Scores) -> dict[str, Any]:
    given = [answers.get(task.task_id, []) for task in tasks]
    unwanted = [own for task, own in zip(tasks, given, strict=True) if wants_nothing(task)]
    left_empty = sum(bool(own) and not any(each["completion"].strip() for each in own) for own in unwanted)
    return {
        "tasks": len(tasks),
        "missing": sum(not own for own in given),
        "shortened": sum(any(each.get("shortened") for each in own) for own in given),
        **scores.means(),
        "intervals": {name: score_interval(*scores.applying(name)) for name in scores},
        "files": len({origin.file for origin in scores.origins} - {None}),
        "commits": len({origin.commit for origin in scores.origins} - {None}),
        "empty_middles": {"tasks": len(unwanted), "left_empty": left_empty},
        **{
            key: {name: {"tasks": len(own), **scores.of(own).means()} for name, own in grouped(tasks, field).items()}
            for key, field in GROUPS.items()
        },
    }


def grouped(tasks: Sequence[Any], field: str) -> dict[str, list[int]]:
    """The positions of the scored tasks that have each value of a field."""
    positions = defaultdict(list)
    for position, task in enumerate(tasks):
        if (name := getattr(task, field, None)) and not wants_nothing(task):
            positions[name].append(position)
    return dict(sorted(positions.items()))


def compare(before: Scores, after: Scores) -> dict[str, dict[str, Any]]:
    """Each measure's paired change, for two models' scores on the same tasks."""
    subtracted = {
        name: [None if old is None or new is None else new - old for old, new in zip(before[name], values, strict=True)]
        for name, values in after.items()
        if name in before
    }
    differences, changes = Scores(subtracted, after.origins), {}
    for name in differences:
        values, origins = differences.applying(name)
        change, chance = fmean(values), p_value(values, origins)
        verdict = "better" if (change < 0 if name == "empty_rate" else change > 0) else "worse"
        if chance >= _NOISE_LEVEL:
            verdict = "within noise"
        elif name == "pass_at_1" and verdict == "better" and not _gains_without_empty_answers(values, after):
            verdict = "from empty answers"
        changes[name] = {
            "change": change,
            "interval": change_interval(values, origins),
            "p_value": chance,
            "beyond_noise": chance < _NOISE_LEVEL,
            "verdict": verdict,
            "rose": sum(value > 0 for value in values),
            "fell": sum(value < 0 for value in values),
        }
    return changes


def _gains_without_empty_answers(differences: Sequence[float], after: Scores) -> bool:
    """A test may pass with its middle left out. pass@1 counts that, as published figures do, but it earns no praise."""
    empty_shares = after.get("empty_rate", [None] * len(differences))
    earned = [each if empty == 0 else min(each, 0) for each, empty in zip(differences, empty_shares, strict=True)]
    return sum(earned) > 0 and p_value(earned, after.origins) < _NOISE_LEVEL
