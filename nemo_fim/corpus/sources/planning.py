"""Works out what kind of source a name is, and divides it into shards."""

import glob
import itertools
import logging
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nemo_fim.corpus.languages import NOT_CODE, language_of
from nemo_fim.corpus.sources.files import Entry, file_shards
from nemo_fim.corpus.sources.folders import stamped, walk
from nemo_fim.corpus.sources.hub import hub_shards
from nemo_fim.corpus.sources.paths import patterns
from nemo_fim.corpus.sources.records import Record, Shard, SourceOptions
from nemo_fim.corpus.sources.table_shards import has_text_rows, row_shards
from nemo_fim.errors import FIMError, nearest
from nemo_fim.files.network import filesystem, is_remote, redacted, retried
from nemo_fim.files.tables import is_table

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(?:hf:|hf://datasets/)([\w.-]+(?:/[\w.-]+)?)/?")
_VALIDATION_FILE = re.compile(r"(^|[/._-])(validation|valid|val)([/._-]|$)")
_TRAINING_FILE = re.compile(r"(^|[/._-])train([/._-]|$)")
_TEST_FILE = re.compile(r"(^|[/._-])test([/._-]|$)")
_VERSION_KEYS = ("size", "ETag", "etag", "blob_id", "mtime", "LastModified", "updated", "created")


@dataclass(frozen=True)
class LimitedShard:
    """The first records of several shards."""

    shards: tuple[Shard, ...]
    size: int
    split: str | None

    def read(self, options: SourceOptions, skip: int = 0) -> Iterator[Record]:
        return itertools.islice(self._read(options), skip, None)

    def identity(self) -> object:
        return [shard.identity() for shard in self.shards]

    def _read(self, options: SourceOptions) -> Iterator[Record]:
        remaining = options.limit or 0
        for record in itertools.chain.from_iterable(shard.read(options) for shard in self.shards):
            yield record
            if not (remaining := remaining - (record.skipped is None)):
                return


def plan_source(source: str, options: SourceOptions, split: str | None = None) -> list[Shard]:
    """The same shards in the same order on every machine. `split` is set when the user names validation data."""
    local = os.path.expanduser(source.removeprefix("file://"))
    if os.path.lexists(local):
        shards = _shards(_local_entries(Path(os.path.abspath(local)), options), options, split, os.path.isdir(local))
    elif named := _HUB_NAME.fullmatch(source):
        shards = hub_shards(named[1], options, split)
    elif is_remote(source):
        shards = _shards(retried(source, options.retries, lambda: _remote_entries(source)), options, split, True)
    elif entries := _matching_entries(local, options):
        shards = _shards(entries, options, split, True)
    elif _looks_like_a_hub_name(source):
        shards = hub_shards(source, options, split)
    else:
        siblings = glob.glob(os.path.join(glob.escape(os.path.dirname(local)), "*"))
        raise FIMError(
            f"{source} matches no file or folder.{nearest(local, siblings, 0.8)} For a Hub data set, write hf:NAME."
        )
    if options.limit is None:
        return shards
    groups = [tuple(group) for _split, group in itertools.groupby(sorted(shards, key=_split_of), _split_of)]
    return [LimitedShard(group, group[0].size, group[0].split) for group in groups]


def _split_of(shard: Shard) -> str:
    return shard.split or ""


def _looks_like_a_hub_name(source: str) -> bool:
    is_pair = re.fullmatch(r"\w[\w-]*/\w[\w.-]*", source) is not None
    return is_pair and not os.path.lexists(source.split("/")[0]) and not is_table(source) and not language_of(source)


def _shards(entries: list[Entry], options: SourceOptions, split: str | None, is_many: bool) -> list[Shard]:
    tables = _tables_among(entries, options) if is_many else [entry for entry in entries if is_table(entry.url)]
    if not tables:
        return list(file_shards(entries, options, split))
    has_training, has_validation = (
        any(kind.search(entry.within_source) for entry in tables) for kind in (_TRAINING_FILE, _VALIDATION_FILE)
    )
    table_urls, unread = {entry.url for entry in tables}, []
    shards: list[Shard] = []
    for entry in entries:
        name = entry.within_source
        if entry.url not in table_urls:
            unread.append(entry._replace(skipped="not_rows"))
        elif patterns(options.exclude).match_file(name):
            unread.append(entry._replace(skipped="excluded"))
        elif has_training and _TEST_FILE.search(name) and not _TRAINING_FILE.search(name):
            unread.append(entry._replace(skipped="test_split"))
        else:
            own = (
                ("valid" if _VALIDATION_FILE.search(name) else split or "train")
                if has_training and has_validation
                else split
            )
            entry = entry if entry.stamp else stamped(entry)
            shards += row_shards(entry.url, name, entry.stamp, entry.size, own)
    return [*file_shards(unread, options, split), *shards]


def _tables_among(entries: list[Entry], options: SourceOptions) -> list[Entry]:
    """Among code, a .jsonl file is a fixture. With no code beside it, it holds the rows."""
    present = [entry for entry in entries if entry.skipped != "not_a_file" and not entry.within_source.startswith(".")]
    tables = [entry for entry in present if is_table(entry.url)]
    certain = [entry for entry in tables if not entry.path.endswith(".json")]  # not dataset_info.json and the like
    if any(language_of(entry.path) not in NOT_CODE for entry in present if not entry.skipped):
        if sum(entry.size for entry in certain) > sum(entry.size for entry in present) / 2:
            logger.warning(
                "%s lies among code, so it is not read as rows. Name it as a source for that.", certain[0].path
            )
        return []
    return certain or (tables if tables and has_text_rows(tables[0].url, options) else [])


def _local_entries(path: Path, options: SourceOptions) -> list[Entry]:
    if path.is_dir():
        return list(walk(path, options.keep))
    return [stamped(Entry(str(path), path.parent.name, path.name, path.name))]


def _fixed_part(pattern: str) -> str:
    """The folder before a pattern's first wildcard."""
    return posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


def _matching_entries(pattern: str, options: SourceOptions) -> list[Entry]:
    """Found by a walk, which honours .gitignore and cannot be trapped by a loop of links."""
    from fsspec.utils import glob_translate

    root = Path(os.path.abspath(_fixed_part(pattern)))
    if not glob.has_magic(pattern) or not root.is_dir():
        return []
    relative = pattern[len(_fixed_part(pattern)) :].strip("/")
    if "**" not in relative and (folders := [match for match in sorted(glob.glob(pattern)) if os.path.isdir(match)]):
        files = (match for match in sorted(glob.glob(pattern)) if match not in folders)
        return [
            entry for match in (*folders, *files) for entry in _local_entries(Path(os.path.abspath(match)), options)
        ]
    matches = re.compile(glob_translate(relative)).match
    return [entry for entry in walk(root, options.keep) if matches(entry.within_source)]


def _remote_entries(url: str) -> list[Entry]:
    fs, path = filesystem(url)
    is_web = url.startswith("http")
    if "*" in path or (glob.has_magic(path) and not is_web):
        root, found = _fixed_part(path), fs.glob(path, detail=True)
    elif (info := fs.info(path))["type"] == "directory" or (is_web and url.endswith("/")):
        root, found = path.rstrip("/"), fs.find(path, detail=True)
    else:
        root, found = posixpath.dirname(redacted(path)), {path: info}
    entries = []
    for name, info in sorted(found.items()):
        if info["type"] == "file":
            info = fs.info(name) if info.get("size") is None else info
            relative = redacted(name).removeprefix(redacted(root)).lstrip("/")
            stamp = repr([str(info.get(key)) for key in _VERSION_KEYS])
            own_url = (
                name if is_web else url if name == path else fs.unstrip_protocol(name) + url[len(url.split("::")[0]) :]
            )
            entries.append(
                Entry(own_url, posixpath.basename(redacted(root)), relative, relative, info.get("size") or 0, stamp)
            )
    if not entries:
        raise FileNotFoundError("nothing matches")
    return entries
