"""Reads source files as people save them."""

import codecs
import re

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DECLARATION = re.compile(rb"(?:[^\n]*\n)?[ \t]*(?:#|//|<\?xml)[^\n]*?coding[:=][ \t\"']*([-\w.]+)")
_RUN_OF_HIGH_BYTES = re.compile(rb"[\x80-\xff]{4}")
_CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1b"))


def wide_encoding(start: bytes) -> str | None:
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS if start.startswith(mark)), None)


def is_binary(content: bytes) -> bool:
    if wide_encoding(content):
        return False
    start = content[:4096]
    return b"\0" in content or len(start.translate(None, _CONTROL_BYTES)) < 0.95 * len(start)


def decode(content: bytes) -> tuple[str, bool] | None:
    """The text, and whether it was converted from another encoding than UTF-8. None if that would be a guess."""
    if encoding := wide_encoding(content):
        return _converted(content, encoding)
    try:
        return content.decode("utf-8-sig"), False
    except UnicodeDecodeError:
        pass
    if declared := _DECLARATION.match(content[:400]):
        return _converted(content, declared[1].decode())
    # Western text has its accents one or two at a time. Anything else is damaged UTF-8 or another script.
    if _RUN_OF_HIGH_BYTES.search(content) or not content.decode(errors="ignore").isascii():
        return None
    return _converted(content, "cp1252") or _converted(content, "latin-1")


def _converted(content: bytes, encoding: str) -> tuple[str, bool] | None:
    try:
        return content.decode(encoding), True
    except (UnicodeError, LookupError):
        return None
