"""Writes files as the ids of a document, with a family's headers. Corpora and prompts both come from here."""

from collections.abc import Sequence
from typing import NamedTuple

from nemo_fim.errors import FIMError
from nemo_fim.formats.presets import FILE_HEADER_TOKENS, Format
from nemo_fim.tokenizer.codec import Codec

Segment = str | tuple[str]
"""Text, or a one-item tuple with the name of a special token. Text never becomes a special token."""


class File(NamedTuple):
    path: str | None
    text: str


def file_segments(text: str, repository: str | None, path: str | None, stars: int | None) -> list[Segment]:
    """A file under StarCoder's header line, which has the fields that are given."""
    values = (repository, path, None if stars is None else _star_bucket(stars))
    segments: list[Segment] = []
    for token, value in zip(FILE_HEADER_TOKENS, values, strict=True):
        if value:
            segments += [(token,), one_line(value)]
    return [*segments[:-1], f"{segments[-1]}\n{text}"] if segments else [text]


def repository_segments(format: Format, repository: str | None, files: Sequence[File]) -> list[Segment]:
    segments: list[Segment] = []
    if repository and format.repository_token:
        segments += [(format.repository_token,), one_line(repository) + format.repository_name_end]
    for path, text in files:
        segments += [(format.file_separator or "",), f"{one_line(path)}\n{text}" if path else text]
    return segments


def encode_segments(codec: Codec, segments: Sequence[Segment], follows_special: bool) -> list[int]:
    ids: list[int] = []
    for segment in segments:
        if isinstance(segment, str):
            dummy = codec.dummy_space(segment.encode(), follows_special or bool(ids))
            ids += codec.encode_unchecked(dummy.decode() + segment)
        elif (token := codec.tokenizer.token_id(segment[0])) is not None:
            ids.append(token)
        else:
            raise FIMError(f"The tokenizer lacks {segment[0]!r}. Leave out `path` and `repository`.")
    return ids


def one_line(name: str) -> str:
    """A newline would end the header early, and a file's name need not be UTF-8."""
    return name.encode(errors="replace").decode().replace("\r", "\\r").replace("\n", "\\n")


def _star_bucket(stars: int) -> str:
    buckets = ((0, "0"), (10, "1-10"), (100, "10-100"), (1000, "100-1000"))
    return next((name for top, name in buckets if stars <= top), "1000+")
