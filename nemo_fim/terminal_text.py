"""Keeps users' names and text from acting on the terminal or the page that shows them."""

import re

# Control characters could drive a terminal, and direction marks could reorder what is shown.
_INVISIBLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)
