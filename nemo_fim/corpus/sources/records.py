"""What every source yields, and the options that all sources share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from nemo_fim.corpus.instructions.encoding import InstructionRow

LARGEST_FILE = 64_000_000
"""In bytes, even with `--keep oversized`: encoding takes many times a file's size in memory."""


class Record(NamedTuple):
    """One file, or one row."""

    name: str
    """Says where it came from, and is the same wherever the source lies."""

    text: str = ""
    skipped: str | None = None
    """The reason, if the source could already tell."""

    path: str | None = None
    repository: str | None = None
    stars: int | None = None
    language: str | None = None
    converted: bool = False
    """It was not stored as UTF-8."""

    fields: tuple[str, ...] = ()
    """Those of its row, to help a user who chose the wrong one."""

    instruction: InstructionRow | None = None


@dataclass(frozen=True)
class SourceOptions:
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    text_field: str | None = None
    limit: int | None = None
    max_file_bytes: int = 1_000_000
    keep: frozenset[str] = frozenset()
    """Reasons for skipping that are turned off."""

    retries: int = 5
    config: str | None = None
    data_dir: str | None = None
    revision: str | None = None
    cache_dir: str | None = None
    instructions: bool = False
    """Rows are read as instruction rows. This is found out, and is no flag."""

    @classmethod
    def of(cls, **given: Any) -> "SourceOptions":
        """From lists, as users give them."""
        for key, kind in (("include", tuple), ("exclude", tuple), ("keep", frozenset)):
            given[key] = kind(given.get(key, ()))
        if "oversized" in given["keep"]:
            given["max_file_bytes"] = LARGEST_FILE
        return cls(**given)


class Shard(Protocol):
    """A part of a source that reads the same anywhere. Its repr changes when its files do."""

    @property
    def size(self) -> int:
        """In stored bytes, as far as is known."""

    @property
    def split(self) -> str | None:
        """`train` or `valid` if the source has both, else None."""

    def read(self, options: SourceOptions, skip: int = 0) -> Iterator[Record]:
        """Its records after the first `skip`."""

    def identity(self) -> object:
        """Names and sizes, which stay the same when the source is moved or copied."""
