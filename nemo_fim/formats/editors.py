"""What each editor sends to a model, as data. docs/editors.md explains the keys and gives the sources."""

from dataclasses import dataclass, field, replace

PLACEHOLDERS = ("repository", "path", "text", "lines", "line", "comment", "bos")
"""What a template can name in braces. Any other name there is a special token, as in {<file_sep>}."""
PATH_FORMS = ("whole", "last_two", "shortest_unique")
_BYTES_PER_TOKEN = 3


@dataclass(frozen=True)
class Style:
    """How snippets are written: `opening`, each `snippet` with `between` them, then `target`."""

    snippet: str
    opening: str = ""
    between: str = ""
    target: str = ""
    """Names the file that is being edited."""

    alone: str = ""
    """Written in place of all that when there are no snippets."""

    line: str = "{comment} {line}\n"
    blank_line: str = "{comment} \n"
    """{lines} is a snippet's text with each of its lines written by one of these two."""

    in_prefix: bool = True
    """False puts it all before the first sentinel."""

    parts_apart: bool = False
    """Each template, and each snippet's {text}, is encoded by itself."""

    paths: str = "whole"
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Editor:
    """A budget of None is no limit."""

    name: str
    style: Style
    format_styles: dict[str, Style] = field(default_factory=dict, hash=False)
    """By format, where the editor does not use `style`."""

    prefix_lines: int | None = None
    suffix_lines: int | None = None
    """Besides the cursor's line."""

    prefix_tokens: int | None = None
    suffix_tokens: int | None = None
    whole_lines: bool = True
    """Whether a budget in tokens cuts between lines."""

    prompt_tokens: int | None = None
    """Snippets get what the prefix and the suffix leave of it."""

    prompt_bytes: int | None = None
    snippet_bytes: int | None = None
    """Of all snippets together."""

    snippets: int = 5
    snippet_lines: int = 20
    """The most snippets in a request, and the size of each that `prepare` retrieves."""

    comments: dict[str, str] = field(default_factory=dict, hash=False)
    other_comment: str | None = None
    """The line comment by language, and for the others. With none, a style that needs it writes no snippets."""

    empty_suffix: str = "\n"
    drops_blank_indent: bool = False
    """On a blank line the indent is left for the model to write."""

    typed_line_apart: bool = False
    """The cursor's line is encoded apart from the lines above it, and counts against the suffix's budget."""

    max_new_tokens: int = 128
    stop: tuple[str, ...] = ()
    stops_at_dedent: bool = False


def _comments(mark: str, languages: str) -> dict[str, str]:
    return dict.fromkeys(languages.split(), mark)


_CONTINUE_STYLE = Style(
    snippet="{comment} Path: {path}\n{lines}",
    target="{comment} {path}\n",
    alone="\n{comment} {path}\n",
    paths="last_two",
)
_CONTINUE = Editor(
    "continue",
    _CONTINUE_STYLE,
    format_styles={
        "deepseek": replace(_CONTINUE_STYLE, stop=("//",)),
        "qwen": Style(
            opening="{<|repo_name|>}{repository}\n",
            snippet="{<|file_sep|>}{path}\n{text}\n",
            target="{<|file_sep|>}{path}\n",
            in_prefix=False,
            paths="shortest_unique",
        ),
        "codestral": Style(
            snippet="+++++ {path} \n{text}\n\n", target="+++++ {path}\n", paths="shortest_unique", stop=("\n+++++ ",)
        ),
    },
    prefix_tokens=307,
    suffix_tokens=204,
    prompt_tokens=1024,
    comments=_comments("#", "python ruby julia r yaml")
    | _comments("--", "haskell lua luau")
    | {"clojure": ";", "markdown": ""},
    other_comment="//",
    stop=("/src/", "#- coding: utf-8", "```"),
)

_TABBY = Editor(
    "tabby",
    Style(snippet="{comment} Path: {path}\n{lines}", between="{comment}\n", blank_line="{comment}\n"),
    prefix_lines=19,
    suffix_lines=19,
    prompt_bytes=1536,
    snippet_bytes=768,
    snippet_lines=10,
    comments=_comments("#", "python ruby elixir r gdscript")
    | _comments("//", "rust java kotlin javascript typescript tsx go c cpp csharp php solidity dart scala")
    | {"lua": "--"},
    max_new_tokens=64,
    stop=("\n\n", "\n{comment}"),
)


def _infill_style(repository_token: str | None = None, separator: str | None = None) -> Style:
    """llama.cpp's server has no names for the repository and the edited file, and writes these words instead."""
    opening = f"{{{repository_token}}}myproject\n" if repository_token else ""
    target = f"{{{separator}}}filename\n{{bos}}" if separator else "{bos}"
    snippet = f"{{{separator}}}{{path}}\n{{text}}" if separator else "\n\n--- snippet ---\n\n{text}"
    return Style(snippet, opening, target=target, alone=opening + target, in_prefix=False, parts_apart=True)


_LLAMA_CPP = Editor(
    "llama.cpp",
    _infill_style(),
    format_styles={
        "starcoder": _infill_style("<reponame>"),
        "starcoder2": _infill_style("<repo_name>", "<file_sep>"),
        "qwen": _infill_style("<|repo_name|>", "<|file_sep|>"),
        "mellum": _infill_style(None, "<filename>"),
    },
    prefix_lines=256,
    suffix_lines=64,
    prefix_tokens=768,
    suffix_tokens=254,
    whole_lines=False,
    snippets=16,
    snippet_lines=32,
    drops_blank_indent=True,
    typed_line_apart=True,
    stops_at_dedent=True,
)

EDITORS = {editor.name: editor for editor in (_CONTINUE, _TABBY, _LLAMA_CPP)}


def with_budgets_in_bytes(editor: Editor) -> Editor:
    """For a caller that lacks the model's tokenizer, and spells prompts with one token for each byte."""
    budgets = {key: getattr(editor, key) for key in ("prefix_tokens", "suffix_tokens", "prompt_tokens")}
    return replace(editor, **{key: tokens and tokens * _BYTES_PER_TOKEN for key, tokens in budgets.items()})
