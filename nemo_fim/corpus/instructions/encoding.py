"""Checks one row, and encodes it within the limits on length."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any, NamedTuple

from nemo_fim.corpus.instructions.templates import Template, markup_in
from nemo_fim.errors import FIMError, nearest
from nemo_fim.formats.headers import Segment, encode_segments
from nemo_fim.formats.presets import FORMATS, required_tokens
from nemo_fim.formats.prompt import build_prompt
from nemo_fim.formats.resolver import resolve
from nemo_fim.tokenizer.adapter import Tokenizer
from nemo_fim.tokenizer.codec import Codec

LONG_ROWS = ("skip", "truncate")
_FIM_FIELDS = ("prefix", "middle", "suffix")


class InstructionRow(NamedTuple):
    """An instruction, its input and its output; or a prefix, a suffix and their middle."""

    first: str
    second: str
    answer: str
    is_fim: bool

    @property
    def is_empty(self) -> bool:
        """An empty middle teaches a model to stop. An empty question or answer teaches nothing."""
        asked = self.first + self.second
        return not (asked + self.answer if self.is_fim else asked.strip() and self.answer.strip())


class EncodedRow(NamedTuple):
    prompt: list[int]
    answer: list[int]
    """With its terminator, unless it was cut short. The two are encoded apart, as they are at inference."""

    truncated: bool


def is_instruction_row(fields: Mapping[str, Any]) -> bool:
    return "instruction" in fields or all(key in fields for key in _FIM_FIELDS)


def parse_row(fields: Mapping[str, Any], where: str) -> InstructionRow:
    def text(key: str, optional: bool = False) -> str:
        value = fields.get(key)
        if value is None and optional:
            return ""
        if key not in fields:
            raise FIMError(
                f"{where} has no field {key!r}. Its fields are: {', '.join(fields) or 'none'}.{nearest(key, fields)} "
                "A row has instruction, output and perhaps input; or prefix, middle and suffix."
            )
        if not isinstance(value, str):
            raise FIMError(f"{where} has {value!r:.80} in {key!r}, which must be text. Mend or delete the row.")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise FIMError(f"{where} has half a surrogate pair in {key!r}. Mend or delete the row.") from None
        return value

    if fields.get("instruction") is None and any(fields.get(key) is not None for key in _FIM_FIELDS):
        return InstructionRow(text("prefix"), text("suffix"), text("middle"), True)
    return InstructionRow(text("instruction"), text("input", optional=True), text("output"), False)


class RowEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str,
        system: str | None,
        fim: Any,
        max_len: int | None,
        max_src_len: int | None,
        long_rows: str,
    ) -> None:
        for key, limit, least in (("max_len", max_len, 2), ("max_src_len", max_src_len, 1)):
            if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int) or limit < least):
                raise FIMError(f"{key} must be a whole number of at least {least}, or None, not {limit!r}.")
        if long_rows not in LONG_ROWS:
            raise FIMError(f"long_rows cannot be {long_rows!r}. The choices are {', '.join(LONG_ROWS)}.")
        self.tokenizer, self._truncates = tokenizer, long_rows == "truncate"
        self._length = max_len or 1 << 30
        self._prompt_length = min(max_src_len or self._length, self._length - 1)
        self._fim = resolve(fim, tokenizer) if fim else None
        names = [name for format in FORMATS.values() for name in required_tokens(format)]
        names += markup_in(template, tokenizer)
        reserved = (*map(tokenizer.token_id, names), tokenizer.bos)
        self._codec = Codec(tokenizer, (token for token in reserved if token is not None))
        self._template = Template(template, system, self._codec)
        self._is_template_checked = False

    @property
    def trains_fim_prompts(self) -> bool:
        return self._fim is None or self._fim.loss == "all"

    def __call__(self, row: InstructionRow) -> EncodedRow | str:
        """The ids, or the reason to skip the row."""
        if row.is_empty:
            return "empty"
        prompt, answer = self._encode(row)
        if len(prompt) <= self._prompt_length and len(prompt) + len(answer) <= self._length:
            return EncodedRow(prompt, answer, False)
        if not self._truncates:
            return "too_long"
        # An answer gives way to its prompt unless that would leave it nothing. A middle must stay whole.
        room = self._length - len(answer)
        if not row.is_fim:
            room = len(prompt) if len(prompt) <= self._prompt_length else max(room, self._length // 2)
        if len(prompt) > (room := min(room, self._prompt_length)):
            prompt = self._shortened_prompt(row, room)
        if not prompt:
            return "too_long"
        return EncodedRow(prompt, answer[: self._length - len(prompt)], True)

    def surely_fits(self, row: InstructionRow) -> bool:
        """Known without encoding, since no token is shorter than a byte."""
        if row.is_fim or row.is_empty:
            return False
        prompt, answer = (
            1 + sum(len(each.encode()) + 1 if isinstance(each, str) else 1 for each in part)
            for part in self._render(row)
        )
        # Normalising can lengthen text that is not ASCII.
        factor = 1 if all(text.isascii() for text in row[:3]) else 3
        return factor * prompt <= self._prompt_length and factor * (prompt + answer) <= self._length

    def _render(self, row: InstructionRow) -> tuple[list[Segment], list[Segment]]:
        if not self._is_template_checked:
            self._template.check()
            self._is_template_checked = True
        return self._template.render(row.first, row.second, row.answer)

    def _encode(self, row: InstructionRow) -> tuple[list[int], list[int]]:
        codec = self._codec
        if row.is_fim:
            self._fim = self._fim or resolve(None, self.tokenizer)
            built = build_prompt(self.tokenizer, row.first, row.second, fim=self._fim)
            return built.ids, [*codec.encode_unchecked(row.answer), built.stop_ids[0]]
        prompt, answer = self._render(row)
        opening = codec.encode_unchecked(answer.pop(0)) if isinstance(answer[0], str) else []  # type: ignore[arg-type]
        return self._template.opening + encode_segments(codec, prompt, False), opening + encode_segments(
            codec, answer, True
        )

    def _shortened_prompt(self, row: InstructionRow, room: int) -> list[int]:
        """The template stays whole. A row loses the end of its text, or the code that is furthest from its middle."""
        first, second = row.first if row.is_fim else row.first.strip(), row.second

        def prompt(kept: int) -> list[int]:
            texts = (
                (first[-kept:], second[:kept]) if row.is_fim else (first[:kept], second[: max(kept - len(first), 0)])
            )
            return self._encode(InstructionRow(*texts, "a", row.is_fim))[0]

        kept = bisect_right(range(1, len(first) + len(second) + 1), room, key=lambda kept: len(prompt(kept)))
        return prompt(kept) if kept else []
