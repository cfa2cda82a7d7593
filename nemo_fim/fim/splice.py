"""Gives the ids of part of a window's text, encoding only the stretches at its two ends.

    stored    | def| add|(|a|,| b|):| return| a|      cut inside " add" and inside " return"
    the part       dd|(|a|,| b|):| ret                "dd" and " ret" are encoded; "(a, b):" keeps its ids

Between two seams the stored ids are already the right ones. A tokenizer with no seams has the whole part encoded again
by the same code, and the tests compare the two ways.
"""

from typing import Any

from nemo_fim.fim.window import Point, Window
from nemo_fim.formats.layout import Run


class LossyText(Exception):
    """The tokenizer would not give this text back unchanged, so it must keep its stored ids."""


def splice(window: Window, start: Point, stop: Point, starts_file: bool, ends_file: bool) -> list[Run]:
    """The ids of the text from `start` to `stop`. The ends of a file are seams, since it was encoded by itself."""
    if start >= stop:
        return []
    (first_token, _), (stop_token, stop_offset) = start, stop
    first_seam = first_token if starts_file else window.next_seam(first_token + 1, stop_token)
    # A seam at the cut itself does not count: the text that made it one is no longer there.
    last_seam = stop_token if ends_file else window.previous_seam(stop_token - (stop_offset == 0), first_seam)
    if first_seam >= stop_token or last_seam < first_seam or last_seam == first_token:
        return _encode(window, start, stop)

    runs = [] if starts_file else _encode(window, start, (first_seam, 0))
    runs.append(window.ids[first_seam:last_seam])
    return runs if ends_file else runs + _encode(window, (last_seam, 0), stop)


def _encode(window: Window, start: Point, stop: Point) -> list[Run]:
    codec, (first_token, start_offset), (stop_token, stop_offset) = window.codec, start, stop
    last_token = stop_token if stop_offset else stop_token - 1
    if first_token == last_token:  # the usual case
        text = codec.ordinary[window.ids[first_token]]
        text = text and text[start_offset : stop_offset or None]
    else:
        try:
            text = _text(window, codec.ordinary, start, stop)
        except TypeError:  # a special token has None in `ordinary`
            text = None
    if text and (ids := codec.encoded.get(text) or codec.encode(text)):
        return [ids]
    return _encode_around_non_text(window, start, stop)


def _text(window: Window, spellings: list[Any], start: Point, stop: Point) -> bytes:
    ids, (first_token, start_offset), (stop_token, stop_offset) = window.ids, start, stop
    text = b"".join([spellings[token] for token in ids[first_token:stop_token]])
    if stop_offset:
        text += spellings[ids[stop_token]][:stop_offset]
    return text[start_offset:]


def _encode_around_non_text(window: Window, start: Point, stop: Point) -> list[Run]:
    """Special tokens, and tokens that hold bytes which are not UTF-8, keep their ids."""
    codec, ids = window.codec, window.ids
    runs: list[Run] = []

    def encode_text(text_start: Point, text_stop: Point) -> None:
        if text_start < text_stop:
            encoded = codec.encode(_text(window, codec.spellings, text_start, text_stop))
            if encoded is None:
                raise LossyText
            runs.append(encoded)

    # A cut inside a token lies in whole characters, so the clusters at the two cuts need no check.
    (index, start_offset), (limit, stop_offset) = start, stop
    if stop_offset:
        limit = window.cluster(limit, index, limit).start
    if start_offset:
        index = window.cluster(index, index, len(ids)).stop
    pending = start
    while index < limit:
        if ids[index] in codec.special:
            following, is_text = index + 1, False
        else:
            _, following, is_text = window.cluster(index, index, limit)
        if not is_text:
            encode_text(pending, (index, 0))
            runs.append(ids[index:following])
            pending = (following, 0)
        index = following
    encode_text(pending, stop)
    return runs
