"""Reads the rows of JSON Lines (plain, .gz or .zst), JSON lists and Parquet, and notices a file that is cut off."""

import codecs
import gzip
import io
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from fsspec.compression import compr
from fsspec.utils import infer_compression

from nemo_fim.errors import FIMError, require
from nemo_fim.files.decoding import wide_encoding
from nemo_fim.files.json_lists import BadJSON, list_items
from nemo_fim.files.network import filesystem, is_remote, redacted

LONGEST_LINE = 64_000_000
"""In bytes. It limits an item of a JSON list too."""
_JSON_SUFFIXES = tuple(
    kind + packing for kind in (".jsonl", ".ndjson", ".json") for packing in ("", ".gz", ".zst", ".zstd")
)
_PARQUET_SUFFIXES = (".parquet", ".pq")
_BLOCK = 1 << 20

Fields = dict[str, Any] | None
"""None for a line that is not UTF-8."""


class Place(NamedTuple):
    number: int
    """The line in JSON Lines. Elsewhere the row, counted from 1."""

    line: int | None

    def __str__(self) -> str:
        if self.line is None:
            return f"row {self.number}"
        return f"line {self.line}" + ("" if self.line == self.number else f", row {self.number}")


def is_table(url: str) -> bool:
    return _name(url).endswith(_JSON_SUFFIXES + _PARQUET_SUFFIXES)


def is_parquet(url: str) -> bool:
    return _name(url).endswith(_PARQUET_SUFFIXES)


def read_rows(
    url: str, part: tuple[int, int, int] | None = None, columns: Collection[str] | None = None, skip: int = 0
) -> Iterator[tuple[Place, Fields]]:
    """Each row with its place. `part` comes from `parts_of`. Other `columns` may be None.

    The first `skip` rows are passed over as cheaply as the format allows.
    """
    with ExitStack() as stack:
        if is_parquet(url):
            yield from _parquet_rows(url, _open_seekable(url, stack), part, columns, skip)
            return
        try:
            yield from _json_rows(url, _open_lines(url, stack), part, skip)
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise FIMError(f"{redacted(url)} is cut off or damaged ({error}). Copy or download it again.") from None


def parts_of(path: str, size: int) -> list[tuple[int, int, int]] | None:
    """Parts of about `size` bytes, as a start, a stop and the first row's number. None if it cannot be divided."""
    if is_remote(path) or _name(path).endswith((".gz", ".zst", ".zstd")):
        return None
    parts, number = [], 1
    with open(path, "rb") as file:
        if is_parquet(path):
            metadata, start, held, rows = _parquet_file(path, file).metadata, 0, 0, 0
            for stop in range(1, metadata.num_row_groups + 1):
                group = metadata.row_group(stop - 1)
                held, rows = held + group.total_byte_size, rows + group.num_rows
                if held >= size or stop == metadata.num_row_groups:
                    parts.append((start, stop, number))
                    start, held, number = stop, 0, rows + 1
            return parts
        if wide_encoding(opening := file.peek(_BLOCK)) or _is_one_value(opening):
            return None
        while block := file.read(size):
            rest = file.readline(LONGEST_LINE)
            lines = block.count(b"\n") + rest.count(b"\n")
            if len(rest) == LONGEST_LINE:
                raise _too_long(path, number + block.count(b"\n"))
            parts.append((file.tell() - len(block) - len(rest), file.tell(), number))
            number += lines
    return parts


def _name(url: str) -> str:
    return (url.split("?")[0] if is_remote(url) else url).lower()


def _first_characters(opening: bytes) -> bytes:
    return opening.removeprefix(codecs.BOM_UTF8).lstrip()[:2]


def _is_one_value(opening: bytes) -> bool:
    """A JSON list, or an object spread over lines."""
    return _first_characters(opening).startswith((b"[", b"{\n", b"{\r"))


def _too_long(url: str, number: int) -> FIMError:
    return FIMError(
        f"{redacted(url)}, line {number}, is longer than {LONGEST_LINE // 10**6} MB, the limit for one JSON value. "
        "Write the data as JSON Lines, with one file in each line."
    )


def _open_stream(url: str, stack: ExitStack) -> BinaryIO:
    if not is_remote(url):
        return stack.enter_context(Path(url).open("rb"))
    fs, path = filesystem(url)
    return stack.enter_context(fs.open(path, "rb", **({"block_size": 0} if url.startswith("http") else {})))


def _open_seekable(url: str, stack: ExitStack) -> BinaryIO:
    file = _open_stream(url, stack)
    if not url.startswith("http") or not is_remote(url):
        return file
    # Not every server answers requests for a range.
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    return copy


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._pending = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._pending:
            if (block := next(self._blocks, None)) is None:
                return 0
            self._pending = memoryview(block)
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count


def _buffered(blocks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Blocks(blocks), _BLOCK)


def _blocks(file: Any, size: int = _BLOCK) -> Iterator[bytes]:
    return iter(lambda: file.read(size), b"")


def _open_lines(url: str, stack: ExitStack) -> Any:
    file: Any = _open_stream(url, stack)
    if is_remote(url):
        file = _buffered(_blocks(file))
    if _name(url).endswith((".zst", ".zstd")):
        file = _buffered(_unzstd(file))
    elif compression := infer_compression(_name(url)):
        file = _buffered(_blocks(compr[compression](file, mode="rb")))
    if encoding := wide_encoding(file.peek(4)):
        file = _buffered(text.encode() for text in codecs.iterdecode(_blocks(file), encoding))
    return file


def _unzstd(file: BinaryIO) -> Iterator[bytes]:
    """fsspec's reader for this format ends without a word when a file is cut off."""
    zstd = require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "prepare", "A .zst file")
    try:
        yield from _blocks(zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}))
    except zstd.ZstdError as error:
        raise EOFError(error) from None


def _json_rows(url: str, file: Any, part: tuple[int, int, int] | None, skip: int) -> Iterator[tuple[Place, Fields]]:
    position, stop, first_number = part or (0, None, 1)
    if position:
        file.seek(position)
    elif _first_characters(file.peek(_BLOCK)).startswith(b"["):
        yield from islice(_listed_rows(url, file), skip, None)
        return
    elif _is_one_value(file.peek(_BLOCK)):
        value = _parse(url, 1, file.read(LONGEST_LINE))
        if value is None:
            raise FIMError(f"{redacted(url)} is not UTF-8. Save it as UTF-8.")
        yield from [(Place(1, 1), value)][skip:]
        return
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), b""), first_number):
        if not line.isspace() and line.strip() != codecs.BOM_UTF8 and (skip := skip - 1) < 0:
            row = _parse(url, number, line)
            place = Place(number, number)
            yield place, None if row is None and line.strip() != b"null" else _as_row(url, place, row)
        if (position := position + len(line)) == stop:
            return


def _listed_rows(url: str, file: Any) -> Iterator[tuple[Place, Fields]]:
    try:
        for number, (line, value) in enumerate(list_items(_blocks(file), LONGEST_LINE), 1):
            yield Place(number, line), _as_row(url, Place(number, line), value)
    except UnicodeDecodeError:
        raise FIMError(f"{redacted(url)} is not UTF-8. Save it as UTF-8.") from None
    except BadJSON as bad:
        raise (_not_json(url, bad.line, bad.cause) if bad.cause else _too_long(url, bad.line)) from None


def _parse(url: str, number: int, content: bytes) -> Any:
    if len(content) >= LONGEST_LINE:
        raise _too_long(url, number)
    try:
        return json.loads(content.decode("utf-8-sig").rstrip("\r\n"), strict=False)
    except UnicodeDecodeError:
        return None
    except json.JSONDecodeError as error:
        line, cause = number + error.lineno - 1, f"{error.msg}, column {error.colno}"
    except (RecursionError, ValueError) as error:
        line, cause = number, str(error)
    raise _not_json(url, line, cause)


def _not_json(url: str, line: int, cause: str) -> FIMError:
    return FIMError(
        f"{redacted(url)}, line {line}, is not JSON ({cause}). Mend or delete the line, or copy the file again."
    )


def _as_row(url: str, place: Place, value: Any) -> Fields:
    if not isinstance(value, dict):
        raise FIMError(f'{redacted(url)}, {place}, is not a JSON object. Write rows such as {{"content": "..."}}.')
    return value


def _parquet_file(url: str, file: BinaryIO) -> Any:
    try:
        return require("pyarrow.parquet", "prepare", "A Parquet file").ParquetFile(file, buffer_size=_BLOCK)
    except FIMError:
        raise
    except ValueError as error:
        raise FIMError(f"{redacted(url)} is cut off or is not Parquet ({error}) Copy or download it again.") from None


def _parquet_rows(
    url: str, file: BinaryIO, part: tuple[int, int, int] | None, columns: Collection[str] | None, skip: int
) -> Iterator[tuple[Place, Fields]]:
    table = _parquet_file(url, file)
    start, stop, first_number = part or (0, table.num_row_groups, 1)
    while start < stop and skip >= (rows := table.metadata.row_group(start).num_rows):
        start, first_number, skip = start + 1, first_number + rows, skip - rows
    names = [name for name in table.schema_arrow.names if columns is None or name in columns]
    unread = dict.fromkeys(table.schema_arrow.names)
    batches = table.iter_batches(64, range(start, stop), names, use_threads=False) if stop > start else ()
    try:
        for number, row in islice(
            enumerate((row for batch in batches for row in batch.to_pylist()), first_number), skip, None
        ):
            yield Place(number, None), unread | row
    except ValueError as error:
        raise FIMError(f"{redacted(url)} is damaged ({error}). Copy or download it again.") from None
