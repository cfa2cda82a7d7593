"""Lays a request out as an editor sends it. Training rows, `eval` and `build_prompt` all come from here."""

import re
from array import array
from typing import Any, NamedTuple

from nemo_fim.errors import FIMError
from nemo_fim.files.languages import language_of
from nemo_fim.formats.budgets import count_tokens, first_tokens, fit_code, fit_snippets, last_tokens
from nemo_fim.formats.editors import Editor, Style
from nemo_fim.formats.headers import File, Segment, encode_segments
from nemo_fim.formats.layout import lay_out
from nemo_fim.formats.prompt import Prompt, bound_vocabulary, finished_prompt, order_of
from nemo_fim.formats.settings import Settings
from nemo_fim.formats.snippets import BOS, needs_comments, snippet_segments, style_for
from nemo_fim.formats.vocabulary import Vocabulary
from nemo_fim.tokenizer.codec import Codec


class NothingFits(FIMError):
    """The limit on tokens leaves no room for the sentinels and the file's path."""


class Request(NamedTuple):
    """What an editor knows when it asks for a middle."""

    prefix: str
    suffix: str
    path: str | None = None
    language: str | None = None
    snippets: tuple[File, ...] = ()
    """From other files, the best first."""

    repository: str | None = None


class EditorPrompt(NamedTuple):
    prompt: Prompt
    places: dict[str, slice]
    """Of `context`, `prefix` and `suffix`, in the ids. The context is the snippets with their paths and the file's."""

    snippets: tuple[File, ...]
    """Those that were written."""

    text_stops: tuple[str, ...]
    shortened: bool
    """The limit on tokens cut more than the editor's budgets did."""


def request_prompt(
    tokenizer: Any,
    request: Request,
    editor: Editor,
    settings: Settings,
    layout: str | None = None,
    most_tokens: int | None = None,
) -> EditorPrompt:
    vocabulary, style = bound_vocabulary(settings, tokenizer), style_for(editor, settings.format)
    codec, comment, indent = vocabulary.codec, _comment(request, editor), dropped_indent(request, editor)
    prefix, suffix = fit_code(request.prefix.removesuffix(indent), request.suffix, editor, codec)
    offered = () if comment is None and needs_comments(style) else request.snippets
    snippets = fit_snippets(offered, prefix + suffix, editor, codec)
    sent, shortened = request._replace(prefix=prefix, suffix=suffix, snippets=snippets), False
    while True:  # each turn makes the request smaller, and an empty one is refused
        ids, places = _laid_out(sent, editor, style, vocabulary, settings, layout)
        if (excess := len(codec.spell(ids)) - editor.prompt_bytes if editor.prompt_bytes else 0) > 0:
            sent = _with_fewer_bytes(sent, excess, editor)
        elif most_tokens is not None and len(ids) > most_tokens:
            sent, shortened = _with_fewer_tokens(sent, len(ids) - most_tokens, codec), True
        else:
            stops = _text_stops(editor, style, comment)
            return EditorPrompt(finished_prompt(ids, vocabulary), places, sent.snippets, stops, shortened)


def until_editor_stops(completion: str, request: Request, editor: Editor, settings: Settings) -> tuple[str, bool]:
    """What the editor would show of a completion, and whether it cut that short."""
    stops = _text_stops(editor, style_for(editor, settings.format), _comment(request, editor))
    patterns = list(map(re.escape, stops))
    line = request.prefix.rpartition("\n")[2] + request.suffix.partition("\n")[0]
    if editor.stops_at_dedent and line.strip() and (indent := len(line) - len(line.lstrip(" \t"))):
        patterns.append(rf"\n[ \t]{{0,{indent - 1}}}[^ \t]")
    found = re.search("|".join(patterns), completion) if patterns else None
    return (completion[: found.start()], True) if found else (completion, False)


def _comment(request: Request, editor: Editor) -> str | None:
    return editor.comments.get(language_of(request.path, request.language) or "", editor.other_comment)


def _text_stops(editor: Editor, style: Style, comment: str | None) -> tuple[str, ...]:
    usable = (stop for stop in (*editor.stop, *style.stop) if comment or "{comment}" not in stop)
    return tuple(stop.replace("{comment}", comment or "") for stop in usable)


def dropped_indent(request: Request, editor: Editor) -> str:
    """What the editor takes off the prefix. The right answer starts with it."""
    typed, rest = request.prefix.rpartition("\n")[2], request.suffix.partition("\n")[0]
    return typed if editor.drops_blank_indent and not (typed + rest).strip() else ""


def _laid_out(
    request: Request, editor: Editor, style: Style, vocabulary: Vocabulary, settings: Settings, layout: str | None
) -> tuple[list[int], dict[str, slice]]:
    codec, bos = vocabulary.codec, [vocabulary.bos or 0] * settings.format.bos
    context = snippet_segments(style, request.snippets, request.path, request.repository, _comment(request, editor))
    header = "".join(map(str, context)) if style.in_prefix else ""
    opening = bos if style.in_prefix else _encode_context(context, bos, codec, editor)

    typed = request.prefix.rpartition("\n")[2] if editor.typed_line_apart and "\n" in request.prefix else ""
    prefix = encode_segments(codec, [header + request.prefix.removesuffix(typed)], False)
    prefix += codec.encode_unchecked(typed)
    suffix = codec.encode_unchecked(request.suffix or editor.empty_suffix)
    parts = {"prefix": [array("q", prefix)], "suffix": [array("q", suffix)], "middle": []}
    runs, places = lay_out(order_of(settings, layout), vocabulary.sentinels, parts, len(opening))

    del places["middle"]
    places["context"] = slice(0, len(opening) if opening != bos else 0)
    if header:  # it shares a run with the code, so its end is found by the bytes that remain
        start, stop = places["prefix"].start, places["prefix"].stop
        remaining = codec.byte_counts[prefix[::-1]].cumsum()
        code_start = stop - (int(remaining.searchsorted(size)) + 1 if (size := len(request.prefix.encode())) else 0)
        places |= {"context": slice(start, code_start), "prefix": slice(code_start, stop)}
    return opening + [token for run in runs for token in run], places


def _encode_context(context: list[Segment], bos: list[int], codec: Codec, editor: Editor) -> list[int]:
    """BOS comes first, unless the style gives it a place."""
    ids = [] if BOS in context else list(bos)
    for at, segment in enumerate(context):
        if segment == BOS:
            ids += bos
        elif isinstance(segment, str) or codec.tokenizer.token_id(segment[0]) is not None:
            ids += encode_segments(codec, [segment], at > 0)
        else:
            raise FIMError(
                f"The editor {editor.name} writes {segment[0]}, which is not a token of {codec.tokenizer.name}. "
                "Choose another editor or --format, or define an editor with a style of your own."
            )
    return ids


def _with_fewer_bytes(request: Request, excess: int, editor: Editor) -> Request:
    """Tabby cuts the start off its whole prompt, sentinel and all. Here the sentinel and a snippet's path stay."""
    if request.snippets:
        first, *others = request.snippets
        rest = first.text.encode()[excess // 2 :].decode(errors="ignore").partition("\n")[2]  # comment marks go too
        return request._replace(snippets=(*[first._replace(text=rest)] * bool(rest.strip()), *others))
    if request.prefix.count("\n"):
        cut = request.prefix.encode()[excess:].decode(errors="ignore")
        return request._replace(prefix=max(cut, request.prefix.rpartition("\n")[2], key=len))
    if request.suffix:
        return request._replace(suffix=request.suffix.encode()[:-excess].decode(errors="ignore"))
    if request.prefix:
        return request._replace(prefix=request.prefix.encode()[excess:].decode(errors="ignore"))
    raise FIMError(f"Not even an empty request fits prompt_bytes of the editor {editor.name}. Raise it.")


def _with_fewer_tokens(request: Request, excess: int, codec: Codec) -> Request:
    """Snippets give way until they are no longer than the code. Then the code furthest from the cursor does."""
    prefix_tokens, suffix_tokens = (count_tokens(codec, text) for text in request[:2])
    sizes = [count_tokens(codec, snippet.text) for snippet in request.snippets]
    while sizes and excess > 0 and sum(sizes) > prefix_tokens + suffix_tokens:
        excess -= sizes.pop()
    if len(sizes) < len(request.snippets):
        return request._replace(snippets=request.snippets[: len(sizes)])
    if not request.prefix and not request.suffix:
        raise NothingFits("Not even an empty request fits the limit on tokens. Raise it.")

    def fewer(tokens: int) -> int:
        return tokens - min(excess, tokens // 4 + 1)

    if prefix_tokens > 2 * suffix_tokens or not request.suffix:
        kept = last_tokens(request.prefix[1:], fewer(prefix_tokens), codec, whole_lines=False)
        return request._replace(prefix=kept)
    return request._replace(suffix=first_tokens(request.suffix[:-1], fewer(suffix_tokens), codec, whole_lines=False))
