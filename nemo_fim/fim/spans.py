"""Chooses where the middle starts and stops. Each chooser returns None when the text has no such span."""

import math
from dataclasses import dataclass

from nemo_fim.fim.draws import CutDraws
from nemo_fim.fim.file_start import Opening
from nemo_fim.fim.pieces import Piece
from nemo_fim.fim.rulers import Characters, Newlines
from nemo_fim.fim.window import Point, Window, WindowIndex

Span = tuple[Point, Point]


@dataclass(slots=True)
class Region:
    """The text that may be cut: a piece, less its header and less what was dropped from its end to make room."""

    window: Window
    start: Point
    stop: WindowIndex
    starts_line: bool
    ends_file: bool
    """Both are false at a window's edge."""

    max_characters: int | None

    @staticmethod
    def of(window: Window, piece: Piece, opening: Opening, max_characters: int | None) -> "Region":
        code_token, code_offset = opening.code
        tokens_before_code = code_token - piece.unseen_tokens
        if tokens_before_code < 0:  # the window begins inside the code
            return Region(window, (piece.start, 0), piece.stop, False, piece.ends_file, max_characters)
        header_is_unseen = opening.has_header and tokens_before_code == code_offset == 0
        start = (piece.start + tokens_before_code, code_offset)
        return Region(window, start, piece.stop, not header_is_unseen, piece.ends_file, max_characters)

    def cut_off_at(self, stop: WindowIndex) -> None:
        self.stop, self.ends_file = stop, False

    def safe_cut(self, cut: Point) -> Point:
        """The cut, moved out of tokens whose bytes are not UTF-8: those cannot be encoded again."""
        window, (index, offset) = self.window, cut
        ids, continues = window.ids, window.codec.continues
        if offset == 0 and (index == self.stop or not continues[ids[index]]):
            return cut
        ends_cluster = index + 1 == self.stop or not continues[ids[index + 1]]
        if ends_cluster and window.spelling(index).isascii():
            return cut
        cluster = window.cluster(index, self.start[0], self.stop)
        if cluster.is_text:
            return cut
        return (cluster.start, 0) if (cluster.start, 0) >= self.start else (cluster.stop, 0)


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
    return characters.point(start), characters.point(stop)


def line_span(region: Region, draws: CutDraws) -> Span | None:
    """One or more whole lines, with their newlines."""
    window = region.window
    newlines = Newlines(window, region.start[0], region.stop)
    skipped = newlines.units_before(region.start)

    def boundary(newline: int) -> Point:
        """The start of the line after a newline. The numbers either side of the real ones are the region's ends."""
        if newline < skipped:
            return region.start
        return window.next_byte(newlines.point(newline)) if newline < newlines.total else (region.stop, 0)

    # Lines run from one boundary to another, and two different ones are drawn.
    first, last = skipped - region.starts_line, newlines.total - 1 + _has_open_last_line(region)
    if last <= first:
        return None
    start, stop = first + int(draws.first * (last - first + 1)), first + int(draws.second * (last - first))
    start, stop = (start, stop + 1) if stop >= start else (stop, start)
    if region.max_characters is not None and _furthest_stop(region, boundary(start)) < boundary(stop):
        # Too long: draw a first line, and then among the last lines that the cap allows.
        start = first + int(draws.first * (last - first))
        limit = _furthest_stop(region, boundary(start))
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
    line_start = window.next_byte(newlines.point(line - 1)) if line > first else region.start
    line_end = _line_end(region, newlines, line)
    characters = Characters(window, line_start[0], min(line_end[0] + 1, region.stop))
    low, high = characters.units_before(line_start), characters.units_before(line_end)
    if region.max_characters is not None:
        low = max(low, high - region.max_characters)
    start = characters.point(low + int(draws.second * (high - low))) if high > low else line_end

    last_line = min(line + int(-math.log2(1 - draws.third)), last)
    if region.max_characters is not None:
        limit = _furthest_stop(region, start)
        while _line_end(region, newlines, last_line) > limit:
            last_line -= 1
    return start, line_end if last_line == line else _line_end(region, newlines, last_line)


def _has_open_last_line(region: Region) -> bool:
    """Whether the file's end closes a last line that has no newline."""
    is_empty = region.start[0] == region.stop
    return region.ends_file and not is_empty and not region.window.spelling(region.stop - 1).endswith(b"\n")


def _line_end(region: Region, newlines: Newlines, line: int) -> Point:
    """Before the line's LF or CRLF."""
    end = index, offset = newlines.point(line)
    if end <= region.start or index == region.stop:
        return end
    if not offset:
        index -= 1
        offset = len(region.window.spelling(index))
    return (index, offset - 1) if region.window.spelling(index)[offset - 1 : offset] == b"\r" else end


def _furthest_stop(region: Region, start: Point) -> Point:
    """The furthest that a middle from `start` may reach under the cap."""
    characters = Characters(region.window, start[0], region.stop)
    return characters.point(characters.units_before(start) + (region.max_characters or 0))
