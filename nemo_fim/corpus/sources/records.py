"""What every source yields, and the options that all sources share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol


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


class Shard(Protocol):
    """A part of a source that reads the same anywhere. Its repr changes when its files do."""

    @property
    def size(self) -> int:
        """In stored bytes, as far as is known."""

    @property
    def split(self) -> str | None:
        """`train` or `valid` if the source has both, else None."""

    def read(self, options: SourceOptions) -> Iterator[Record]: ...
