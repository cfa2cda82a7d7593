"""Decides which tasks `--tasks` stands for."""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

from nemo_fim.corpus.manifest import TASKS_FILE
from nemo_fim.evaluation.tasks import read_tasks
from nemo_fim.files.network import redacted


class Selection(NamedTuple):
    tasks: list[Any]
    available: list[Any]
    """Before `--limit`. A file of completions may be for all of these."""

    file: str
    chosen: str
    """One of "all", "first", "sample" and "cut"."""

    def describe(self) -> dict[str, Any]:
        return {"file": redacted(self.file), "tasks": len(self.available), "chosen": self.chosen}


def from_file(file: str, limit: int | None) -> Selection:
    available = list(read_tasks(file))
    tasks = available[:limit]
    return Selection(tasks, available, file, "first" if len(tasks) < len(available) else "all")


def from_folder(folder: Path, limit: int | None, seed: int) -> Selection:
    """A folder's tasks are in order of commit or path, so its first few would not stand for the rest."""
    whole = from_file(str(folder / TASKS_FILE), None)
    if limit is None or limit >= len(whole.tasks):
        return whole
    positions = list(range(len(whole.tasks)))
    random.Random(seed).shuffle(positions)
    return whole._replace(tasks=[whole.tasks[at] for at in sorted(positions[:limit])], chosen="sample")


def from_validation_split(folder: Path, spans: str, count: int, seed: int, out: Path) -> Selection:
    from nemo_fim.evaluation.held_out import cut_tasks

    tasks, file = cut_tasks(folder, spans, count, seed), out / "held-out-tasks.jsonl"
    out.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(task.stated()) + "\n" for task in tasks))
    return Selection(tasks[:count], tasks, str(file), "cut")
