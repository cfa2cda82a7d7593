"""Parses a source file with tree-sitter into the table of nodes that syntax spans are drawn from."""

from array import array
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from nemo_fim.errors import require
from nemo_fim.fim.syntax import Nodes
from nemo_fim.formats.settings import LANGUAGES

LARGEST_PARSED = 1 << 20
"""In bytes. A limit on size, unlike one on time, gives the same answer on every rank."""


def parse_nodes(source: bytes, language: str, skip: int = 0) -> Nodes | None:
    """The named nodes of `source[skip:]`, in bytes of `source`. None if the file is too large or has an error."""
    if len(source) > LARGEST_PARSED:
        return None
    root = _parser(language).parse(source[skip:]).root_node
    if root.has_error:
        return None
    rows = array("i")
    pending = [(child, -1) for child in reversed(root.named_children)]
    while pending:
        node, parent = pending.pop()
        if node.named_child_count:
            own = len(rows) // 3
            pending += [(child, own) for child in reversed(node.named_children)]
        rows.extend((node.start_byte + skip, node.end_byte + skip, parent))
    return np.ascontiguousarray(np.array(rows, dtype=np.int32).reshape(-1, 3).T)


@cache
def parser_versions() -> list[str]:
    """Also checks that every grammar loads."""
    for language in LANGUAGES:
        _parser(language)
    return [version("tree_sitter"), *(version(_grammar_package(language)) for language in LANGUAGES)]


def _grammar_package(language: str) -> str:
    return "tree_sitter_typescript" if language == "tsx" else f"tree_sitter_{language}"


@cache
def _parser(language: str) -> Any:
    library = require("tree_sitter", "syntax", "fim.spans: syntax")
    grammar = require(_grammar_package(language), "syntax", "fim.spans: syntax")
    load = getattr(grammar, f"language_{language}", None) or grammar.language
    return library.Parser(library.Language(load()))
