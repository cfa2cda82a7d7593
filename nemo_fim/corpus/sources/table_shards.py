"""Sources with a file in each row."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from nemo_fim.corpus.instructions.encoding import is_instruction_row, parse_row
from nemo_fim.corpus.languages import language_of
from nemo_fim.corpus.sources.paths import is_excluded
from nemo_fim.corpus.sources.records import Record, SourceOptions
from nemo_fim.errors import FIMError, nearest
from nemo_fim.files.network import is_remote, redacted, retried, retrying
from nemo_fim.files.tables import Fields, is_table, parts_of, read_rows

SHARD_BYTES = 4_000_000
TEXT_FIELDS = ("content", "text", "code")
_PATH_FIELDS = ("path", "max_stars_repo_path", "file_path", "filepath", "filename", "file_name")
_REPOSITORY_FIELDS = ("repo_name", "max_stars_repo_name", "repository_name", "repository", "repo")
_STAR_FIELDS = ("max_stars_count", "star_events_count", "gh_stars", "stars")
_LANGUAGE_FIELDS = ("language", "lang")
_METADATA = (*_PATH_FIELDS, *_REPOSITORY_FIELDS, *_STAR_FIELDS, *_LANGUAGE_FIELDS)


@dataclass(frozen=True)
class RowShard:
    url: str
    name: str
    stamp: str
    """Changes when the file does."""

    size: int
    split: str | None = None
    part: tuple[int, int, int] | None = None

    def read(self, options: SourceOptions, skip: int = 0) -> Iterator[Record]:
        return retrying(self.url, options.retries, lambda done: self._read(self.url, options, skip + done))

    def identity(self) -> object:
        return self.name, self.size, self.part

    def _read(self, url: str, options: SourceOptions, skip: int) -> Iterator[Record]:
        if options.instructions:
            for number, (where, fields) in enumerate(islice(checked_rows(url, 0, self.part), skip, None), skip + 1):
                yield Record(
                    f"{self.name}:{number + (self.part[2] - 1 if self.part else 0)}",
                    instruction=parse_row(fields, where),
                )
            return
        field = options.text_field
        if not field and (
            skip or (self.part and self.part[0])
        ):  # every part takes the field that the file's first row shows
            first = next((row for _number, row in read_rows(url) if row is not None), None)
            field = (first and text_field(first, None, self.url)) or None
        columns = (*([field] if field else TEXT_FIELDS), *_METADATA)
        for place, row in read_rows(url, self.part, columns, skip):
            where = f"{redacted(self.url)}, {place},"
            if row is not None and (field is None or field not in row):
                field = text_field(row, field, where)
            yield to_record(row, field or "", f"{self.name}:{place.number}", where, options)


def checked_rows(
    url: str, retries: int = 0, part: tuple[int, int, int] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row of a file in which none may be skipped, after the words that name its place."""
    for place, row in retrying(url, retries, lambda done: read_rows(url, part, skip=done)):
        if row is None:
            raise FIMError(f"{redacted(url)}, {place}, is not UTF-8. Save the file as UTF-8.")
        yield f"{redacted(url)}, {place},", row


def row_shards(url: str, name: str, stamp: str, size: int, split: str | None) -> list[RowShard]:
    parts = retried(url, 0, lambda: parts_of(url, SHARD_BYTES)) if not is_remote(url) else None
    if parts is None:
        return [RowShard(url, name, stamp, size, split)]
    return [RowShard(url, name, stamp, size // len(parts), split, part) for part in parts]


def has_text_rows(url: str, options: SourceOptions) -> bool:
    """Tells a .json file of rows from any other JSON."""
    try:
        row = next(
            (row for _number, row in retrying(url, options.retries, lambda done: read_rows(url, skip=done)) if row), {}
        )
    except FIMError:
        return False
    return any(isinstance(row.get(field), str) for field in (options.text_field or "", *TEXT_FIELDS))


def holds_instructions(source: str) -> bool:
    """Judged by the first row of a local file."""
    if not (is_table(source) and os.path.isfile(source)):
        return False
    try:
        first = next((fields for _where, fields in checked_rows(source)), {})
    except FIMError:
        return False
    return is_instruction_row(first) and ("output" in first or not any(field in first for field in TEXT_FIELDS))


def local_stamp(status: os.stat_result) -> str:
    """The time of change, unlike that of modification, cannot be set back."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def text_field(row: dict[str, Any], wanted: str | None, where: str) -> str:
    found = next((field for field in ([wanted] if wanted else TEXT_FIELDS) if field in row), None)
    if found is None:
        suggestion = nearest(wanted or "content", row)
        lacked = repr(wanted) if wanted else "content, text or code"
        raise FIMError(
            f"{where} has no field {lacked}. Its fields are: {', '.join(row) or 'none'}.{suggestion} "
            "Mend the row, or name the field that holds the code with --text-field."
        )
    return found


def to_record(row: Fields, field: str, name: str, where: str, options: SourceOptions) -> Record:
    if row is None:
        return Record(name, skipped="encoding")
    text = row[field]
    if isinstance(text, bytes):
        text = text.decode(errors="surrogateescape")
    if not isinstance(text, str | None):
        raise FIMError(
            f"{where} has a {type(text).__name__} in {field!r}, not text. Mend the row, or set --text-field."
        )

    def first(fields: tuple[str, ...]) -> str | None:
        return next((row[key] for key in fields if isinstance(row.get(key), str) and row[key]), None)

    path = first(_PATH_FIELDS)
    if path and "/" not in path:
        path = path.replace("\\", "/")
    if is_excluded(path or name.rpartition(":")[0], options):
        return Record(name, skipped="excluded", fields=tuple(row))
    language = language_of(path, first(_LANGUAGE_FIELDS))
    text = (text or "").removeprefix("\ufeff")
    return Record(name, text, None, path, first(_REPOSITORY_FIELDS), _stars(row), language, fields=tuple(row))


def _stars(row: dict[str, Any]) -> int | None:
    for key in _STAR_FIELDS:
        try:
            return int(float(row[key] or 0))
        except (KeyError, TypeError, ValueError, OverflowError):
            continue
    return None
