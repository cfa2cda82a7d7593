"""Cleans one record and turns it into ids."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_fim.corpus.cleaning.benchmarks import Solutions
from nemo_fim.corpus.cleaning.filters import reason_to_skip
from nemo_fim.corpus.preparing.options import PrepareOptions
from nemo_fim.corpus.sources.records import Record
from nemo_fim.fim.documents import File, Segment, file_segments, repository_segments
from nemo_fim.fim.families import fim_block, with_format
from nemo_fim.fim.formats import FORMATS
from nemo_fim.fim.settings import parse_settings
from nemo_fim.fim.vocabulary import bind
from nemo_fim.tokenizer.adapter import Tokenizer
from nemo_fim.tokenizer.bulk import BulkEncoder

Ids = NDArray[Any]
_NO_IDS = np.zeros(0, dtype=np.uint32)


class EncodedFile(NamedTuple):
    """Whether a repository's paths are written is drawn per document, so a file's start is kept both ways."""

    named_start: Ids
    bare_start: Ids
    rest: Ids
    content: bytes
    digest: bytes
    notes: tuple[str, ...]
    """Of `converted`, `truncated` and `lossy`."""


def stable_hash(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(key).encode(), digest_size=8).digest(), "little")


def chance(*key: object) -> float:
    return stable_hash(*key) / 2**64


class FileEncoder:
    def __init__(self, tokenizer: Tokenizer, options: PrepareOptions) -> None:
        self.options, self.format = options, FORMATS[options.format]
        self.joins_files = options.headers and self.format.file_separator is not None
        self.tokenizer, self.added_tokens = with_format(tokenizer, options.format, options.headers)
        settings = parse_settings(fim_block(self.tokenizer, options.format))
        self._bulk = BulkEncoder(bind(settings, self.tokenizer).codec)
        self.solutions = Solutions(options.decontaminate, options.sources.retries)

    def __call__(self, record: Record) -> EncodedFile | str:
        """The ids, or the reason to skip the record."""
        if record.skipped:
            return record.skipped
        try:
            content = record.text.encode()
        except UnicodeEncodeError:
            if "encoding" not in self.options.sources.keep:
                return "encoding"
            content = record.text.encode(errors="replace")
            record = record._replace(text=content.decode(), converted=True)
        if reason := reason_to_skip(record, content, self.options.sources):
            return reason
        if self.solutions.occur_in(record.text):
            return "benchmark"

        digest = hashlib.sha256(content.replace(b"\r\n", b"\n") if b"\r" in content else content).digest()[:16]
        kept = content
        while True:
            named, bare, rest, is_whole = self._encode(record, kept, digest)
            start = max(len(named) + len(self.opening(record.repository)), len(bare) + len(self.opening(None)))
            excess = start + len(rest) + 1 - (self.options.max_tokens or 1 << 31)
            if excess <= 0:
                facts = {"converted": record.converted, "truncated": kept is not content, "lossy": not is_whole}
                notes = tuple(note for note, applies in facts.items() if applies)
                return EncodedFile(named, bare, rest, content, digest, notes)
            shed = int(self._bulk.codec.byte_counts.take(rest[-excess:]).sum()) if len(rest) >= excess else 0
            kept = kept[
                : len(kept) - shed if shed else len(kept) * (start + len(rest) - excess) // (start + len(rest) + 1)
            ]
            kept = kept[: kept.rfind(b"\n") + 1] or kept.decode(errors="ignore").encode()
            if not kept or excess >= start + len(rest):
                return "oversized"

    def opening(self, repository: str | None) -> Ids:
        """What a document has before its first file."""
        bos = [self.tokenizer.bos] if self.format.bos else []
        segments = repository_segments(self.format, repository, []) if self.joins_files else []
        return np.array([*bos, *self._encode_segments(segments)[0]] if segments else bos, dtype=np.uint32)

    def _encode(self, record: Record, content: bytes, digest: bytes) -> tuple[Ids, Ids, Ids, bool]:
        if not self.joins_files:
            fields: list[Any] = [record.repository, record.path, record.stars]
            rate = self.format.header_rate if self.options.headers and self.format.file_header else 0
            shown = [
                value if chance(self.options.seed, index, digest) < rate else None for index, value in enumerate(fields)
            ]
            return _NO_IDS, _NO_IDS, *self._encode_segments(file_segments(content.decode(), *shown))
        seam = self._bulk.codec.first_seam(content)
        (named, _), (bare, start_is_whole) = (
            self._encode_segments(repository_segments(self.format, None, [File(path, content[:seam].decode())]))
            for path in (record.path, None)
        )
        rest, is_whole = self._bulk.encode(content[seam:].decode(), len(content) - seam)
        return named, bare, rest, is_whole and start_is_whole

    def _encode_segments(self, segments: list[Segment]) -> tuple[Ids, bool]:
        parts: list[Ids] = []
        is_whole = True
        for segment in segments:
            if isinstance(segment, str):
                content = segment.encode()
                dummy = self._bulk.codec.dummy_space(content, follows_special=bool(parts))
                ids, spelled = self._bulk.encode(dummy.decode() + segment, len(dummy) + len(content))
                parts.append(ids)
                is_whole &= spelled
            else:
                parts.append(np.array([self.tokenizer.token_id(segment[0])], dtype=np.uint32))
        return np.concatenate(parts), is_whole
