"""Turns a window into a sample. The package's docstring has the glossary and a worked example."""

from collections.abc import Sequence

import numpy as np

from nemo_fim.fim.draws import Draws
from nemo_fim.fim.examples import ExampleMaker
from nemo_fim.fim.pieces import Divider, Excerpt, Piece, window_ids
from nemo_fim.fim.sample import Example, Sample
from nemo_fim.fim.syntax import NodeSource
from nemo_fim.fim.window import Window
from nemo_fim.formats.layout import Run
from nemo_fim.formats.settings import Settings
from nemo_fim.formats.vocabulary import Vocabulary


class Transform:
    def __init__(self, settings: Settings, vocabulary: Vocabulary, draws: Draws, nodes: NodeSource | None = None):
        self.settings, self.vocabulary, self.nodes = settings, vocabulary, nodes
        self._draws = draws
        self._divider = Divider(vocabulary)
        self._maker = ExampleMaker(settings, vocabulary, draws, self._divider, nodes)

    def __call__(self, excerpts: Sequence[Excerpt], length: int) -> Sample:
        """A sample of at most `length` ids. Pieces that are not drawn, and separators, keep their stored ids."""
        stored = window_ids(excerpts)
        window, pieces = Window(stored, self.vocabulary.codec), self._divider.divide(stored, excerpts)

        runs: list[Run] = []
        examples: list[Example] = []
        written = 0  # ids of the sample so far
        read = 0  # ids of the window that they stand for
        is_closed = False
        for piece in pieces:
            start = written + (piece.start - read)
            if start >= length:
                break
            made = self._maker.make(window, piece, start, length) if self._is_drawn(piece) else None
            if made is None:
                continue
            example, example_runs = made
            examples.append(example)
            runs += (window.ids[read : piece.start], *example_runs)
            written, read = example.whole.stop, example.window_stop
            if example.is_cut_off:
                is_closed = True  # text is missing after it, so nothing may follow
                break
        if not examples:
            return Sample(stored, examples)

        # Plain text fills the room that is left. What does not fit is dropped.
        kept = read if is_closed else read + (length - written)
        kept = len(stored) if kept >= len(stored) else window.stop_between_characters(read, kept)
        runs.append(window.ids[read:kept])
        return Sample(np.frombuffer(bytearray().join(runs), dtype=np.int64), examples, len(stored) - kept)

    def _is_drawn(self, piece: Piece) -> bool:
        """The draws are keyed on where the document and the file truly start, so all their windows agree."""
        if piece.start == piece.stop or piece.holds_sentinel:
            return False
        place, settings = piece.excerpt.place, self.settings
        if self._draws.for_document(place, piece.document_start) >= settings.rate:
            return False
        if settings.split_sample and self._divider.is_in_repository(piece):
            return self._draws.for_file(place, piece.file_start) < settings.fragment_rate
        return True
