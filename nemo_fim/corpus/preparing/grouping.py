"""Decides which files make up each document."""

import itertools
import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_fim.corpus.preparing.encoded import EncodedFiles
from nemo_fim.corpus.preparing.encoding import FileEncoder, chance

REPOSITORY_DOCUMENT_TOKENS = 65_536
"""The bound when the user sets none. One larger file still gets a document, whole."""


class Document(NamedTuple):
    files: list[int]
    named: bool
    """Whether the repository's name and the files' paths are written."""


def group(files: EncodedFiles, chosen: NDArray[Any], encoder: FileEncoder) -> Iterator[Document]:
    if not encoder.joins_files:
        yield from (Document([int(file)], False) for file in chosen)
        return
    seed, digests = encoder.options.seed, files.rows["digest"][:, 0]
    chosen = chosen[np.argsort(files.rows["repository"][chosen], kind="stable")]
    for repository, members in itertools.groupby(map(int, chosen), files.rows["repository"].item):
        for held in _by_directory(files, list(members), encoder) if repository else ([file] for file in members):
            named = chance(seed, "named", digests.item(held[0])) < encoder.format.header_rate
            yield Document(sorted(held, key=lambda file: chance(seed, "order", digests.item(file))), named)


def _by_directory(files: EncodedFiles, members: list[int], encoder: FileEncoder) -> Iterator[list[int]]:
    """Neighbouring directories share a document while they fit. One is divided only if it fills a document alone."""
    opening = encoder.opening(files.details(members[0])["repository"])
    room = (encoder.options.max_tokens or REPOSITORY_DOCUMENT_TOKENS) - len(opening) - 1
    lengths = files.rows["lengths"][members]
    sizes = dict(zip(members, (lengths[:, :2].max(axis=1) + lengths[:, 2]).tolist(), strict=True))
    paths = ((posixpath.split(files.details(file)["path"] or ""), file) for file in members)
    placed = sorted((directory.split("/"), name, file) for (directory, name), file in paths)
    held: list[int] = []
    used = 0
    for _directory, entries in itertools.groupby(placed, lambda entry: entry[0]):
        inside = [entry[2] for entry in entries]
        for file in inside:
            needed = sum(map(sizes.__getitem__, inside)) if file == inside[0] else sizes[file]
            if held and used + needed > room:
                yield held
                held, used = [], 0
            held.append(file)
            used += sizes[file]
    yield held
