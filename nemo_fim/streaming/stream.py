"""The stream of packed samples as NumPy arrays: its options, its position and its state."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.errors import FIMError
from nemo_fim.fim.sample import IGNORED, Sample
from nemo_fim.streaming.arguments import open_documents, whole_number
from nemo_fim.streaming.prefetch import prefetched
from nemo_fim.streaming.rounds import Cursor, ReaderId, Round, RoundMaker

logger = logging.getLogger(__name__)

STATE_VERSION = 1
Source = str | os.PathLike[str]


@dataclass
class Bookmark:
    first_epoch: int
    cursor: Cursor
    """Where the current round starts."""

    in_round: int = 0
    checksum: int | None = None
    served: int = 0


class NumpyFIMStream:
    """Packed `input_ids` and `labels` as NumPy arrays, with no import of torch. docs/stream.md has the options."""

    def __init__(
        self,
        source: Source | Sequence[Source],
        *,
        tokenizer: Any = None,
        fim: Any = True,
        sequence_length: int = 2048,
        split: str = "train",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        epochs: int | None = 1,
        max_samples: int | None = None,
        shuffle: bool = True,
        buffer_bytes: int = 4_000_000,
        **source_options: Any,
    ) -> None:
        numbers = {"sequence_length": (sequence_length, 2), "seed": (seed, 0), "buffer_bytes": (buffer_bytes, 1)}
        optional = {
            "rank": (rank, 0),
            "world_size": (world_size, 1),
            "epochs": (epochs, 1),
            "max_samples": (max_samples, 1),
        }
        for key, (value, least) in (
            numbers | {key: pair for key, pair in optional.items() if pair[0] is not None}
        ).items():
            whole_number(key, value, least)
        if (rank is None) != (world_size is None) or (rank or 0) >= (world_size or 1):
            raise FIMError(f"rank is {rank} and world_size is {world_size}. Give both, with rank below it, or neither.")
        opened = open_documents(source, tokenizer, fim, split, int(seed), sequence_length, source_options)
        self._maker = RoundMaker(
            opened.documents, opened.fim, sequence_length, (int(seed), split), shuffle, buffer_bytes
        )
        self._pad, self._loss = opened.pad, opened.fim[0].loss if opened.fim else "all"
        self._ranks = None if rank is None else (int(rank), int(world_size or 1))
        self._epochs, self._max_samples = epochs, max_samples
        self._identity = opened.identity | {"sequence_length": sequence_length, "split": split, "seed": int(seed)}
        self._identity |= {"shuffle": shuffle, "buffer_bytes": buffer_bytes}
        self._position, self._resumes = Bookmark(0, Cursor(0)), False
        self._state_has_older_reading = False
        """The loaded state is from before notebooks, encodings and rows among code were read as they are now."""
        self.skipped: Counter[str] = Counter()
        """By reason, the files and rows that this process's latest iteration has passed over."""

    def set_epoch(self, epoch: int) -> None:
        """The next iteration starts with this epoch, which has its own order and cuts."""
        if whole_number("epoch", epoch, 0) != self._position.first_epoch:
            self._position, self._resumes = Bookmark(int(epoch), Cursor(int(epoch))), False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        first = self._position.first_epoch
        self._position = replace(self._position) if self._resumes else Bookmark(first, Cursor(first))
        self._resumes, self.skipped = False, Counter()
        return self._items(self._reader_id(), self._position)

    def batches(self, size: int) -> Iterator[dict[str, NDArray[np.int64]]]:
        """NumPy batches of one shape. The last is filled up with samples that have no loss."""
        items, filler = iter(self), self._arrays(None)
        while batch := list(itertools.islice(items, whole_number("size", size, 1))):
            batch += [filler] * (size - len(batch))
            yield {key: np.stack([item[key] for item in batch]) for key in filler}

    def state_dict(self) -> dict[str, Any]:
        """Plain values that say where this reader is. With a loader's workers, use `StatefulDataLoader`."""
        position = vars(self._position) | {"cursor": list(self._position.cursor)}
        identity = self._identity | self._reader_id()._asdict()
        return {"version": STATE_VERSION, "identity": identity, "position": position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration goes on from there."""
        if not isinstance(state, Mapping) or not {"version", "identity", "position"} <= state.keys():
            raise FIMError("This is not a stream's state. Pass what state_dict() returned.")
        if state["version"] > STATE_VERSION:
            raise FIMError(f"The state is from a later nemo-fim (version {state['version']}). Upgrade nemo-fim.")
        now = self.state_dict()["identity"]
        if (data := state["identity"].get("data")) != now["data"] and self._maker.documents.had_fingerprint(data):
            now["data"] = data
        changed = (key for key, was in state["identity"].items() if key in now and was != now[key])
        if changes := "; ".join(f"{key} was {state['identity'][key]!r} and is now {now[key]!r}" for key in changed):
            raise FIMError(f"The state is from another stream: {changes}. Restore the old values, or start afresh.")
        self._position, self._resumes = Bookmark(**state["position"]), True
        self._position.cursor = Cursor(*self._position.cursor)
        self._state_has_older_reading = "read_as" in now and "read_as" not in state["identity"]

    def _reader_id(self) -> ReaderId:
        return ReaderId(*self._ranks or (0, 1))

    def _items(self, reader: ReaderId, position: Bookmark) -> Iterator[dict[str, Any]]:
        return map(self._arrays, self._samples(reader, position))

    def _samples(self, reader: ReaderId, position: Bookmark, announce: Any = None) -> Iterator[Sample]:
        """`position` is kept up to date. `announce` is told how many samples are certain to come in all."""
        number, readers = reader.place
        quota = len(range(number, self._max_samples or 1 << 62, readers))
        with closing(prefetched(self._rounds(reader, position.first_epoch, position.cursor))) as rounds:
            while position.served < quota and (current := next(rounds, None)):
                if current.start != position.cursor:
                    position.cursor, position.in_round = current.start, 0
                elif position.checksum not in (None, current.checksum):
                    if not self._state_has_older_reading:
                        raise FIMError("The state is from other data: the files that it stopped in have changed.")
                    logger.warning(
                        "The state is from a release that read some files in another way, or the files have changed. "
                        "The buffer that it stopped in is served again from its start."
                    )
                    position.in_round = 0
                position.checksum = current.checksum
                self.skipped += current.skipped
                samples = current.samples[position.in_round :][: quota - position.served]
                if announce:
                    announce(position.served + len(samples))
                for sample in samples:
                    position.in_round += 1
                    position.served += 1
                    yield sample

    def _rounds(self, reader: ReaderId, first_epoch: int, cursor: Cursor) -> Iterator[Round]:
        number, readers = reader.place
        while self._epochs is None or cursor.epoch < first_epoch + self._epochs:
            is_empty, skipped = cursor == Cursor(cursor.epoch), Counter[str]()
            for current in self._maker.rounds(reader, cursor):
                is_empty, skipped = is_empty and not current.samples, skipped + current.skipped
                yield current
            counts = ", ".join(f"{count:,} {reason}" for reason, count in skipped.most_common())
            if is_empty and (readers == 1 or self._epochs is None):
                fix = (
                    "Raise valid_fraction" if self._identity["split"] == "valid" else "Check include, exclude and keep"
                )
                fix += ", or use fewer workers" * (readers > 1)
                raise FIMError(
                    f"The {self._identity['split']} split has no documents for reader {number + 1} of "
                    f"{readers} (skipped: {counts or 'none'}). {fix}."
                )
            if counts and cursor.epoch == first_epoch and number == 0:
                logger.warning("The stream's first reader skipped %s. Turn a filter off with keep.", counts)
            cursor = Cursor(cursor.epoch + 1)

    def _arrays(self, sample: Sample | None) -> dict[str, Any]:
        """Unshifted, as Hugging Face models take them. None gives a filler."""
        ids, labels = np.full(self._maker.length, self._pad), np.full(self._maker.length, IGNORED)
        if sample is not None:
            real = slice(len(sample.ids))
            ids[real] = sample.ids
            trains_all = self._loss == "all" and sample.own_mask is None
            labels[real] = sample.ids if trains_all else np.where(sample.trained(self._loss), sample.ids, IGNORED)
        return {"input_ids": ids, "labels": labels}
