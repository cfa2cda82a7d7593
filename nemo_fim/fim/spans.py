"""Chooses where the middle starts and stops. Each chooser returns None when the text has no such span."""

import math
from typing import NamedTuple

from nemo_fim.fim.draws import CutDraws
from nemo_fim.fim.rulers import Characters, Newlines, Position, Window

Span = tuple[Position, Position]


class Region(NamedTuple):
    """The text that may be cut."""

    window: Window
    start: Position
    stop: int
    starts_line: bool
    ends_file: bool
    """Both are false at a window's edge."""

    max_characters: int | None


def character_span(region: Region, draws: CutDraws) -> Span:
    """Two uniform cuts. A middle over the cap gets a uniform length within it."""
    characters = Characters(region.window, region.start[0], region.stop)
    skipped = characters.units_before(region.start)
    choices = characters.total - skipped + 1
    start, stop = skipped + int(draws.first * choices), skipped + int(draws.second * choices)
    if stop < start:
        start, stop = stop, start
    cap = region.max_characters
    if cap is not None and stop - start > cap:
        length = int(draws.third * (cap + 1))
        start = skipped + int(draws.first * (choices - length))
        stop = start + length
    return characters.position(start), characters.position(stop)


def line_span(region: Region, draws: CutDraws) -> Span | None:
    """One or more whole lines, with their newlines."""
    window = region.window
    newlines = Newlines(window, region.start[0], region.stop)
    skipped = newlines.units_before(region.start)

    def boundary(newline: int) -> Position:
        """The start of the line after a newline. The numbers either side of the real ones are the region's ends."""
        if newline < skipped:
            return region.start
        return window.after(newlines.position(newline)) if newline < newlines.total else (region.stop, 0)

    first, last = skipped - region.starts_line, newlines.total - 1 + _has_open_last_line(region)
    if last <= first:
        return None
    start, stop = first + int(draws.first * (last - first + 1)), first + int(draws.second * (last - first))
    start, stop = (start, stop + 1) if stop >= start else (stop, start)
    if region.max_characters is not None and _limit(region, boundary(start)) < boundary(stop):
        start = first + int(draws.first * (last - first))
        limit = _limit(region, boundary(start))
        furthest = last if limit[0] == region.stop else newlines.units_before(limit) - 1
        if furthest <= start:
            return None
        stop = start + 1 + int(draws.third * (furthest - start))
    return boundary(start), boundary(stop)


def cursor_span(region: Region, draws: CutDraws) -> Span | None:
    """From a point in a line to a line's end, before its newline. Each further line is half as likely."""
    window = region.window
    newlines = Newlines(window, region.start[0], region.stop)
    first, last = newlines.units_before(region.start), newlines.total - 1 + _has_open_last_line(region)
    if last < first:
        return None
    line = first + int(draws.first * (last - first + 1))
    line_start = window.after(newlines.position(line - 1)) if line > first else region.start
    line_end = _line_end(region, newlines, line)
    characters = Characters(window, line_start[0], min(line_end[0] + 1, region.stop))
    low, high = characters.units_before(line_start), characters.units_before(line_end)
    if region.max_characters is not None:
        low = max(low, high - region.max_characters)
    start = characters.position(low + int(draws.second * (high - low))) if high > low else line_end

    further = min(line + int(-math.log2(1 - draws.third)), last)
    if region.max_characters is not None:
        limit = _limit(region, start)
        while _line_end(region, newlines, further) > limit:
            further -= 1
    return start, line_end if further == line else _line_end(region, newlines, further)


def _has_open_last_line(region: Region) -> bool:
    """Whether the file's end closes a last line that has no newline."""
    is_empty = region.start[0] == region.stop
    return region.ends_file and not is_empty and not region.window.spelling(region.stop - 1).endswith(b"\n")


def _line_end(region: Region, newlines: Newlines, line: int) -> Position:
    """Before the line's LF or CRLF."""
    end = index, offset = newlines.position(line)
    if end <= region.start or index == region.stop:
        return end
    if not offset:
        index -= 1
        offset = len(region.window.spelling(index))
    return (index, offset - 1) if region.window.spelling(index)[offset - 1 : offset] == b"\r" else end


def _limit(region: Region, start: Position) -> Position:
    """The furthest that a middle from `start` may reach under the cap."""
    characters = Characters(region.window, start[0], region.stop)
    return characters.position(characters.units_before(start) + (region.max_characters or 0))
