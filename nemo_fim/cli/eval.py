"""Score a model's infilling, alone or against a baseline."""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_fim.cli.arguments import default_workers, within
from nemo_fim.errors import FIMError
from nemo_fim.formats.editors import EDITORS, Editor
from nemo_fim.formats.presets import FORMATS
from nemo_fim.formats.settings import SPAN_KINDS

if TYPE_CHECKING:
    from nemo_fim.evaluation.runs import Evaluator, Run
    from nemo_fim.evaluation.selection import Selection

logger = logging.getLogger(__name__)

_HELD_OUT_TASKS, _SPANS, _MAX_NEW_TOKENS = 500, "line", 128
_NO_EDITOR = "none"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tasks", required=True, metavar="FILE_OR_DIR", help="a benchmark file, or a prepared folder")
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
        help=f"a file's first N tasks, or N at random from a folder; default: all, or {_HELD_OUT_TASKS} when cutting",
    )
    add(
        "--out",
        type=Path,
        default=Path("nemo-fim-eval"),
        metavar="DIR",
        help="for generated completions; default: %(default)s",
    )
    add("--html", type=Path, metavar="FILE", help="also write a self-contained page")

    add = parser.add_argument_group("tasks from a prepared folder").add_argument
    add(
        "--spans",
        choices=SPAN_KINDS,
        help=f"cut tasks from the validation split; default: the folder's tasks.jsonl, else {_SPANS}",
    )
    add("--seed", type=within(int, 0, 2**32 - 1), default=0)

    add = parser.add_argument_group("generation").add_argument
    add(
        "--editor",
        metavar="NAME_OR_YAML",
        help=f"ask as this editor does: {', '.join(EDITORS)}, a file, or {_NO_EDITOR}; default: the folder's first",
    )
    add(
        "--context",
        choices=("both", "with", "without"),
        default="both",
        help="ask with the tasks' snippets, without them, or both ways for a paired score; default: %(default)s",
    )
    add("--format", choices=FORMATS, help="default: the model's own; for an endpoint, that of the tasks' folder")
    add("--layout", choices=("psm", "spm"), help="default: psm, if the format has it")
    add("--tokenizer", help="default: the model's own. With an endpoint, makes prompts go as ids")
    add("--served-name", metavar="NAME", help="the model's name at an endpoint")
    add("--max-new-tokens", type=within(int, 1), metavar="N", help=f"default: the editor's, else {_MAX_NEW_TOKENS}")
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
    from nemo_fim.corpus.manifest import read_manifest
    from nemo_fim.evaluation.execution import run_programs
    from nemo_fim.evaluation.runs import Evaluator, compared
    from nemo_fim.files.tables import is_table

    if given.html and (given.html.is_dir() or not given.html.absolute().parent.is_dir()):
        raise FIMError(f"--html: {given.html} is a folder, or its folder does not exist. Choose another file.")
    try:
        selection = _selection(given)
        tasks, manifest = selection.tasks, read_manifest(Path(given.tasks))
        prepared = manifest["settings"] if manifest else {}
        given.tasks_format, editor = prepared.get("format"), _editor(given.editor, prepared.get("editors") or [])
        given.max_new_tokens = given.max_new_tokens or (editor.max_new_tokens if editor else _MAX_NEW_TOKENS)
        _check_flags_suit_tasks(given, tasks, editor)

        execute = partial(run_programs, seconds=given.timeout, workers=given.workers or default_workers())
        evaluator = Evaluator(selection, given.out, given.batch_size, given.context, execute if given.execute else None)
        evaluate = partial(_evaluate, given, evaluator, editor)
        after = evaluate(given.model or given.completions, is_file=given.model is None)
        before = evaluate(given.baseline, is_table(given.baseline)) if given.baseline else None
    except OSError as error:
        raise FIMError(f"{given.out} cannot be written: {error}. Choose another --out.") from None

    report = compared(tasks, before, after) if before else after.report
    report |= {"source": selection.describe(), "html": given.html and str(given.html)}
    if given.html:
        from nemo_fim.evaluation import examples, page

        try:
            given.html.write_text(page.render(report, examples.sections(tasks, after, before)), encoding="utf-8")
        except OSError as error:
            raise FIMError(f"--html: {given.html} cannot be written: {error.strerror}.") from None
    return report


def describe(report: dict[str, Any]) -> str:
    from nemo_fim.evaluation import terminal

    return terminal.render(report)


def _selection(given: argparse.Namespace) -> "Selection":
    from nemo_fim.corpus.manifest import TASKS_FILE
    from nemo_fim.evaluation import selection

    folder = Path(given.tasks)
    if not folder.is_dir():
        return selection.from_file(given.tasks, given.limit)
    if given.spans is None and (folder / TASKS_FILE).is_file():
        return selection.from_folder(folder, given.limit, given.seed)
    count = given.limit or _HELD_OUT_TASKS
    return selection.from_validation_split(folder, given.spans or _SPANS, count, given.seed, given.out)


def _editor(requested: str | None, definitions: list[Any]) -> Editor | None:
    """A name means the folder's own definition if it has one, since that is what the model was trained on."""
    from nemo_fim.formats.editor_files import load_editor

    if requested == _NO_EDITOR:
        return None
    own = next((editor for editor in map(load_editor, definitions) if requested in (None, editor.name)), None)
    return own if own or requested is None else load_editor(requested)


def _check_flags_suit_tasks(given: argparse.Namespace, tasks: list[Any], editor: Editor | None) -> None:
    if given.execute and not all(getattr(task, "test", None) and task.entry_point for task in tasks):
        raise FIMError(f"--execute needs `test` and `entry_point` in every task, and {given.tasks} lacks them.")
    if editor and not hasattr(tasks[0], "suffix"):
        raise FIMError(f"--editor is for tasks with a middle, and {given.tasks} has multiple choices. Leave it out.")


def _evaluate(
    given: argparse.Namespace, evaluator: "Evaluator", editor: Editor | None, name: str, is_file: bool
) -> "Run":
    from nemo_fim.evaluation.answers import Generation
    from nemo_fim.evaluation.endpoint import Endpoint
    from nemo_fim.evaluation.local_model import LocalModel
    from nemo_fim.files.network import redacted

    if is_file:
        if (editor and given.editor) or given.context == "without":
            logger.warning("%s is scored as it is. --editor and --context apply only to a model.", redacted(name))
        result = evaluator.of_file(name)
    else:
        generation = Generation(*(getattr(given, key) for key in Generation._fields))
        kind = Endpoint if name.startswith(("http://", "https://")) else LocalModel
        result = evaluator.of_model(kind(name, generation, editor))
    return result._replace(report=result.report | {"model": redacted(name)})
