"""Writes a row as a prompt and an answer. Only a template's own text can hold special tokens."""

import itertools
import re
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from typing import Any

from nemo_fim.errors import FIMError
from nemo_fim.formats.headers import Segment
from nemo_fim.tokenizer.adapter import Tokenizer, opens_with_bos, settings_of
from nemo_fim.tokenizer.codec import Codec

_DEEPSEEK_OPENING = "### Instruction:\n"
_DEEPSEEK = "{system}" + _DEEPSEEK_OPENING + "{instruction}\n### Response:\n{output}\n<|EOT|>"
_FIELD = re.compile(r"\{(system|instruction|input|output)\}")
_LOOKS_SPECIAL = re.compile(r"<[|｜][^\s<>]+[|｜]>")
_PRIVATE_USE = 0xF0000


class Template:
    """`name` is "deepseek", "chat", or text with {instruction}, and optionally {system}, {input} and {output}."""

    def __init__(self, name: str, system: str | None, codec: Codec) -> None:
        self._codec, self._system = codec, system
        tokenizer = codec.tokenizer
        names = {codec.spellings[token].decode(errors="replace") for token in codec.special}
        names = {name for name in names if tokenizer.token_id(name) is not None}
        self._special = re.compile("({})".format("|".join(map(re.escape, sorted(names, key=len, reverse=True)))))
        self._chat_source = _chat_source(settings_of(tokenizer))
        self._text: str | None = None
        if name == "chat":
            if not self._chat_source:
                raise FIMError(f"template is chat, but {tokenizer.name} has no chat template. Give one of your own.")
        elif name == "deepseek":
            system = self._deepseek_system() if system is None else system
            self._text, self._system = _DEEPSEEK, system and system.removesuffix("\n") + "\n"
        elif "{instruction}" in name and not _FIELD.search(name.partition("{output}")[2]):
            self._text = name if "{output}" in name else name + "{output}"
            if system and "{system}" not in name:
                raise FIMError("A system text is given, but the template has no {system}. Add it there.")
        else:
            raise FIMError(
                f"template cannot be {name!r}. Give deepseek, chat, or text with {{instruction}} and then {{output}}."
            )

    @property
    def opening(self) -> list[int]:
        """BOS, if the tokenizer adds one and the template does not. A chat template spells its own."""
        tokenizer = self._codec.tokenizer
        if self._text is None or tokenizer.bos is None or not opens_with_bos(tokenizer):
            return []
        return [] if self._text.startswith(tokenizer.detokenize([tokenizer.bos])) else [tokenizer.bos]

    def check(self) -> None:
        """Not done on construction, since rows of prefix, middle and suffix need no template."""
        tokenizer = self._codec.tokenizer
        for name in _LOOKS_SPECIAL.findall(self._text or ""):
            if tokenizer.token_id(name) is None:
                raise FIMError(
                    f"The template has {name}, which is not one token of {tokenizer.name}. Add it with "
                    f"`nemo-fim import --add-token '{name}'`, or choose the template chat or one of your own."
                )

    def render(self, instruction: str, context: str, output: str) -> tuple[list[Segment], list[Segment]]:
        """The prompt, and the answer with its terminator."""
        instruction = instruction.strip()
        if context.strip() and "{input}" not in (self._text or ""):
            instruction += f"\n\n{context}"
        texts = {"system": self._system or "", "instruction": instruction, "input": context, "output": output}
        # A character that no text has breaks each special token's name in them, until the template is split.
        joined = "".join(texts.values())
        mark = next(mark for mark in map(chr, itertools.count(_PRIVATE_USE)) if mark not in joined)
        texts = {key: self._special.sub(lambda found: mark.join(found[0]), text) for key, text in texts.items()}
        if self._text is None:
            prompt, answer = self._render_chat(texts)
        else:
            opening, _, closing = self._text.partition("{output}")
            prompt = _FIELD.sub(lambda found: mark + texts[found[1]] + mark, opening)
            answer = texts["output"] + mark + closing
        ended = self._segments(answer, mark)
        last = max((at for at, segment in enumerate(ended) if isinstance(segment, tuple)), default=None)
        if last is None:
            ended.append((self._codec.tokenizer.detokenize([self._codec.tokenizer.eod]),))
        return self._segments(prompt, mark), ended if last is None else ended[: last + 1]

    def _segments(self, text: str, mark: str) -> list[Segment]:
        parts = (part.replace(mark, "") for part in self._special.split(text))
        return [(part,) if at % 2 else part for at, part in enumerate(parts) if part]

    def _render_chat(self, texts: Mapping[str, str]) -> tuple[str, str]:
        messages = [{"role": "system", "content": texts["system"]}] if texts["system"] else []
        messages.append({"role": "user", "content": texts["instruction"]})
        prompt = self._chat(messages, True)
        whole = self._chat([*messages, {"role": "assistant", "content": texts["output"]}], False)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        if whole.startswith(prompt.rstrip()):  # DeepSeek-Coder's ends its prompt with more white space
            return prompt, whole[len(prompt.rstrip()) :].removeprefix("\n")
        raise FIMError(
            f"The chat template of {self._codec.tokenizer.name} writes a prompt that its full conversation does not "
            "start with, so the answer cannot be told apart. Give a template of your own."
        )

    def _deepseek_system(self) -> str:
        """What the model's own chat template puts before the first instruction, if it is DeepSeek-Coder's."""
        if _DEEPSEEK_OPENING.strip() not in (self._chat_source or ""):
            return ""
        return self._special.sub("", self._chat([{"role": "user", "content": "a"}], True)).partition(_DEEPSEEK_OPENING)[
            0
        ]

    def _chat(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        from jinja2 import TemplateError

        try:
            return self._compiled.render(messages=messages, add_generation_prompt=add_generation_prompt)
        except TemplateError as error:
            raise FIMError(
                f"The chat template of {self._codec.tokenizer.name} fails: {error}. Give a template of your own."
            ) from None

    @cached_property
    def _compiled(self) -> Any:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def raise_exception(message: str) -> None:
            raise TemplateError(message)

        tokenizer = self._codec.tokenizer
        given: dict[str, Any] = {"eos_token": tokenizer.detokenize([tokenizer.eod]), "raise_exception": raise_exception}
        given["bos_token"] = "" if tokenizer.bos is None else tokenizer.detokenize([tokenizer.bos])
        given["strftime_now"] = date(2025, 1, 1).strftime  # a row must have the same ids on any day
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return environment.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", self._chat_source or ""), given)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}


def markup_in(name: str, tokenizer: Tokenizer) -> list[str]:
    """What a template spells that should be special, even where the tokenizer does not mark it so."""
    return _LOOKS_SPECIAL.findall(
        {"deepseek": _DEEPSEEK, "chat": _chat_source(settings_of(tokenizer))}.get(name, name) or ""
    )


def _chat_source(settings: Mapping[str, Any]) -> str | None:
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}
    return source.get("default") if isinstance(source, dict) else source
