"""Turns a window of stored ids into a training sample: draw, cut, lay out from the left, fit."""

from array import array
from collections.abc import Sequence

import numpy as np

from nemo_fim.errors import FIMError
from nemo_fim.fim.draws import CutDraws, Draws
from nemo_fim.fim.file_start import Opening, OpeningReader
from nemo_fim.fim.pieces import Divider, Excerpt, Piece
from nemo_fim.fim.rulers import Position, Window
from nemo_fim.fim.sample import Example, Sample
from nemo_fim.fim.spans import Region, Span, character_span, cursor_span, line_span
from nemo_fim.fim.splice import LossyText, Run, splice
from nemo_fim.fim.syntax import NodeSource, syntax_span
from nemo_fim.formats.settings import Settings
from nemo_fim.formats.vocabulary import Vocabulary


class Transform:
    def __init__(self, settings: Settings, vocabulary: Vocabulary, draws: Draws, nodes: NodeSource | None = None):
        self.settings = settings
        self.vocabulary = vocabulary
        self._draws = draws
        self._nodes = nodes
        self._divider = Divider(vocabulary)
        self._openings = OpeningReader(vocabulary, settings.no_prefix)
        sentinels = {slot: array("q", [token]) for slot, token in vocabulary.sentinels.items()}
        self._layouts = {
            name: [(slot, sentinels.get(slot)) for slot in ("lead", *(layout or "").split())]
            for name, layout in (("psm", settings.format.psm), ("spm", settings.format.spm))
        }

    def __call__(self, excerpts: Sequence[Excerpt], length: int) -> Sample:
        """A sample of at most `length` ids."""
        stored = np.concatenate([excerpt.stored[excerpt.start : excerpt.stop] for excerpt in excerpts], dtype=np.int64)
        window = Window(stored, self.vocabulary.codec)
        try:
            pieces = self._divider.divide(stored, excerpts)
        except IndexError:
            raise FIMError(
                f"The corpus holds id {stored.max()}, but the tokenizer has {len(window.codec.spellings)} tokens. "
                "Use the tokenizer that the corpus was made with."
            ) from None

        runs: list[Run] = []
        examples: list[Example] = []
        used = consumed = 0  # ids written, and ids of the window that they account for
        for piece in pieces:
            at = used + piece.start - consumed
            if at >= length:
                break
            if self._is_drawn(piece) and (made := self._example(window, piece, at, length - at)):
                example, example_runs = made
                runs.append(window.ids[consumed : piece.start])
                runs += example_runs
                examples.append(example)
                used, consumed = example.whole.stop, example.source_stop
                if consumed < piece.stop + (piece.separator is not None) or not piece.ends_file:
                    length = used
        if not examples:
            return Sample(stored, examples)

        kept = consumed + length - used
        kept = len(stored) if kept >= len(stored) else _whole_characters(window, consumed, kept)
        runs.append(window.ids[consumed:kept])
        ids = np.frombuffer(bytearray().join(runs), dtype=np.int64)
        return Sample(ids, examples, len(stored) - kept, sum(kept <= piece.start < piece.stop for piece in pieces))

    def _is_drawn(self, piece: Piece) -> bool:
        place, settings = piece.excerpt.place, self.settings
        if piece.start == piece.stop or piece.holds_sentinel:
            return False
        if self._draws.for_document(place, piece.document_origin) >= settings.rate:
            return False
        in_repository = settings.split_sample and self._divider.is_in_repository(piece)
        return not in_repository or self._draws.for_file(place, piece.origin) < settings.fragment_rate

    def _example(self, window: Window, piece: Piece, at: int, room: int) -> tuple[Example, list[Run]] | None:
        """The example that fits in `room`, and its ids. None keeps it plain."""
        opening = self._openings.read(piece)
        if opening is None:
            return None
        start = max((opening.code[0] + piece.origin - piece.shift, opening.code[1]), (piece.start, 0))
        starts_line = piece.start + piece.shift <= piece.origin + opening.code[0] and not (
            opening.has_header and start == (piece.start, 0)
        )
        stop, whole = piece.stop, piece.ends_file
        overhead = len(self.vocabulary.sentinels) + 1
        excess = stop - piece.start + overhead - room
        span, attempt = None, 0
        while True:
            if excess > 0 or not whole:
                stop, whole = _whole_characters(window, piece.start, stop - max(excess, 0)), False
            # A file that is only a path line is an empty file. Any other piece needs something to cut.
            if (stop, 0) < start or ((stop, 0) == start and not (whole and piece.follows_separator)):
                return None
            if span is None or span[1] >= (stop, 0):
                draws = self._draws.for_cuts(piece.excerpt.place, piece.start + piece.shift, attempt)
                region = Region(window, start, stop, starts_line, whole, self.settings.max_middle_chars)
                span, wanted, kind = self._choose_span(region, piece, draws)
                attempt += 1
            try:
                parts = self._parts(window, piece, opening, start, span, stop, whole)
            except LossyText:
                return None
            layout = "spm" if draws.layout < self.settings.spm_rate else "psm"
            example, runs = self._lay_out(window, piece, opening, parts, layout, (wanted, kind), at, stop, whole)
            excess = example.whole.stop - at - room
            if excess <= 0:
                return example, runs

    def _choose_span(self, region: Region, piece: Piece, draws: CutDraws) -> tuple[Span, str, str]:
        """The span, the kind that was drawn, and the kind that the text allowed."""
        remaining = draws.kind
        for wanted, share in self.settings.spans:  # noqa: B007  # the last kind takes what rounding leaves
            if (remaining := remaining - share) < 0:
                break
        span, kind = None, wanted
        if kind == "syntax":
            nodes = self._nodes(piece) if self._nodes else None
            if nodes is None or (span := syntax_span(region, piece, nodes, draws)) is None:
                kind = "line"
        if kind in ("line", "cursor"):
            span = (line_span if kind == "line" else cursor_span)(region, draws)
        if span is None:
            span, kind = character_span(region, draws), "character"
        return (_outside_atoms(region, span[0]), _outside_atoms(region, span[1])), wanted, kind

    def _parts(
        self, window: Window, piece: Piece, opening: Opening, code: Position, span: Span, stop: int, whole: bool
    ) -> dict[str, list[Run]]:
        stored_start = piece.starts_file
        text = (piece.start + (opening.bos_tokens if stored_start else 0), 0)
        lead: list[Run] = [window.ids[piece.start : text[0]]]
        if opening.has_header and not self.settings.format.path_in_prefix and code > text:
            lead += splice(window, text, code, stored_start, False)
            text, stored_start = code, False
        if span[0] == code and not opening.has_header:
            text = code  # an empty prefix has no dummy space
        return {
            "lead": lead,
            "prefix": splice(window, text, span[0], stored_start, False),
            "middle": splice(window, span[0], span[1], False, False),
            "suffix": splice(window, span[1], (stop, 0), False, whole),
        }

    def _lay_out(
        self,
        window: Window,
        piece: Piece,
        opening: Opening,
        parts: dict[str, list[Run]],
        layout: str,
        kinds: tuple[str, str],
        at: int,
        stop: int,
        whole: bool,
    ) -> tuple[Example, list[Run]]:
        vocabulary = self.vocabulary
        runs: list[Run] = []
        opens_sequence = piece.start == 0 or not piece.follows_separator
        if self.settings.format.bos and opens_sequence and not (opening.bos_tokens and piece.starts_file):
            runs.append(array("q", [vocabulary.bos or 0]))
        position, slices = at + len(runs), {}
        for slot, sentinel in self._layouts[layout]:
            if sentinel:
                runs.append(sentinel)
                position += 1
                continue
            start = position
            for run in parts[slot]:
                runs.append(run)
                position += len(run)
            slices[slot] = slice(start, position)
        separator = piece.separator if whole else None
        end = self._divider.closing(piece) if vocabulary.end is None else vocabulary.end
        closing = [end] if separator in (None, end) else [end, separator or 0]
        runs.append(array("q", closing))
        position += len(closing)
        stored_separator = slice(position - (separator is not None), position)
        own = (slices["lead"], slices["prefix"], slices["middle"], slices["suffix"], stored_separator)
        return Example(slice(at, position), *own, layout, *kinds, stop + (separator is not None)), runs


def _whole_characters(window: Window, start: int, stop: int) -> int:
    """The largest stop, up to this one, that leaves no character split."""
    if stop <= start:
        return start
    if window.spelling(stop - 1).isascii():
        return stop
    low, _, is_whole = window.cluster(stop - 1, start, stop)
    return stop if is_whole else low


def _outside_atoms(region: Region, cut: Position) -> Position:
    """Move a cut out of tokens that hold a broken character."""
    window, (index, offset) = region.window, cut
    if not offset and (index == region.stop or not window.codec.continues[window.ids[index]]):
        return cut
    is_last = index + 1 == region.stop or not window.codec.continues[window.ids[index + 1]]
    if is_last and window.spelling(index).isascii():
        return cut
    low, high, is_whole = window.cluster(index, region.start[0], region.stop)
    return cut if is_whole else (low, 0) if (low, 0) >= region.start else (high, 0)
