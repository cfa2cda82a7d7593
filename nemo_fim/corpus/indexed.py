"""Megatron's `.bin` and `.idx` files, without torch."""

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from nemo_fim.errors import FIMError, nearest
from nemo_fim.files.mapping import map_file

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
"""Magic, version, type code, count of sequences, count of document boundaries."""
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_WIDE_VOCABULARY = 65_500
_REMAKE = "Copy it again, or prepare the corpus again."


def token_type(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("uint16" if vocab_size < _WIDE_VOCABULARY else "int32")


def index_header(documents: int, dtype: np.dtype[Any]) -> bytes:
    code = next(code for code, name in _TYPES.items() if name == dtype.name)
    return _HEADER.pack(_MAGIC, 1, code, documents, documents + 1)


def write_index(file: BinaryIO, lengths: NDArray[Any], dtype: np.dtype[Any]) -> None:
    """The index of one sequence per document."""
    sizes = lengths.astype("<i8") * dtype.itemsize
    file.write(index_header(len(lengths), dtype))
    file.write(lengths.astype("<i4").tobytes())
    file.write((sizes.cumsum() - sizes).tobytes())
    file.write(np.arange(len(lengths) + 1, dtype="<i8").tobytes())


class IndexedCorpus:
    """Opening one checks that both files are there and whole."""

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self.prefix = os.fspath(prefix)
        index, data = Path(f"{self.prefix}.idx"), Path(f"{self.prefix}.bin")
        for path in (index, data):
            if not path.is_file():
                raise FIMError(f"{path} does not exist.{_prefix_advice(Path(self.prefix))}")
        dtype, count = _read_header(index)
        index_bytes, data_bytes = map_file(index)[_HEADER.size :], map_file(data)
        self.lengths = index_bytes[: 4 * count].view("<i4")
        self._pointers = index_bytes[4 * count : 12 * count].view("<i8")
        expected, actual = int(self._pointers[-1]) + int(self.lengths[-1]) * dtype.itemsize, len(data_bytes)
        if actual != expected or not actual:
            cause = "is cut off" if actual < expected else "does not belong to its index" if actual else "is empty"
            raise FIMError(f"{data} {cause}: it has {actual:,} bytes, and {index.name} lists {expected:,}. {_REMAKE}")
        self.ids = data_bytes.view(dtype)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return IndexedCorpus, (self.prefix,)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> NDArray[Any]:
        start = self._pointers.item(sequence) // self.ids.itemsize
        return self.ids[start : start + self.lengths.item(sequence)]


def _read_header(index: Path) -> tuple[np.dtype[Any], int]:
    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise FIMError(f"{index} is not a Megatron index. Make the corpus with `nemo-fim prepare`.")
    if len(header) < _HEADER.size:
        raise FIMError(f"{index} is cut off: it has only {len(header)} bytes. {_REMAKE}")
    _, version, code, count, boundaries = _HEADER.unpack(header)
    if version != 1 or code not in _TYPES:
        raise FIMError(f"{index} has version {version} and type code {code}, so it does not hold token ids. {_REMAKE}")
    expected, actual = _HEADER.size + 12 * count + 8 * boundaries, index.stat().st_size
    if actual < expected:
        raise FIMError(f"{index} is cut off: it has {actual:,} of {expected:,} bytes. {_REMAKE}")
    if not count:
        raise FIMError(f"{index} lists no documents. Prepare the corpus again, and check its filters.")
    return np.dtype(_TYPES[code]), count


def _prefix_advice(prefix: Path) -> str:
    if prefix.suffix in (".bin", ".idx"):
        return f" Leave {prefix.suffix} off the data prefix: {prefix.with_suffix('')}"
    folder = prefix if prefix.is_dir() else prefix.parent
    others = [str(path.with_suffix("")) for path in sorted(folder.glob("*.idx")) if path.with_suffix("") != prefix]
    return f"{nearest(prefix, others)} A data prefix is the path of a .bin and an .idx file, less the extension."
