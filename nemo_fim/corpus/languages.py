"""A file's language, from its name or from a data set's label."""

from posixpath import splitext

_EXTENSIONS = {
    "python": "py pyi pyw", "javascript": "js mjs cjs jsx", "typescript": "ts mts cts", "tsx": "tsx", "java": "java",
    "go": "go", "rust": "rs", "c": "c", "cpp": "cc cpp cxx c++ h hh hpp hxx", "cuda": "cu cuh", "csharp": "cs",
    "kotlin": "kt kts", "scala": "scala", "swift": "swift", "ruby": "rb", "php": "php", "perl": "pl pm", "lua": "lua",
    "r": "r", "julia": "jl", "haskell": "hs", "dart": "dart", "sql": "sql", "shell": "sh bash zsh", "html": "html htm",
    "css": "css scss", "vue": "vue", "json": "json", "yaml": "yaml yml", "toml": "toml", "xml": "xml svg",
    "markdown": "md markdown", "text": "txt rst tex",
}  # fmt: skip
_BY_EXTENSION = {extension: language for language, names in _EXTENSIONS.items() for extension in names.split()}
_LABELS = {"c#": "csharp", "c-sharp": "csharp", "golang": "go"}

PROSE = ("markdown", "text")
NOT_CODE = (None, *PROSE, "json", "yaml", "toml", "xml")


def language_of(path: str | None, label: str | None = None) -> str | None:
    by_name = _BY_EXTENSION.get(splitext(path or "")[1][1:].lower())
    if by_name or not label:
        return by_name
    label = label.lower()
    return label if label in _EXTENSIONS else _LABELS.get(label) or _BY_EXTENSION.get(label)
