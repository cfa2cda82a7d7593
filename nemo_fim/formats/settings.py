"""The `fim:` block, checked and with every default filled in."""

import json
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from nemo_fim.errors import FIMError, nearest
from nemo_fim.formats.presets import DEFAULT_FORMAT, FORMATS, Format

SPAN_KINDS = ("character", "line", "cursor", "syntax")
LANGUAGES = ("python", "javascript", "typescript", "tsx", "java", "go", "rust", "c", "cpp")
LOSSES = ("all", "middle")
TOKEN_KEYS = ("prefix", "middle", "suffix", "pad", "eod")
KEYS = (
    "rate", "spm_rate", "split_sample", "fragment_rate", "no_prefix", "extra_tokens",
    "format", "spans", "max_middle_chars", "language", "loss", "validation_rate", "members",
)  # fmt: skip


@dataclass(frozen=True)
class Settings:
    format: Format
    """The named format, with the block's `extra_tokens` written over it."""

    pad_is_required: bool
    rate: float
    spm_rate: float
    fragment_rate: float
    split_sample: str | None
    no_prefix: str | None
    spans: tuple[tuple[str, float], ...]
    """Each kind of span in use, with its share."""

    max_middle_chars: int | None
    language: str | None
    loss: str
    validation_rate: float | None
    members: tuple[tuple[str, "Settings"], ...] = ()
    """Data paths that have settings of their own."""

    def with_members(self) -> tuple["Settings", ...]:
        return (self, *(own for _path, own in self.members))

    def for_validation(self) -> "Settings":
        return self if self.validation_rate is None else replace(self, rate=self.validation_rate)

    def uses(self, span_kind: str) -> bool:
        return any(kind == span_kind for kind, _share in self.spans)

    def span_kind(self, draw: float) -> str:
        """The kind that a number from 0 up to 1 picks."""
        for kind, share in self.spans:
            if (draw := draw - share) < 0:
                return kind
        return self.spans[-1][0]  # what rounding leaves

    def describe(self) -> dict[str, Any]:
        """Everything that shapes a training sample, under the block's own key names."""
        format = self.format
        plain = ("rate", "spm_rate", "fragment_rate", "split_sample", "no_prefix", "max_middle_chars", "language")
        return {
            **{key: getattr(self, key) for key in (*plain, "loss")},
            "spans": dict(self.spans),
            **{f"extra_tokens.{key}": getattr(format, key) for key in TOKEN_KEYS if key != "eod"},
            **{f"format.{key}": getattr(format, key) for key in ("psm", "spm", "end", "bos", "path_in_prefix")},
        }


def parse_settings(block: Any, where: str = "fim") -> Settings:
    """Read a dict or a DictConfig. An explicit key wins over the named format, which wins over NeMo's default."""
    if isinstance(block, Settings):
        return block
    given = _mapping(block, where, KEYS)
    if isinstance(given.get("members"), str | Mapping) or not isinstance(given.get("members") or (), Sequence):
        raise FIMError(f"{where}.members must be a list, such as [{{path: data/prose, rate: 0}}].")
    members = tuple(
        _member(given, member, f"{where}.members[{index}]") for index, member in enumerate(given.get("members") or ())
    )
    return replace(_parse(given, where), members=members)


def _parse(given: dict[str, Any], where: str) -> Settings:
    tokens = _mapping(_or(given, "extra_tokens", {}), f"{where}.extra_tokens", TOKEN_KEYS)
    tokens = {key: _text(value, f"{where}.extra_tokens.{key}") for key, value in tokens.items()}
    format = DEFAULT_FORMAT if given.get("format") is None else parse_format(given["format"], f"{where}.format")

    def rate(key: str, default: float) -> float:
        return _rate(_or(given, key, default), f"{where}.{key}")

    only_layout = 0.0 if format.spm is None else 1.0 if format.psm is None else None
    settings = Settings(
        format=replace(format, **{key: name for key, name in tokens.items() if name}),
        pad_is_required=bool(tokens.get("pad")),
        rate=rate("rate", format.rate),
        spm_rate=rate("spm_rate", 0.5 if only_layout is None else only_layout),
        fragment_rate=rate("fragment_rate", 0.5),
        split_sample=_text(given.get("split_sample", format.file_separator), f"{where}.split_sample"),
        no_prefix=_text(given.get("no_prefix", format.repository_token), f"{where}.no_prefix"),
        spans=_spans(_or(given, "spans", "character"), f"{where}.spans"),
        max_middle_chars=_count(given.get("max_middle_chars"), f"{where}.max_middle_chars"),
        language=None if given.get("language") is None else _choice(given["language"], f"{where}.language", LANGUAGES),
        loss=_choice(_or(given, "loss", "all"), f"{where}.loss", LOSSES),
        validation_rate=None if given.get("validation_rate") is None else rate("validation_rate", 0),
    )
    if format is not DEFAULT_FORMAT:
        wanted: dict[str, Any] = {f"extra_tokens.{key}": getattr(format, key) for key in ("prefix", "middle", "suffix")}
        wanted |= {"split_sample": format.file_separator} if format.file_separator else {}
        wanted |= {} if only_layout is None else {"spm_rate": only_layout}
        _refuse_contradictions(settings, format, wanted, where)
    return settings


def parse_format(value: Any, where: str) -> Format:
    """A format's name, or a mapping that defines one. `base` in the mapping names a format to start from."""
    if not isinstance(value, Mapping):
        return FORMATS[_choice(value, where, tuple(FORMATS))]
    given = _mapping(value, where, ("base", *(field.name for field in fields(Format))))
    base = given.pop("base", None)
    for key, item in given.items():
        if key in ("bos", "path_in_prefix", "file_header"):
            _choice(item, f"{where}.{key}", (True, False))
        else:
            (_rate if key.endswith("rate") else _text)(item, f"{where}.{key}")
    if base is None and not (given.get("prefix") and given.get("suffix")):
        raise FIMError(f"{where} needs the sentinels `prefix` and `suffix`, or a `base` format that has them.")
    format = Format(**given) if base is None else replace(parse_format(base, f"{where}.base"), **given)
    if not (format.psm or format.spm):
        raise FIMError(f"{where} has no layout. Set `psm` or `spm`, for example to {DEFAULT_FORMAT.psm!r}.")
    slots = ["P", "S", *(["M"] if format.middle else []), "prefix", "suffix", "middle"]
    for key, layout in (("psm", format.psm), ("spm", format.spm)):
        if layout and (sorted(layout.split()) != sorted(slots) or layout.split()[-1] != "middle"):
            raise FIMError(f"{where}.{key} is {layout!r}. It must hold each of {slots} once, and end in 'middle'.")
    return format


def _refuse_contradictions(settings: Settings, format: Format, wanted: dict[str, Any], where: str) -> None:
    actual = settings.describe() | {"extra_tokens.eod": settings.format.eod}
    wrong = {key: value for key, value in wanted.items() if actual[key] != value}
    if not wrong:
        return
    found = "; ".join(f"{key} is {actual[key]!r}, but the format has {value!r}" for key, value in wrong.items())
    # A block written for another family has that family's other tokens too. Null leaves them to the format.
    wrong |= {
        f"extra_tokens.{key}": None for key in ("pad", "eod") if actual[f"extra_tokens.{key}"] != getattr(format, key)
    }
    if "split_sample" in wrong:
        wrong["no_prefix"] = format.repository_token
    overrides = (f"++model.data.fim.{key}={json.dumps(value, ensure_ascii=False)}" for key, value in wrong.items())
    raise FIMError(
        f"{where} contradicts the format that it names: {found}. "
        f"Delete these keys from the block, or add the overrides: {shlex.join(overrides)}"
    )


def _member(parent: dict[str, Any], member: Any, where: str) -> tuple[str, Settings]:
    own = _mapping(member, where, ("path", *(key for key in KEYS if key != "members")))
    path = _text(own.pop("path", None), f"{where}.path")
    if not path:
        raise FIMError(f"{where} needs a `path`: an entry of data_prefix, or a folder that holds one.")
    inherited = dict(parent)
    if "rate" in own and own["rate"] == 0:  # a member that is plain in training is plain in validation
        inherited.pop("validation_rate", None)
    return path, _parse(inherited | own, where)


def _or(given: dict[str, Any], key: str, default: Any) -> Any:
    return default if given.get(key) is None else given[key]


def _mapping(value: Any, where: str, keys: Sequence[str]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise FIMError(f"{where} must be a mapping with keys from {', '.join(keys)}, not {value!r}.")
    for key in value:
        if key not in keys:
            raise FIMError(f"{where}.{key} is not a known key.{nearest(key, keys)} The keys are {', '.join(keys)}.")
    # A DictConfig lists a key whose value is "???", yet does not contain it.
    return {key: value[key] for key in value if key in value}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _rate(value: Any, where: str) -> float:
    if _is_number(value) and 0 <= value <= 1:
        return float(value)
    hint = ""
    if _is_number(value):
        hint = f" Did you mean {value / 100 if 2 <= value <= 100 else min(max(value, 0), 1)}?"
    raise FIMError(f"{where} must be a number from 0 to 1, not {value!r}.{hint}")


def _count(value: Any, where: str) -> int | None:
    if value is None or (isinstance(value, int) and _is_number(value) and value > 0):
        return value
    raise FIMError(f"{where} must be a whole number above 0, or null, not {value!r}.")


def _text(value: Any, where: str) -> str | None:
    if value is None or isinstance(value, str):
        return value or None
    raise FIMError(f"{where} must be text, not {value!r}. In YAML, put quotes around it.")


def _choice(value: Any, where: str, choices: Sequence[Any]) -> Any:
    if value not in choices:
        names = [str(choice) for choice in choices]
        raise FIMError(f"{where} cannot be {value!r}.{nearest(value, names)} The choices are {', '.join(names)}.")
    return value


def _spans(value: Any, where: str) -> tuple[tuple[str, float], ...]:
    if not isinstance(value, Mapping):
        value = {_choice(value, where, SPAN_KINDS): 1}
    weights = _mapping(value, where, SPAN_KINDS)
    if not all(_is_number(weight) and weight >= 0 for weight in weights.values()) or not any(weights.values()):
        raise FIMError(f"{where} needs weights of 0 or more, at least one above 0, not {weights}.")
    total = math.fsum(weights.values())
    return tuple((kind, weights[kind] / total) for kind in SPAN_KINDS if weights.get(kind))
