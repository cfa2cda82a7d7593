"""Cuts a request down to an editor's budgets."""

from collections.abc import Sequence
from functools import lru_cache

from nemo_fim.formats.editors import Editor
from nemo_fim.formats.headers import File
from nemo_fim.tokenizer.codec import Codec

_TOKENS_AROUND_A_SNIPPET = 10
"""What Continue allows for each one's path."""
_CHARACTERS_TRIED = 6
"""For each token that is wanted. Mostly that is enough, and the rest of a long text need not be encoded."""
_SPARE_TOKENS = 16


@lru_cache(maxsize=20_000)
def count_tokens(codec: Codec, text: str) -> int:
    return len(codec.encode_unchecked(text))


def fit_code(prefix: str, suffix: str, editor: Editor, codec: Codec) -> tuple[str, str]:
    if editor.prefix_lines is not None:
        prefix = "\n".join(prefix.split("\n")[-editor.prefix_lines - 1 :])
    if editor.suffix_lines is not None:
        suffix = suffix.removesuffix("".join(suffix.split("\n", editor.suffix_lines + 1)[editor.suffix_lines + 1 :]))
    typed = prefix.rpartition("\n")[2] if editor.typed_line_apart else ""
    if editor.prefix_tokens is not None:
        prefix = last_tokens(prefix.removesuffix(typed), editor.prefix_tokens, codec, editor.whole_lines) + typed
    if editor.suffix_tokens is not None:
        suffix = first_tokens(suffix, editor.suffix_tokens - count_tokens(codec, typed), codec, editor.whole_lines)
    return prefix, suffix


def fit_snippets(snippets: Sequence[File], code: str, editor: Editor, codec: Codec) -> tuple[File, ...]:
    """The best that fit beside the code. One that does not is passed over."""
    tokens_left = editor.prompt_tokens and editor.prompt_tokens - count_tokens(codec, code)
    bytes_left, kept = editor.snippet_bytes, list[File]()
    for snippet in snippets:
        if len(kept) == editor.snippets:
            break
        size = len(snippet.text.encode())
        tokens = 0 if tokens_left is None else count_tokens(codec, snippet.text) + _TOKENS_AROUND_A_SNIPPET
        if snippet.text.strip() and tokens <= (tokens_left or 0) and (bytes_left is None or size <= bytes_left):
            kept.append(snippet)
            tokens_left = None if tokens_left is None else tokens_left - tokens
            bytes_left = None if bytes_left is None else bytes_left - size
    return tuple(kept)


def first_tokens(text: str, tokens: int, codec: Codec, whole_lines: bool) -> str:
    if tokens <= 0:
        return ""
    if whole_lines:
        lines = text.split("\n", tokens + 1)
        return "\n".join(lines[: _lines_within(lines, tokens, codec)])
    ids = _enough_ids(text[: tokens * _CHARACTERS_TRIED], text, tokens, codec)
    return text[: len(codec.spell(ids[:tokens]).decode(errors="ignore"))]


def last_tokens(text: str, tokens: int, codec: Codec, whole_lines: bool) -> str:
    if tokens <= 0:
        return ""
    if whole_lines:
        lines = text.rsplit("\n", tokens + 1)
        return "\n".join(lines[len(lines) - _lines_within(lines[::-1], tokens, codec) :])
    ids = _enough_ids(text[-tokens * _CHARACTERS_TRIED :], text, tokens, codec)
    return text[max(len(text) - len(codec.spell(ids[-tokens:]).decode(errors="ignore")), 0) :]


def _enough_ids(part: str, text: str, tokens: int, codec: Codec) -> list[int]:
    """The part's last few tokens may differ from the text's, so it must have some to spare."""
    ids = codec.encode_unchecked(part)
    return ids if part == text or len(ids) > tokens + _SPARE_TOKENS else codec.encode_unchecked(text)


def _lines_within(lines: list[str], tokens: int, codec: Codec) -> int:
    """Counted as Continue counts them: each line alone, and a token for each line break."""
    used = -1
    for count, line in enumerate(lines):
        if (used := used + count_tokens(codec, line) + 1) > tokens:
            return count
    return len(lines)
