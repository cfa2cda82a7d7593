"""Rows of Parquet and Arrow files."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from nemo_fim.errors import FIMError, require
from nemo_fim.files.network import printable
from nemo_fim.files.streams import BLOCK
from nemo_fim.files.table_parts import ColumnChoice, Part, Place, Rows

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 64, 256_000_000
_ARROW_FILE_MARK, _END_OF_ARROW_STREAM = b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"


def parquet_parts(url: str, file: Any, size: int) -> list[Part]:
    with _explaining(url, "Parquet"):
        metadata = _parquet_file(file).metadata
    parts, start, held, rows, first_number = [], 0, 0, 0, 1
    for stop in range(1, metadata.num_row_groups + 1):
        group = metadata.row_group(stop - 1)
        held, rows = held + group.total_byte_size, rows + group.num_rows
        if held >= size or stop == metadata.num_row_groups:
            parts.append(Part(start, stop, first_number))
            start, held, first_number = stop, 0, rows + 1
    return parts


def parquet_rows(url: str, file: Any, part: Part | None, columns: ColumnChoice, skip: int) -> Rows:
    with _explaining(url, "Parquet"):
        table = _parquet_file(file)
        start, stop, first_number = part or (0, table.num_row_groups, 1)
        while start < stop and skip >= (rows := table.metadata.row_group(start).num_rows):
            start, first_number, skip = start + 1, first_number + rows, skip - rows
        if start == stop:
            return
        # A value that repeats is stored once, so every row of a group may be as large as the whole group.
        largest = max(table.metadata.row_group(group).total_byte_size for group in range(start, stop))
        at_once = min(_BYTES_AT_ONCE // (largest + 1) + 1, _ROWS_AT_ONCE)
        names = table.schema_arrow.names
        batches = table.iter_batches(at_once, range(start, stop), list(columns(names)), use_threads=False)
        yield from _numbered(batches, names, first_number or 1, skip)


def arrow_rows(url: str, file: Any, columns: ColumnChoice, skip: int) -> Rows:
    """Arrow's file format, or its stream format, which `datasets` saves."""
    ipc = require("pyarrow.ipc", "prepare", "An Arrow file")
    with _explaining(url, "Arrow"):
        file.seek(-len(_END_OF_ARROW_STREAM), io.SEEK_END)
        ending = file.read()
        file.seek(0)
        if ending.endswith(_ARROW_FILE_MARK):
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        elif ending == _END_OF_ARROW_STREAM:
            batches = reader = ipc.open_stream(file)
        else:
            raise ValueError("it lacks its closing mark")
        names = reader.schema.names
        yield from _numbered((batch.select(list(columns(names))) for batch in batches), names, 1, skip)


def _parquet_file(file: Any) -> Any:
    return require("pyarrow.parquet", "prepare", "A Parquet file").ParquetFile(file, buffer_size=BLOCK)


def _numbered(batches: Iterable[Any], names: list[str], first_number: int, skip: int) -> Rows:
    unread = dict.fromkeys(names)
    for batch in batches:
        for start in range(skip, len(batch), _ROWS_AT_ONCE):
            for number, row in enumerate(batch.slice(start, _ROWS_AT_ONCE).to_pylist(), first_number + start):
                yield Place(number, None), unread | row
        first_number, skip = first_number + len(batch), max(skip - len(batch), 0)


@contextmanager
def _explaining(url: str, kind: str) -> Iterator[None]:
    try:
        yield
    except FIMError:
        raise
    except (ValueError, OSError) as error:
        raise FIMError(f"{printable(url)} is cut off or is not {kind} ({error}). Copy or download it again.") from None
