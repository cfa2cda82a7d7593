"""Turns bytes into text: by a byte-order mark, else by the encoding that the user names. Nothing is guessed."""

import codecs
from functools import cache

import webencodings

from nemo_fim.errors import FIMError

UTF8 = "utf-8"
_CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1b"))


@cache
def named_encoding(name: str) -> webencodings.Encoding:
    try:
        "".encode(name)  # refuses codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise FIMError(f"--encoding {name!r} is not known. Use Python's names, such as cp1252 or shift_jis.") from None
    return webencodings.Encoding((codec := codecs.lookup(name)).name, codec)


def decode(content: bytes, encoding: str = UTF8, errors: str = "strict") -> tuple[str, bool] | None:
    """The text, and whether it was stored in another encoding than UTF-8. None if it does not decode."""
    try:
        text, used = webencodings.decode(content, named_encoding(encoding), errors)
    except UnicodeError:
        return None
    return text, used.name != UTF8 and text.encode(errors="replace") != content


def is_binary(content: bytes) -> bool:
    start = content[:4096]
    return b"\0" in content or len(start.translate(None, _CONTROL_BYTES)) < 0.95 * len(start)
