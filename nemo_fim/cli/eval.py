"""Score a model's infilling, alone or against a baseline."""

import argparse
import json
from pathlib import Path
from typing import Any

from nemo_fim.cli.arguments import default_workers, within
from nemo_fim.errors import FIMError
from nemo_fim.formats.presets import FORMATS
from nemo_fim.formats.settings import SPAN_KINDS

_HELD_OUT_TASKS = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--tasks", required=True, metavar="FILE_OR_DIR", help="a benchmark file, or a prepared folder to cut tasks from"
    )
    scored = parser.add_mutually_exclusive_group(required=True)
    scored.add_argument(
        "--model",
        metavar="M",
        help="a Hugging Face model, an adapter, a NeMo checkpoint, or a server's URL",
    )
    scored.add_argument("--completions", metavar="FILE", help="rows of task_id and completion")
    add("--baseline", metavar="M", help="a model, URL or completions file to compare with")
    add(
        "--limit",
        type=within(int, 1),
        metavar="N",
        help=f"the first N tasks; from a folder, {_HELD_OUT_TASKS} by default",
    )
    add(
        "--out",
        type=Path,
        default=Path("nemo-fim-eval"),
        metavar="DIR",
        help="for generated completions; default: %(default)s",
    )

    add = parser.add_argument_group("tasks from a prepared folder").add_argument
    add("--spans", choices=SPAN_KINDS, default="line", help="default: %(default)s")
    add("--seed", type=within(int, 0, 2**32 - 1), default=0)

    add = parser.add_argument_group("generation").add_argument
    add("--format", choices=FORMATS, help="default: the model's own; for an endpoint, that of the tasks' folder")
    add("--layout", choices=("psm", "spm"), help="default: psm, if the format has it")
    add("--tokenizer", help="default: the model's own. With an endpoint, makes prompts go as ids")
    add("--served-name", metavar="NAME", help="the model's name at an endpoint")
    add("--max-new-tokens", type=within(int, 1), default=128, metavar="N", help="default: %(default)s")
    add("--batch-size", type=within(int, 1), default=8, metavar="N", help="default: %(default)s")

    add = parser.add_argument_group("running completions").add_argument
    add("--execute", action="store_true", help="run the tasks' tests, for pass@1. This is no security boundary")
    add(
        "--timeout",
        type=within(float, 0.1, 3600),
        default=3.0,
        metavar="SECONDS",
        help="for each; default: %(default)s",
    )
    add("--workers", type=within(int, 1), metavar="N", help="default: one per core, up to 16")


def run(given: argparse.Namespace) -> dict[str, Any]:
    from nemo_fim.evaluation import scores
    from nemo_fim.files.tables import is_table

    try:
        tasks = _tasks(given)
        given.tasks_format = _prepared_format(given.tasks)
        if given.execute and not all(getattr(task, "test", None) and task.entry_point for task in tasks):
            raise FIMError(f"--execute needs `test` and `entry_point` in every task, and {given.tasks} lacks them.")
        report, after = _evaluate(given, tasks, given.model or given.completions, is_file=given.model is None)
        if given.baseline:
            report["baseline"], before = _evaluate(given, tasks, given.baseline, is_table(given.baseline))
            report["comparison"] = scores.compare(before, after)
    except OSError as error:
        raise FIMError(f"{given.out} cannot be written: {error}. Choose another --out.") from None
    return report


def describe(report: dict[str, Any]) -> str:
    from nemo_fim.evaluation.scores import TITLES

    baseline, changes = report.get("baseline"), report.get("comparison", {})
    heading = f"{report['tasks']:,} tasks"
    lines = [f"{heading:<21}{'Score':>7}  {'95% interval':<17}" + (f"{'Baseline':>9}{'Change':>8}" if baseline else "")]
    for name, (low, high) in report["intervals"].items():
        line = f"{TITLES[name]:<21}{report[name]:>7.1%}  {f'{low:.1%} to {high:.1%}':<17}"
        if baseline and (change := changes.get(name)):
            verdict = (
                "within noise"
                if not change["beyond_noise"]
                else f"{'better' if change['change'] > 0 else 'worse'}, beyond noise"
            )
            line += f"{baseline[name]:>9.1%}{100 * change['change']:>+8.1f}  {verdict} (p = {change['p_value']:.2g})"
        lines.append(line)
    for language, own in report["languages"].items():
        lines.append(f"Exact match in {language!a}: {own['exact_match']:.1%} of {own['tasks']:,}")
    for title, own in (("", report), ("In the baseline, ", baseline or {})):
        if own.get("missing"):
            lines.append(f"{title}{own['missing']:,} tasks have no completion, and count as failures.")
        if own.get("shortened"):
            lines.append(f"{title}{own['shortened']:,} prompts were shortened to fit the model's context.")
    for title, own in (("Prompts were", report), ("The baseline's were", baseline or {})):
        if own.get("format"):
            lines.append(f"{title} in the {own['format']} format.")
    return "\n".join([*map(str.rstrip, lines), f"Completions: {report['completions']}"])


def _tasks(given: argparse.Namespace) -> list[Any]:
    if not Path(given.tasks).is_dir():
        from nemo_fim.evaluation.tasks import read_tasks

        return list(read_tasks(given.tasks))
    from nemo_fim.evaluation.held_out import cut_tasks

    tasks = cut_tasks(Path(given.tasks), given.spans, given.limit or _HELD_OUT_TASKS, given.seed)
    given.out.mkdir(parents=True, exist_ok=True)
    (given.out / "held-out-tasks.jsonl").write_text("".join(json.dumps(task._asdict()) + "\n" for task in tasks))
    return list(tasks)


def _prepared_format(tasks: str) -> str | None:
    from nemo_fim.corpus.manifest import read_manifest

    manifest = read_manifest(Path(tasks))
    return manifest["settings"]["format"] if manifest else None


def _evaluate(given: argparse.Namespace, every_task: list[Any], name: str, is_file: bool) -> tuple[dict[str, Any], Any]:
    from nemo_fim.evaluation import answers, execution, scores
    from nemo_fim.evaluation.endpoint import Endpoint
    from nemo_fim.evaluation.local_model import LocalModel

    tasks = every_task[: given.limit]
    asked: dict[str, Any] = {}
    if is_file:
        found, file = answers.read_answers(name, every_task), Path(name)
    else:
        generation = answers.Generation(*(getattr(given, key) for key in answers.Generation._fields))
        model = (Endpoint if name.startswith(("http://", "https://")) else LocalModel)(name, generation)
        asked = model.describe(is_infilling=hasattr(tasks[0], "suffix"))
        found, file = answers.generate(model, tasks, given.batch_size, given.out)
    passed = None
    if given.execute:
        programs = [
            execution.program(task, each["completion"]) for task in tasks for each in found.get(task.task_id, ())
        ]
        passed = execution.run_programs(programs, given.timeout, given.workers or default_workers())
    scored = scores.score(tasks, found, passed)
    return scores.summarize(tasks, found, scored) | asked | {"completions": str(file)}, scored
