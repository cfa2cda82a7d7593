"""Opens a local or remote file as bytes, as bytes that allow seeking, or as unpacked UTF-8."""

import codecs
import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import webencodings
from fsspec.compression import compr
from fsspec.utils import infer_compression

from nemo_fim.errors import require
from nemo_fim.files.decoding import UTF8, named_encoding
from nemo_fim.files.network import is_remote
from nemo_fim.files.remote import RemoteFile

BLOCK = 1 << 20
COMPRESSIONS = (".gz", ".bz2", ".xz", ".lzma", ".zst", ".zstd")


def lowercase_name(url: str) -> str:
    return (url.split("?")[0] if is_remote(url) else url).lower()


def open_bytes(url: str, retries: int) -> io.BufferedReader:
    return io.BufferedReader(RemoteFile(url, retries), BLOCK) if is_remote(url) else open(url, "rb")


def open_seekable(url: str, retries: int, stack: ExitStack) -> Any:
    """A file whose server cannot send parts of it is copied first."""
    file = stack.enter_context(open_bytes(url, retries))
    if not isinstance(remote := file.raw, RemoteFile):
        return file
    if remote.size:
        file.seek(-1, io.SEEK_END)
        file.read()
        file.seek(0)
        if not remote.ignores_ranges:
            return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def open_utf8(url: str, encoding: str, retries: int, stack: ExitStack) -> io.BufferedReader:
    """Reading a compressed file that is cut off raises EOFError or the codec's own error."""
    file, name = stack.enter_context(open_bytes(url, retries)), lowercase_name(url)
    if name.endswith((".zst", ".zstd")):
        file = _buffered(_unzstd(file))
    elif name.endswith(COMPRESSIONS):
        file = _buffered(blocks(compr[infer_compression(name)](file, mode="rb")))
    if not is_stored_as_utf8(file, encoding):
        texts, _used = webencodings.iter_decode(blocks(file), named_encoding(encoding), "strict")
        file = _buffered(text.encode() for text in texts)
    return file


def is_stored_as_utf8(file: io.BufferedReader, encoding: str) -> bool:
    """Then an offset in its text is an offset in the file, and one bad byte spoils only its line."""
    is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return named_encoding(encoding).name == UTF8 and not is_wide


def blocks(file: Any) -> Iterator[bytes]:
    return iter(lambda: file.read(BLOCK), b"")


def _unzstd(file: Any) -> Iterator[bytes]:
    """fsspec's reader for this format ends without a word when a file is cut off."""
    zstd = require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "prepare", "A .zst file")
    try:
        yield from blocks(zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}))
    except zstd.ZstdError as error:
        raise EOFError(error) from None


def _buffered(blocks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Blocks(blocks), BLOCK)


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._pending = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._pending:
            if (block := next(self._blocks, None)) is None:
                return 0
            self._pending = memoryview(block)
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count
