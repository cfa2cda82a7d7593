"""Gets one model's answers, from a file or by asking, and scores them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nemo_fim.evaluation import execution
from nemo_fim.evaluation.answers import Answers, Model, generate, read_answers
from nemo_fim.evaluation.scores import GROUPS, Scores, compare, grouped, score, summarize
from nemo_fim.evaluation.selection import Selection
from nemo_fim.evaluation.tasks import Infill
from nemo_fim.evaluation.verdict import verdict


class Run(NamedTuple):
    answers: Answers
    scores: Scores
    report: dict[str, Any]


@dataclass(frozen=True)
class Evaluator:
    selection: Selection
    out: Path
    batch_size: int
    context: str
    """Whether models get the tasks' snippets: "with", "without", or "both" for a paired score."""

    run_programs: Callable[[Sequence[str]], dict[str, bool]] | None
    """None unless the tasks' tests are to be run."""

    def of_file(self, file: str) -> Run:
        return self._scored(read_answers(file, self.selection.available), Path(file))

    def of_model(self, model: Model) -> Run:
        tasks = self.selection.tasks
        asked = model.describe(is_infilling=isinstance(tasks[0], Infill))
        with_context = [at for at, task in enumerate(tasks) if getattr(task, "context", ())]
        if with_context:
            asked["context"] = self.context
            tasks = self._without_context() if self.context == "without" else tasks
        run = self._scored(*generate(model, tasks, self.batch_size, self.out))
        if with_context and self.context == "both":
            asked["context_effect"] = self._context_effect(model, run, with_context)
        return run._replace(report=run.report | asked)

    def _without_context(self) -> list[Infill]:
        return [task._replace(context=()) for task in self.selection.tasks]

    def _context_effect(self, model: Model, run: Run, positions: list[int]) -> dict[str, Any]:
        """Only tasks with context are asked again. The file gets the others' answers too, so that it stands alone."""
        known = {task.task_id: run.answers[task.task_id] for task in self.selection.tasks if not task.context}
        bare = self._scored(*generate(model, self._without_context(), self.batch_size, self.out, known))
        without, with_context = bare.scores.of(positions), run.scores.of(positions)
        return {
            "tasks": len(positions),
            "sent_none": sum(not run.answers[self.selection.tasks[at].task_id][0]["snippets"] for at in positions),
            "with": with_context.means(),
            "without": without.means(),
            "comparison": compare(without, with_context),
            "completions": bare.report["completions"],
        }

    def _scored(self, answers: Answers, file: Path) -> Run:
        tasks, passed = self.selection.tasks, None
        if self.run_programs:
            passed = self.run_programs(
                [
                    execution.program(task, each["completion"])
                    for task in tasks
                    for each in answers.get(task.task_id, ())
                ]
            )
        scores = score(tasks, answers, passed)
        return Run(answers, scores, summarize(tasks, answers, scores) | {"completions": str(file)})


def compared(tasks: Sequence[Any], before: Run, after: Run) -> dict[str, Any]:
    """The report of `after`, with its changes from `before`: overall, and in each language and kind of middle."""
    report = after.report | {"baseline": before.report, "comparison": compare(before.scores, after.scores)}
    for key, field in GROUPS.items():
        report[key] = {
            name: after.report[key][name] | {"comparison": compare(before.scores.of(own), after.scores.of(own))}
            for name, own in grouped(tasks, field).items()
        }
    return report | {"verdict": verdict(report)}
