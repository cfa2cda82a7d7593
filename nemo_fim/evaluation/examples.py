"""Chooses the tasks that the page shows, and lays each out beside its answers."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from rapidfuzz.distance import Prefix

from nemo_fim.evaluation.runs import Run
from nemo_fim.evaluation.scores import comparable, wants_nothing
from nemo_fim.evaluation.tasks import Choice, Infill

_IN_A_SECTION, _MOST_EMPTY = 6, 2
_LINES_BEFORE, _LINES_AFTER = 6, 2
_MOST_CHARACTERS = 1200
_RANKING = ("pass_at_1", "exact_match", "accuracy", "edit_similarity")


class ShownAnswer(NamedTuple):
    outcome: str
    is_right: bool
    agreeing: str = ""
    """The answer up to where it departs from the reference."""

    differing: str = ""


class Example(NamedTuple):
    title: str
    labels: list[str]
    prefix: str
    reference: str
    suffix: str
    snippet_paths: list[str]
    answers: list[ShownAnswer]
    """The baseline's first, if there is one."""


class Section(NamedTuple):
    anchor: str
    title: str
    candidates: int
    """How many tasks the examples were chosen from."""

    examples: list[Example]


def sections(tasks: Sequence[Any], after: Run, before: Run | None) -> list[Section]:
    """The worst and the best, then a random few, since extremes alone mislead."""
    positions = list(range(len(tasks)))
    random.Random(0).shuffle(positions)  # so that ties do not all come from the first file
    scored = [at for at in positions if not wants_nothing(tasks[at])]
    if before:
        change = {at: _change(before, after, at) for at in scored}
        worse = sorted((at for at in scored if _sign(change[at]) < 0), key=change.__getitem__)
        better = sorted((at for at in scored if _sign(change[at]) > 0), key=change.__getitem__, reverse=True)
        chosen = [("worst", "Worst regressions", _with_few_empty(worse, after)), ("best", "Largest gains", better)]
    else:
        misses = sorted((at for at in scored if _quality(after, at)[0] < 1), key=lambda at: _quality(after, at))
        hits = [at for at in scored if _quality(after, at)[0] == 1]
        chosen = [("worst", "Worst misses", _with_few_empty(misses, after)), ("best", "Right answers", hits)]
    chosen.append(("random", "Tasks at random", positions[::-1]))
    runs = [before, after] if before else [after]
    return [
        Section(anchor, title, len(own), [_example(tasks[at], at, runs) for at in own[:_IN_A_SECTION]])
        for anchor, title, own in chosen
    ]


def _with_few_empty(ranked: list[int], run: Run) -> list[int]:
    """Empty answers rank worst and all look alike, so most of them make way for other failures."""
    surplus = set([at for at in ranked if _is_empty(run, at)][_MOST_EMPTY:])
    return sorted(ranked, key=surplus.__contains__)


def _is_empty(run: Run, position: int) -> bool:
    return "empty_rate" in run.scores and run.scores["empty_rate"][position] == 1


def _quality(run: Run, position: int) -> list[float]:
    """The score that matters most comes first. An empty answer has none, even if it passes a test."""
    is_empty = _is_empty(run, position)
    return [0.0 if is_empty else run.scores[name][position] or 0.0 for name in _RANKING if name in run.scores]


def _change(before: Run, after: Run, position: int) -> list[float]:
    return [new - old for old, new in zip(_quality(before, position), _quality(after, position), strict=True)]


def _sign(changes: list[float]) -> float:
    return next((change for change in changes if change), 0.0)


def _example(task: Infill | Choice, position: int, runs: Sequence[Run]) -> Example:
    answers = [_answer(task, position, run) for run in runs]
    if isinstance(task, Choice):
        return Example(f"Task {task.task_id}", [], f"{task.ctx} ", task.endings[task.label], "", [], answers)
    prefix, suffix = (text.replace("\r\n", "\n").split("\n") for text in (task.prompt, task.suffix))
    labels = (task.language, task.kind, task.commit and task.commit[:10], task.path and task.task_id)
    return Example(
        title=task.path or task.task_id,
        labels=[label for label in labels if label],
        prefix="\n".join(prefix[-_LINES_BEFORE - 1 :])[-_MOST_CHARACTERS:],
        reference=_abridged(task.canonical_solution),
        suffix=_abridged("\n".join(suffix[: _LINES_AFTER + 1])),
        snippet_paths=list(dict.fromkeys(snippet.path for snippet in task.context if snippet.path)),
        answers=answers,
    )


def _answer(task: Infill | Choice, position: int, run: Run) -> ShownAnswer:
    if not (given := run.answers.get(task.task_id)):
        return ShownAnswer("No completion", False)
    if isinstance(task, Choice):
        likelihoods = given[0]["log_likelihoods"]
        ending = task.endings[best := likelihoods.index(max(likelihoods))]
        return ShownAnswer("Right", True, ending) if best == task.label else ShownAnswer("Wrong", False, "", ending)

    text, reference = comparable(given[0]["completion"]), comparable(task.canonical_solution)
    outcome = "Exact match" if text == reference else "Differs" if text else "Empty answer"
    is_right = text == reference
    if len(given) > 1:
        outcome += f", the first of {len(given)} answers"
    elif "pass_at_1" in run.scores:
        passes = run.scores["pass_at_1"][position] == 1
        outcome += ", passes the test" if passes else ", fails the test"
        is_right = passes and (is_right or bool(text))
    if given[0].get("stopped") is False:
        outcome += ", cut off at the token limit"
    written = _abridged(given[0]["completion"]).rstrip()
    agreeing = len(written) - len(written.lstrip()) + Prefix.similarity(text, reference)
    agreeing = len(written) if text == reference else agreeing
    return ShownAnswer(outcome, is_right, written[:agreeing], written[agreeing:])


def _abridged(text: str) -> str:
    text = text.replace("\r\n", "\n")
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
