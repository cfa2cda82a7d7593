"""Sources with one source file per file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nemo_fim.corpus.cleaning.names import reason_from_name
from nemo_fim.corpus.languages import language_of
from nemo_fim.corpus.sources.paths import is_excluded
from nemo_fim.corpus.sources.records import Record, SourceOptions
from nemo_fim.corpus.sources.table_shards import SHARD_BYTES
from nemo_fim.files.decoding import decode, is_binary
from nemo_fim.files.network import filesystem, is_remote, retried

_FILES_PER_SHARD = 2000


class Entry(NamedTuple):
    url: str
    repository: str
    path: str
    """Within the repository."""

    within_source: str
    size: int = 0
    stamp: str = ""
    skipped: str | None = None


@dataclass(frozen=True)
class FileShard:
    entries: tuple[Entry, ...]
    size: int
    split: str | None = None

    def read(self, options: SourceOptions, skip: int = 0) -> Iterator[Record]:
        return (_record(entry, options) for entry in self.entries[skip:])

    def identity(self) -> object:
        return [(entry.within_source, entry.size) for entry in self.entries]


def file_shards(entries: Iterable[Entry], options: SourceOptions, split: str | None) -> list[FileShard]:
    shards, held, size = [], [], 0
    for entry in entries:
        entry = entry._replace(skipped=entry.skipped or _reason_before_reading(entry, options))
        held.append(entry)
        size += 0 if entry.skipped else entry.size
        if size >= SHARD_BYTES or len(held) == _FILES_PER_SHARD:
            shards.append(FileShard(tuple(held), size, split))
            held, size = [], 0
    return [*shards, FileShard(tuple(held), size, split)] if held else shards


def _reason_before_reading(entry: Entry, options: SourceOptions) -> str | None:
    if is_excluded(entry.within_source, options):
        return "excluded"
    return reason_from_name(entry.path, options.keep) or ("oversized" if entry.size > options.max_file_bytes else None)


def _record(entry: Entry, options: SourceOptions) -> Record:
    record = Record(f"{entry.repository}/{entry.path}", skipped=entry.skipped)
    if record.skipped:
        return record

    def read() -> bytes:
        if is_remote(entry.url):
            fs, path = filesystem(entry.url)
            return fs.cat_file(path)
        with open(entry.url, "rb") as file:
            return file.read()

    content = retried(entry.url, options.retries, read)
    decoded = decode(content)
    if is_binary(content):
        if "binary" not in options.keep:
            return record._replace(skipped="binary")
        decoded = decoded or (content.decode("latin-1"), True)
    if decoded is None and "encoding" not in options.keep:
        return record._replace(skipped="encoding")
    text, converted = decoded or (content.decode(errors="replace"), True)
    return Record(record.name, text, None, entry.path, entry.repository, None, language_of(entry.path), converted)
