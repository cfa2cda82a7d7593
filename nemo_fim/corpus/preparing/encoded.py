"""Reads back what the shards wrote, as one numbered list of files."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.corpus.cleaning.near_duplicates import PERMUTATIONS, SIGNATURE_TYPE
from nemo_fim.corpus.preparing.shards import DETAILS, IDS, ROW, ROWS, SIGNATURES

_OPEN_FILES = 64


class EncodedFiles:
    """Only `rows` is held in memory."""

    def __init__(self, folders: Sequence[Path], dtype: np.dtype[Any]) -> None:
        self.folders, self.dtype = folders, dtype
        counts = [(folder / ROWS).stat().st_size // ROW.itemsize for folder in folders]
        self.rows = np.concatenate([np.zeros(0, ROW), *(np.fromfile(folder / ROWS, ROW) for folder in folders)])
        self._shard_of = np.repeat(np.arange(len(folders), dtype=np.int32), counts)
        self._first_row = np.cumsum([0, *counts])
        self._open: dict[tuple[int, str], int] = {}

    def ids(self, file: int, named: bool) -> bytes:
        named_size, bare_size, rest_size = (
            length * self.dtype.itemsize for length in self.rows["lengths"][file].tolist()
        )
        content = self._read(file, IDS, self.rows["ids_at"][file], named_size + bare_size + rest_size)
        return content[:named_size] + content[named_size + bare_size :] if named else content[named_size:]

    def details(self, file: int) -> dict[str, Any]:
        return json.loads(self._read(file, DETAILS, self.rows["details_at"][file], self.rows["details_size"][file]))

    def signature(self, file: int) -> NDArray[Any]:
        size = PERMUTATIONS * SIGNATURE_TYPE.itemsize
        offset = (file - self._first_row[self._shard_of[file]]) * size
        return np.frombuffer(self._read(file, SIGNATURES, offset, size), SIGNATURE_TYPE)

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _read(self, file: int, name: str, offset: int, size: int) -> bytes:
        key = (self._shard_of.item(file), name)
        if key not in self._open:
            if len(self._open) >= _OPEN_FILES:
                self.close()
            self._open[key] = os.open(self.folders[key[0]] / name, os.O_RDONLY)
        return os.pread(self._open[key], size, offset)
