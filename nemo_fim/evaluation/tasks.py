"""Reads benchmark files."""

from typing import Any, NamedTuple

from nemo_fim.corpus.sources.table_shards import checked_rows
from nemo_fim.errors import FIMError


class Infill(NamedTuple):
    """Its fields have the names that HumanEval-Infilling gives them."""

    task_id: str
    prompt: str
    suffix: str
    canonical_solution: str
    test: str | None = None
    entry_point: str | None = None
    language: str | None = None


class Choice(NamedTuple):
    task_id: str
    ctx: str
    endings: list[str]
    label: int


def field(row: dict[str, Any], key: str, where: str, kind: Any = str) -> Any:
    if key not in row:
        raise FIMError(f"{where} has no field {key!r}. Its fields are: {', '.join(row)}.")
    if not isinstance(row[key], kind):
        raise FIMError(f"{where} has {row[key]!r} in {key!r}, which must be {'a list' if kind is list else 'text'}.")
    return row[key]


def read_tasks(file: str) -> list[Infill] | list[Choice]:
    rows = list(checked_rows(file))
    if not rows:
        raise FIMError(f"{file} holds no tasks.")
    placed = [(task_id, where, row) for task_id, (where, row) in zip(_task_ids(rows), rows, strict=True)]
    if "endings" in rows[0][1]:
        return [_choice(*each) for each in placed]
    return [_infill(*each) for each in placed]


def _task_ids(rows: list[tuple[str, dict[str, Any]]]) -> list[str]:
    """`task_id`; else `name`, if no two are alike; else the row's number from 0."""
    if "task_id" in rows[0][1]:
        seen: dict[str, None] = {}
        for where, row in rows:
            if (task_id := str(field(row, "task_id", where, str | int))) in seen:
                raise FIMError(f"{where} repeats the task_id {task_id!r}. Give each task its own.")
            seen[task_id] = None
        return list(seen)
    names = [str(row["name"]) for _, row in rows if "name" in row]
    return names if len(set(names)) == len(rows) else list(map(str, range(len(rows))))


def _infill(task_id: str, where: str, row: dict[str, Any]) -> Infill:
    texts = (field(row, key, where) for key in ("prompt", "suffix", "canonical_solution"))
    optional = {key: field(row, key, where) for key in ("test", "entry_point", "language") if row.get(key) is not None}
    return Infill(task_id, *texts, **optional)


def _choice(task_id: str, where: str, row: dict[str, Any]) -> Choice:
    endings, label = field(row, "endings", where, list), str(row.get("label")).removesuffix(".0")
    if not all(isinstance(ending, str) and ending for ending in endings):
        raise FIMError(f"{where} has an ending that is empty or is not text. Mend or delete the row.")
    if not label.isdecimal() or int(label) >= len(endings):
        raise FIMError(f"{where} has the label {row.get('label')!r}. HellaSwag's test split has none: use validation.")
    return Choice(task_id, field(row, "ctx", where), endings, int(label))
