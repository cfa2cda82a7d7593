"""Makes one piece into an example that fits: shorten its text, choose the middle, encode the parts, lay them out."""

from array import array
from dataclasses import dataclass

from nemo_fim.fim.draws import Draws
from nemo_fim.fim.file_start import Opening, OpeningReader
from nemo_fim.fim.pieces import Divider, Piece
from nemo_fim.fim.sample import Example
from nemo_fim.fim.spans import Region, character_span, cursor_span, line_span
from nemo_fim.fim.splice import LossyText, splice
from nemo_fim.fim.syntax import NodeSource, syntax_span
from nemo_fim.fim.window import Point, Window
from nemo_fim.formats.layout import Run, lay_out
from nemo_fim.formats.settings import Settings
from nemo_fim.formats.vocabulary import Vocabulary


@dataclass(slots=True)
class Cut:
    """Everything about an example that is random."""

    middle_start: Point
    middle_stop: Point
    layout: str
    wanted_span: str
    span: str


class ExampleMaker:
    def __init__(
        self, settings: Settings, vocabulary: Vocabulary, draws: Draws, divider: Divider, nodes: NodeSource | None
    ) -> None:
        self._settings, self._vocabulary = settings, vocabulary
        self._draws, self._divider, self._nodes = draws, divider, nodes
        self._openings = OpeningReader(vocabulary, settings.no_prefix)
        self._added_tokens = len(vocabulary.sentinels) + 1  # and an end token
        # The lead is what stays before the first sentinel: BOS, and in some formats the path line.
        self._layouts = {"psm": f"lead {settings.format.psm}", "spm": f"lead {settings.format.spm}"}

    def make(self, window: Window, piece: Piece, start: int, limit: int) -> tuple[Example, list[Run]] | None:
        """An example that begins at `start` in the sample and ends by `limit`, with its ids. None keeps it plain.

        Its length is known only once it is encoded, since a cut can split a token in two. So one that turns out too
        long is made again from less text. Each retry drops at least a token, so the loop ends.
        """
        opening = self._openings.read(piece)
        if opening is None:
            return None
        region = Region.of(window, piece, opening, self._settings.max_middle_chars)
        excess = start + (piece.stop - piece.start) + self._added_tokens - limit  # a first guess
        cut, attempt = None, 0
        while True:
            if excess > 0 or not region.ends_file:
                region.cut_off_at(window.stop_between_characters(piece.start, region.stop - max(excess, 0)))
            if not _has_text_to_cut(region, piece):
                return None
            if cut is None or cut.middle_stop >= (region.stop, 0):  # a middle that still fits is kept
                cut, attempt = self._draw_cut(region, piece, attempt), attempt + 1
            try:
                parts = self._encode_parts(region, piece, opening, cut)
            except LossyText:
                return None
            example, runs = self._write(region, piece, cut, parts, start)
            excess = example.whole.stop - limit
            if excess <= 0:
                return example, runs

    def _draw_cut(self, region: Region, piece: Piece, attempt: int) -> Cut:
        """Where the text has no span of the kind that was drawn, syntax gives way to line, and any to character."""
        draws = self._draws.for_cuts(piece.excerpt.place, piece.stored_start, attempt)
        kind = wanted = self._settings.span_kind(draws.kind)
        span = None
        if kind == "syntax":
            nodes = self._nodes(piece) if self._nodes else None
            if nodes is None or (span := syntax_span(region, piece, nodes, draws)) is None:
                kind = "line"
        if kind == "line":
            span = line_span(region, draws)
        elif kind == "cursor":
            span = cursor_span(region, draws)
        if span is None:
            span, kind = character_span(region, draws), "character"
        layout = "spm" if draws.layout < self._settings.spm_rate else "psm"
        return Cut(region.safe_cut(span[0]), region.safe_cut(span[1]), layout, wanted, kind)

    def _encode_parts(self, region: Region, piece: Piece, opening: Opening, cut: Cut) -> dict[str, list[Run]]:
        window, format = region.window, self._settings.format
        at_file_start = piece.starts_file
        stored_bos = opening.bos_tokens if at_file_start else 0
        prefix_start = (piece.start + stored_bos, 0)

        lead: list[Run] = []
        if stored_bos:
            lead.append(window.ids[piece.start : piece.start + stored_bos])
        if opening.has_header and not format.path_in_prefix and region.start > prefix_start:
            lead += splice(window, prefix_start, region.start, at_file_start, False)
            prefix_start, at_file_start = region.start, False
        if cut.middle_start == region.start and not opening.has_header:
            prefix_start = region.start  # an empty prefix has no dummy space

        needs_bos = format.bos and not stored_bos and (piece.start == 0 or not piece.follows_separator)
        return {
            "bos": [array("q", [self._vocabulary.bos or 0])] if needs_bos else [],
            "lead": lead,
            "prefix": splice(window, prefix_start, cut.middle_start, at_file_start, False),
            "middle": splice(window, cut.middle_start, cut.middle_stop, False, False),
            "suffix": splice(window, cut.middle_stop, (region.stop, 0), False, region.ends_file),
        }

    def _write(
        self, region: Region, piece: Piece, cut: Cut, parts: dict[str, list[Run]], start: int
    ) -> tuple[Example, list[Run]]:
        """Every layout ends in the middle. The end token follows, then the stored separator if that is another."""
        vocabulary, added_bos = self._vocabulary, parts["bos"]
        runs, places = lay_out(self._layouts[cut.layout], vocabulary.sentinels, parts, start + len(added_bos))
        end_token = self._divider.closing(piece) if vocabulary.end is None else vocabulary.end
        separator = piece.separator if region.ends_file else None
        closing = (end_token,) if separator is None or separator == end_token else (end_token, separator)
        stop = places["middle"].stop + len(closing)
        separators = 0 if separator is None else 1
        example = Example(
            whole=slice(start, stop),
            lead=places["lead"],
            prefix=places["prefix"],
            middle=places["middle"],
            suffix=places["suffix"],
            separator=slice(stop - separators, stop),
            layout=cut.layout,
            wanted_span=cut.wanted_span,
            span=cut.span,
            window_stop=region.stop + separators,
            is_cut_off=not region.ends_file,
        )
        return example, [*added_bos, *runs, array("q", closing)]


def _has_text_to_cut(region: Region, piece: Piece) -> bool:
    """A whole file of a repository may be empty: its example is its path line with an empty middle."""
    if region.start == (region.stop, 0):
        return region.ends_file and piece.follows_separator
    return region.start < (region.stop, 0)
