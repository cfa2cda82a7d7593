"""Reads a JSON list item by item, so that its size does not matter."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder(strict=False)


class BadJSON(Exception):
    def __init__(self, line: int, cause: str | None) -> None:
        """No cause: the item is too long."""
        self.line, self.cause = line, cause


def list_items(blocks: Iterator[bytes], longest: int) -> Iterator[tuple[int, Any]]:
    """Each item, after the line on which it starts."""
    texts = codecs.iterdecode(blocks, "utf-8-sig")
    text, at, line = "", 0, 1

    def read_more() -> bool:
        nonlocal text, at
        more = next(texts, "")
        text, at = text[at:] + more, 0
        return bool(more)

    def move(to: int) -> None:
        nonlocal at, line
        at, line = to, line + text.count("\n", at, to)

    def peek() -> str:
        while True:
            move(_SPACE.match(text, at).end())  # type: ignore[union-attr]
            if at < len(text) or not read_more():
                return text[at : at + 1]

    def item() -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(text, at)
            except json.JSONDecodeError as error:
                failure = BadJSON(line + text.count("\n", at, error.pos), error.msg)
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            except (RecursionError, ValueError) as error:
                raise BadJSON(line, str(error)) from None
            if may_go_on and len(text) - at >= longest:
                raise BadJSON(line, None)
            if not (may_go_on and read_more()):
                raise failure

    peek()
    move(at + 1)
    while peek() != "]":
        value, end = item()
        yield line, value
        move(end)
        if peek() == ",":
            move(at + 1)
        elif peek() != "]":
            raise BadJSON(line, "Expecting ',' or ']'")
    move(at + 1)
    if peek():
        raise BadJSON(line, "Extra data")
