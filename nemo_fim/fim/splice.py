"""Gives the ids of part of a window's text, encoding only the stretches at its two ends.

Between two seams the stored ids are already the right ones. A tokenizer with no seams has its whole text encoded
again by the same code, which makes that case the oracle for the fast one.
"""

from array import array
from typing import Any, TypeAlias

from nemo_fim.fim.rulers import Position, Window

Run: TypeAlias = "memoryview | array[int]"
"""Ids as 64-bit integers, ready to be joined as bytes."""


class LossyText(Exception):
    """The tokenizer would not give this text back unchanged, so it must keep its stored ids."""


def splice(window: Window, start: Position, stop: Position, stored_start: bool, stored_stop: bool) -> list[Run]:
    """`stored_start` and `stored_stop` say that an end is also an end of the text that was encoded for storage."""
    if start >= stop:
        return []
    ids, codec = window.ids, window.codec
    seams, tails, heads = codec.seams, codec.tails, codec.heads
    first, last = start[0], stop[0]

    low = first
    if not stored_start:
        low += 1
        while low < last and not seams[tails[ids[low - 1]] + heads[ids[low]]]:
            low += 1
    high = last
    if not stored_stop:
        high -= not stop[1]
        while high > low and not seams[tails[ids[high - 1]] + heads[ids[high]]]:
            high -= 1
    if low >= last or high < low or (high == low == first):
        return _encode(window, start, stop)
    runs = [] if stored_start else _encode(window, start, (low, 0))
    runs.append(ids[low:high])
    return runs if stored_stop else runs + _encode(window, (high, 0), stop)


def _encode(window: Window, start: Position, stop: Position) -> list[Run]:
    codec, (first, skipped), (last, taken) = window.codec, start, stop
    if last == first + (not taken):  # the usual case: part of one token
        text = codec.ordinary[window.ids[first]]
        text = text and text[skipped : taken or None]
    else:
        try:
            text = _text(window, codec.ordinary, start, stop)
        except TypeError:  # a special token, which has None
            text = None
    if text and (ids := codec.encoded.get(text) or codec.encode(text)):
        return [ids]
    return _encode_between_atoms(window, start, stop)


def _text(window: Window, spellings: list[Any], start: Position, stop: Position) -> bytes:
    ids, (last, taken) = window.ids, stop
    text = b"".join([spellings[token] for token in ids[start[0] : last]])
    return (text + spellings[ids[last]][:taken] if taken else text)[start[1] :]


def _encode_between_atoms(window: Window, start: Position, stop: Position) -> list[Run]:
    """Special tokens, and tokens that hold part of a broken character, keep their ids."""
    codec, ids = window.codec, window.ids
    runs: list[Run] = []

    def encode_text(low: Position, high: Position) -> None:
        if low < high:
            encoded = codec.encode(_text(window, codec.spellings, low, high))
            if encoded is None:
                raise LossyText
            runs.append(encoded)

    # A cut inside a token lies in whole characters, so the clusters at the two cuts need no check.
    index, limit = start[0], stop[0]
    if start[1]:
        index = window.cluster(index, index, len(ids))[1]
    if stop[1]:
        limit = window.cluster(limit, start[0], limit)[0]
    pending = start
    while index < limit:
        if ids[index] in codec.special:
            after, is_text = index + 1, False
        else:
            _, after, is_text = window.cluster(index, index, limit)
        if not is_text:
            encode_text(pending, (index, 0))
            runs.append(ids[index:after])
            pending = (after, 0)
        index = after
    encode_text(pending, stop)
    return runs
