"""Writes a request's snippets in an editor's style."""

from collections import Counter
from collections.abc import Mapping, Sequence

from nemo_fim.formats.editor_files import IN_BRACES
from nemo_fim.formats.editors import Editor, Style
from nemo_fim.formats.headers import File, Segment, one_line
from nemo_fim.formats.presets import FORMATS, Format, required_tokens

BOS = ("bos",)
"""The segment that stands for the tokenizer's BOS."""
_NO_PATH, _NO_REPOSITORY = "Untitled.txt", "myproject"


def style_for(editor: Editor, format: Format) -> Style:
    """A format is known by its tokens, so one that a user has adjusted keeps its family's style."""
    tokens = required_tokens(format)
    own = (style for name, style in editor.format_styles.items() if required_tokens(FORMATS[name]) == tokens)
    return next(own, editor.style)


def needs_comments(style: Style) -> bool:
    return "{comment}" in style.snippet + (style.line if "{lines}" in style.snippet else "")


def snippet_segments(
    style: Style, snippets: Sequence[File], path: str | None, repository: str | None, comment: str | None
) -> list[Segment]:
    """All that the editor writes before the code of the edited file."""
    *snippet_paths, own_path = _shown_paths([*(snippet.path for snippet in snippets), path], style.paths)
    values = {"comment": comment or "", "repository": one_line(repository or _NO_REPOSITORY), "path": own_path}
    parts = [_filled(style.opening if snippets else style.alone, values)]
    for number, (shown, snippet) in enumerate(zip(snippet_paths, snippets, strict=True)):
        lines = _written_lines(snippet.text, style, values["comment"])
        own = values | {"path": shown, "text": snippet.text, "lines": lines}
        before, text, after = style.snippet.partition("{text}")
        parts += [_filled(template, own) for template in (style.between if number else "", before, text, after)]
    parts.append(_filled(style.target if snippets else "", values))
    runs = parts if style.parts_apart else [[segment for part in parts for segment in part]]
    return [segment for run in runs for segment in _joined(run)]


def _joined(segments: list[Segment]) -> list[Segment]:
    """Neighbouring texts as one, so that they are encoded together."""
    joined: list[Segment] = []
    for segment in filter(None, segments):
        if isinstance(segment, str) and joined and isinstance(joined[-1], str):
            joined[-1] += segment
        else:
            joined.append(segment)
    return joined


def _filled(template: str, values: Mapping[str, str]) -> list[Segment]:
    """Only the template is searched for braces, so a user's code stays text."""
    pieces = IN_BRACES.split(template)
    return [values.get(piece, (piece,)) if at % 2 else piece for at, piece in enumerate(pieces)]


def _written_lines(text: str, style: Style, comment: str) -> str:
    lines = (
        _filled(style.line if line else style.blank_line, {"comment": comment, "line": line})
        for line in text.rstrip().split("\n")
    )
    return "".join(str(piece) for line in lines for piece in line)


def _shown_paths(paths: Sequence[str | None], form: str) -> list[str]:
    divided = [one_line(path or _NO_PATH).split("/") for path in paths]
    if form != "shortest_unique":
        return ["/".join(parts[-2:] if form == "last_two" else parts) for parts in divided]
    endings = [["/".join(parts[-count:]) for count in range(1, len(parts) + 1)] for parts in divided]
    counts = Counter(ending for own in endings for ending in own)
    return [next((ending for ending in own if counts[ending] == 1), own[-1]) for own in endings]
