"""A file's language, from its name or from a data set's label. The table is Pygments'."""

from functools import cache

from pygments.lexers import get_all_lexers

from nemo_fim.errors import FIMError, nearest

_RENAMED = {
    "bash": "shell",
    "jsx": "javascript",
    "scss": "css",
    "restructuredtext": "text",
    "tex": "text",
    "splus": "r",
}
"""Prepared corpora have stored these under our own names."""
_PREFERRED = {
    "h": "cpp", "hh": "cpp", "m": "objective-c", "mm": "objective-c++", "pl": "perl", "pm": "perl", "t": "perl",
    "r": "r", "v": "verilog", "sql": "sql", "s": "gas", "sc": "scala", "gd": "gdscript", "inc": "php", "xslt": "xml",
    "svg": "xml", "mts": "typescript", "cts": "typescript", "ipynb": "python", "csv": "csv", "tsv": "csv", "log": "log",
}  # fmt: skip
"""For extensions that several languages claim, or that Pygments lacks."""
_LABELS = {"c-sharp": "csharp", "jupyter-notebook": "python"}
_SHORT_LABELS = ("c", "d", "r", "go", "c#", "f#", "py", "js", "ts", "rs", "rb", "sh", "kt", "jl", "hs", "md", "cs")
"""Any other label of two letters more likely names a human language, such as `sv`."""

PROSE = ("markdown", "text")
NOT_CODE = (None, *PROSE, "json", "yaml", "toml", "xml", "ini", "csv", "log", "bibtex")


def language_of(path: str | None, label: str | None = None) -> str | None:
    by_file_name, by_extension, by_label = _tables()
    name = (path or "").rpartition("/")[2]
    stem, _, extension = name.rpartition(".")
    found = by_file_name.get(name) or (by_extension.get(extension.lower()) if stem else None)
    return found or by_label.get((label or "").lower())


def named_language(name: str, where: str = "--languages") -> str:
    """Our name for a language that a user asks for."""
    if language := language_of(None, name.strip()):
        return language
    raise FIMError(f"{where} has {name!r}, which is not known.{nearest(name, _tables()[2])} Use Pygments' names.")


@cache
def _tables() -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
    by_file_name, by_extension, by_label = {}, dict(_PREFERRED), dict(_LABELS)
    for title, aliases, patterns, _types in get_all_lexers(plugins=False):
        language = _RENAMED.get(name := (*aliases, title.lower())[0], name)
        by_label |= dict.fromkeys((title.lower(), title.lower().replace(" ", "-"), *aliases), language)
        for pattern in patterns:
            if pattern.startswith("*."):
                by_extension.setdefault(pattern[2:].lower(), language)
            else:
                by_file_name[pattern] = language
    labels = (by_extension | by_label).items()
    return by_file_name, by_extension, {key: value for key, value in labels if len(key) > 2 or key in _SHORT_LABELS}
