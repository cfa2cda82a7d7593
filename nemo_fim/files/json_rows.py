"""Rows of JSON: one in each line, the items of one list, or one object."""

import codecs
import io
import json
import os
from itertools import islice
from typing import Any

from nemo_fim.errors import FIMError
from nemo_fim.files import table_parts
from nemo_fim.files.json_lists import BadJSON, list_items
from nemo_fim.files.network import printable
from nemo_fim.files.streams import BLOCK, blocks
from nemo_fim.files.table_parts import MOST_BLANK_LINES, Fields, Part, Place, Rows, too_blank, too_long

_DECODER = json.JSONDecoder(strict=False)


def json_rows(url: str, file: io.BufferedReader, part: Part | None, skip: int) -> Rows:
    if (part and part.start) or not _is_one_value(file):
        yield from _lines(url, file, part, skip)
    elif _first_characters(file).startswith(b"["):
        yield from islice(_list(url, file), skip, None)
    elif not skip:
        yield Place(1, 1), _parse(url, 1, file.read(table_parts.LONGEST_LINE))


def json_parts(url: str, file: io.BufferedReader, size: int) -> list[Part] | None:
    """Found by seeking, so that the file is not read."""
    if _is_one_value(file):
        return None
    parts, start, end = [], 0, os.fstat(file.fileno()).st_size
    while start < end:
        file.seek(start + size)
        if len(file.readline(table_parts.LONGEST_LINE)) == table_parts.LONGEST_LINE:
            raise too_long(url, count_lines(url, 0, start + size) + 1)
        parts.append(Part(start, min(file.tell(), end), None if start else 1))
        start = parts[-1].stop
    return parts


def count_lines(path: str, start: int, stop: int) -> int:
    with open(path, "rb") as file:
        file.seek(start)
        return sum(file.read(min(BLOCK, stop - at)).count(b"\n") for at in range(start, stop, BLOCK))


def _first_characters(file: io.BufferedReader) -> bytes:
    return file.peek(BLOCK).removeprefix(codecs.BOM_UTF8).lstrip()[:2]


def _is_one_value(file: io.BufferedReader) -> bool:
    """A list, or an object spread over lines."""
    return _first_characters(file).startswith((b"[", b"{\n", b"{\r"))


def _lines(url: str, file: io.BufferedReader, part: Part | None, skip: int) -> Rows:
    position, stop, first_number = part or (0, None, 1)
    if position:
        file.seek(position)
    blank_lines = 0
    for number, line in enumerate(iter(lambda: file.readline(table_parts.LONGEST_LINE), b""), first_number or 1):
        if (content := line.removeprefix(codecs.BOM_UTF8)) and not content.isspace():
            blank_lines, skip = 0, skip - 1
            if skip < 0:
                yield Place(number, number), _parse(url, number, line)
        elif (blank_lines := blank_lines + 1) > MOST_BLANK_LINES:
            raise too_blank(url, number)
        if (position := position + len(line)) == stop:
            return


def _list(url: str, file: io.BufferedReader) -> Rows:
    try:
        for number, (line, value) in enumerate(list_items(blocks(file), table_parts.LONGEST_LINE), 1):
            if not isinstance(value, dict):
                raise _not_an_object(url, Place(number, line))
            yield Place(number, line), value
    except BadJSON as bad:
        raise (_not_json(url, bad.line, bad.cause) if bad.cause else too_long(url, bad.line)) from None


def _parse(url: str, number: int, content: bytes) -> Fields:
    if len(content) >= table_parts.LONGEST_LINE:
        raise too_long(url, number)
    try:
        value: Any = _DECODER.decode(content.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").decode())
    except UnicodeDecodeError:
        return None
    except json.JSONDecodeError as error:
        raise _not_json(url, number + error.lineno - 1, f"{error.msg}, column {error.colno}") from None
    except (RecursionError, ValueError) as error:
        raise _not_json(url, number, str(error)) from None
    if not isinstance(value, dict):
        raise _not_an_object(url, Place(number, number))
    return value


def _not_json(url: str, line: int, cause: str) -> FIMError:
    return FIMError(
        f"{printable(url)}, line {line}, is not JSON ({cause}). Mend or delete the line, or copy the file again."
    )


def _not_an_object(url: str, place: Place) -> FIMError:
    return FIMError(f'{printable(url)}, {place}, is not a JSON object. Write rows such as {{"content": "..."}}.')
