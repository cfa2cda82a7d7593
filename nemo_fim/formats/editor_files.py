"""Reads a user's own editor from YAML, or a stored one from a manifest."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_type_hints

import yaml

from nemo_fim.errors import FIMError, nearest
from nemo_fim.files.languages import named_language
from nemo_fim.formats.editors import EDITORS, PATH_FORMS, PLACEHOLDERS, Editor, Style
from nemo_fim.formats.presets import FORMATS

IN_BRACES = re.compile(r"\{([^{}\s]+)\}")
_MOST = {"snippets": 64, "snippet_lines": 1000}
_MAY_BE_ZERO = ("snippets", "prefix_lines", "suffix_lines", "suffix_tokens")


def load_editor(given: Any) -> Editor:
    """`given` is a name, the path of a YAML file, or what such a file holds."""
    if isinstance(given, Editor):
        return given
    if isinstance(given, Mapping):
        return _editor(given, "editor", "custom")
    if isinstance(given, str) and given in EDITORS:
        return EDITORS[given]
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(path := os.path.expanduser(given)):
        raise FIMError(
            f"The editor {given!r} is neither a YAML file nor one of {', '.join(EDITORS)}.{nearest(given, EDITORS)}"
        )
    try:
        keys = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise FIMError(f"{path} cannot be read as YAML in UTF-8: {error}") from None
    return _editor(keys, path, Path(path).stem)


def _editor(keys: Any, where: str, name: str) -> Editor:
    keys = dict(_mapping(keys, where))
    base = keys.pop("base", None)
    if base not in (None, *EDITORS):
        raise FIMError(f"{where}: base cannot be {base!r}. The choices are {', '.join(EDITORS)}.")
    inherited = asdict(EDITORS[base]) if base else {}
    if "style" in keys:  # it would be a surprise if the base's own styles went on overruling it
        keys["style"] = inherited.get("style", {}) | dict(_mapping(keys["style"], f"{where}: style"))
        inherited["format_styles"] = {}
    values = _checked(inherited | {"name": name} | keys, Editor, f"{where}: ")
    if "style" not in values:
        raise FIMError(f"{where} has neither base nor style. Start from an editor, as in `base: continue`.")
    marks = values.get("comments", {}).items()
    values["comments"] = {named_language(language, f"{where}: comments"): mark for language, mark in marks}
    styles = {}
    for format, style in values.get("format_styles", {}).items():
        if format not in FORMATS:
            raise FIMError(f"{where}: format_styles has {format!r}, which is no format.{nearest(format, FORMATS)}")
        styles[format] = _style(style, f"{where}: format_styles.{format}")
    values |= {"style": _style(values["style"], f"{where}: style"), "format_styles": styles}
    return Editor(**values)


def _style(keys: Any, where: str) -> Style:
    values = _checked(_mapping(keys, where), Style, f"{where}.")
    if not {"text", "lines"} & set(IN_BRACES.findall(values.get("snippet", ""))):
        raise FIMError(f"{where}.snippet must hold {{text}} or {{lines}}, or no snippet would be written.")
    if (style := Style(**values)).paths not in PATH_FORMS:
        raise FIMError(f"{where}.paths cannot be {style.paths!r}. The choices are {', '.join(PATH_FORMS)}.")
    for key in ("opening", "snippet", "between", "target", "alone", "line", "blank_line"):
        for name in IN_BRACES.findall(getattr(style, key)):
            is_token = not name.isidentifier()
            if name not in _placeholders_of(key, style) and (not is_token or style.in_prefix or key.endswith("line")):
                raise FIMError(
                    f"{where}.{key} cannot hold {{{name}}}. It can hold {', '.join(_placeholders_of(key, style))}."
                    + " A special token needs in_prefix: false, and cannot be part of a line." * is_token
                )
    return style


def _placeholders_of(key: str, style: Style) -> list[str]:
    if key.endswith("line"):
        return ["comment", "line"]
    absent = ["line", *["text", "lines"] * (key != "snippet"), *["bos"] * style.in_prefix]
    return [name for name in PLACEHOLDERS if name not in absent]


def _mapping(value: Any, where: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise FIMError(f"{where} must hold keys and values, not {value!r:.80}.")
    return value


def _checked(keys: Mapping[Any, Any], kind: type, where: str) -> dict[str, Any]:
    """The values for a dataclass, held to the types of its fields."""
    types, values = get_type_hints(kind), dict(keys)
    for key, value in keys.items():
        if key not in types:
            raise FIMError(f"{where}{key} is not a known key.{nearest(key, types)} The keys are {', '.join(types)}.")
        if key == "stop":
            fits = isinstance(value, list | tuple) and all(isinstance(each, str) and each for each in value)
            wanted, values[key] = "a list of texts", tuple(value) if fits else ()
        elif key == "comments":
            fits = isinstance(value, Mapping) and all(isinstance(each, str) for each in (*value, *value.values()))
            wanted = 'a mark for each language, as in {python: "#"}'
        elif key in ("style", "format_styles"):
            fits, wanted = isinstance(value, Mapping), "keys and values"
        elif types[key] in (int, int | None):
            least, most = int(key not in _MAY_BE_ZERO), _MOST.get(key, 1_000_000)
            fits = least <= value <= most if type(value) is int else value is None and types[key] is not int
            wanted = f"a whole number from {least} to {most:,}"
        else:
            fits, wanted = isinstance(value, types[key]), "true or false" if types[key] is bool else "text in quotes"
        if not fits:
            raise FIMError(f"{where}{key} must be {wanted}, not {value!r:.80}.")
    return values
