"""Instruction rows for any PyTorch trainer, and two ways to batch them."""

import logging
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nemo_fim.corpus.instructions.encoding import EncodedRow, RowEncoder, parse_row
from nemo_fim.corpus.sources.table_shards import checked_rows
from nemo_fim.errors import FIMError
from nemo_fim.fim.sample import IGNORED
from nemo_fim.tokenizer.loading import as_tokenizer

logger = logging.getLogger(__name__)


class InstructionDataset(torch.utils.data.Dataset):
    """Rows of `instruction`, `output` and optional `input`, or of `prefix`, `middle` and `suffix`.

    An item has `input_ids` and `labels` of equal length, unshifted, with -100 on the prompt. `template` is
    "deepseek", "chat", or your own text. A row over `max_len` tokens, or whose prompt is over `max_src_len`, is
    dealt with as `long_rows` says: "skip" or "truncate". The attributes `skipped` and `truncated` count them.
    `fim` is a format's name or a `fim:` block; the default is the format that the vocabulary fits.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tokenizer: Any,
        *,
        template: str = "deepseek",
        system: str | None = None,
        max_len: int | None = 2048,
        max_src_len: int | None = None,
        long_rows: str = "skip",
        fim: Any = None,
    ) -> None:
        self._encoder = RowEncoder(as_tokenizer(tokenizer), template, system, fim, max_len, max_src_len, long_rows)
        self.skipped = self.truncated = 0
        self._ends = array("q", [0])
        # Kept rows wait on disk, so memory stays flat and every kind of file can be read in any order.
        descriptor, self._spool = tempfile.mkstemp(prefix="nemo-fim-rows-")
        weakref.finalize(self, _remove, self._spool, os.getpid())
        with open(descriptor, "wb") as spool:
            for where, fields in checked_rows(os.fspath(path)):
                row = parse_row(fields, where)
                encoded = None if self._encoder.surely_fits(row) else self._encoder(row)
                if isinstance(encoded, str):
                    self.skipped += 1
                else:
                    self.truncated += bool(encoded and encoded.truncated)
                    self._ends.append(self._ends[-1] + spool.write(pickle.dumps((encoded or row, row.is_fim))))
        if not len(self):
            raise FIMError(
                f"{path} has no row to train on: {self.skipped} are too long or empty. "
                "Raise max_len or max_src_len, or set long_rows='truncate'."
            )
        if self.skipped or self.truncated:
            logger.warning("%s: %d rows kept, %d skipped, %d truncated.", path, len(self), self.skipped, self.truncated)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        with open(self._spool, "rb") as spool:
            spool.seek(self._ends[index])
            stored, is_fim = pickle.load(spool)
        encoded = stored if isinstance(stored, EncodedRow) else self._encoder(stored)
        assert isinstance(encoded, EncodedRow), "a row is left for later only if it surely fits"
        ids = torch.tensor(encoded.prompt + encoded.answer)
        labels = ids.clone()
        if not (is_fim and self._encoder.trains_fim_prompts):
            labels[: len(encoded.prompt)] = IGNORED
        return {"input_ids": ids, "labels": labels}


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner and os.path.exists(path):  # a forked worker has a copy of the dataset
        os.unlink(path)


@dataclass(frozen=True)
class PaddingCollator:
    """Gives `input_ids`, `labels` and `attention_mask`, padded on the right to `length` or to the longest item."""

    pad_id: int = 0
    length: int | None = None

    def __call__(self, items: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        longest = max(len(item["input_ids"]) for item in items)
        if longest > (width := self.length or longest):
            raise FIMError(f"An item has {longest} tokens, but the collator's length is {width}. Set max_len to that.")
        fills = {"input_ids": self.pad_id, "labels": IGNORED, "attention_mask": 0}
        batch = {key: torch.full((len(items), width), fill) for key, fill in fills.items()}
        for row, item in enumerate(items):
            real = slice(len(item["input_ids"]))
            batch["attention_mask"][row, real] = 1
            for key in ("input_ids", "labels"):
                batch[key][row, real] = torch.as_tensor(item[key])
        return batch


@dataclass(frozen=True)
class PipelineCollator:
    """Gives `((input_ids, labels), labels)` for DeepSpeed's pipeline engine, which needs one `length` throughout."""

    length: int
    pad_id: int = 0

    def __call__(self, items: Sequence[Mapping[str, Any]]) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor]:
        batch = PaddingCollator(self.pad_id, self.length)(items)
        return (batch["input_ids"], batch["labels"]), batch["labels"]
