"""A server with OpenAI's completions API, such as vLLM's."""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Sequence
from typing import Any

from nemo_fim.errors import FIMError
from nemo_fim.evaluation.answers import Answer, Generation, until_stop
from nemo_fim.evaluation.tasks import Choice, Infill
from nemo_fim.files.network import redacted, retried
from nemo_fim.formats.presets import FORMATS, required_tokens
from nemo_fim.formats.prompt import build_prompt
from nemo_fim.formats.resolver import resolve
from nemo_fim.tokenizer.loading import BUILT_IN, load_tokenizer
from nemo_fim.tokenizer.saving import with_special_tokens

_RETRIES, _TIMEOUT_SECONDS = 5, 600
_MOST_STOPS = 4
"""OpenAI's limit. The others are cut off here."""


class Endpoint:
    """With a tokenizer, prompts go as ids, which is exact. Without one they go as text, and the server adds any BOS."""

    can_change_unseen = True

    def __init__(self, url: str, generation: Generation) -> None:
        base = url.rstrip("/").removesuffix("/completions")
        self._url = (
            f"{base}/completions" if base.count("/") > 2 or url.endswith("/completions") else f"{base}/v1/completions"
        )
        self._generation = generation
        self.identity: object = (self._url, generation)
        self._tokenizer = load_tokenizer(generation.tokenizer or BUILT_IN)
        self._block: dict[str, Any] | None = None
        if generation.tokenizer is None:
            format = generation.format or "starcoder"
            self._tokenizer, _ = with_special_tokens(self._tokenizer, required_tokens(FORMATS[format]))
            self._block = {"format": {"base": format, "bos": False}}

    def complete(self, tasks: Sequence[Infill]) -> list[Answer]:
        generation = self._generation
        block = self._block or resolve(generation.format, self._tokenizer)
        prompts = [
            build_prompt(self._tokenizer, task.prompt, task.suffix, fim=block, layout=generation.layout)
            for task in tasks
        ]
        sent = [prompt.ids if generation.tokenizer else prompt.text for prompt in prompts]
        choices = self._post(sent, max_tokens=generation.max_new_tokens, stop=prompts[0].stop[:_MOST_STOPS])
        answers = []
        for task, choice in zip(tasks, choices, strict=True):
            text, has_stop = until_stop(choice["text"], task.canonical_solution)
            answers.append({"completion": text, "stopped": has_stop or choice.get("finish_reason") == "stop"})
        return answers

    def choose(self, tasks: Sequence[Choice]) -> list[Answer]:
        texts = [(task, f"{task.ctx} {ending}") for task in tasks for ending in task.endings]
        choices = self._post([text for _, text in texts], max_tokens=1, echo=True, logprobs=1)
        scores = []
        for (task, text), choice in zip(texts, choices, strict=True):
            given = choice.get("logprobs") or {}
            # Offsets count from a BOS that the server may spell out, so find where the prompt starts.
            shift = max("".join(given.get("tokens", ())).find(text), 0)
            pairs = zip(given.get("text_offset", ()), given.get("token_logprobs", ()), strict=False)
            own = [score for offset, score in pairs if len(task.ctx.rstrip()) <= offset - shift < len(text)]
            if not own or None in own:
                raise FIMError(
                    f"{redacted(self._url)} gave no log probabilities for the prompt. "
                    "HellaSwag needs echo and logprobs."
                )
            scores.append(sum(own))
        remaining = iter(scores)
        return [{"log_likelihoods": [next(remaining) for _ in task.endings]} for task in tasks]

    def _post(self, prompts: Sequence[Any], **options: Any) -> list[dict[str, Any]]:
        named = {"model": self._generation.served_name} if self._generation.served_name else {}
        body = json.dumps(
            {**named, "prompt": prompts if len(prompts) > 1 else prompts[0], "temperature": 0, **options}
        ).encode()
        request = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
        if key := os.environ.get("OPENAI_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")

        def send() -> bytes:
            try:
                with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                    return response.read()
            except urllib.error.HTTPError as error:
                if error.code in (408, 429) or error.code >= 500:
                    raise
                advice = "Set OPENAI_API_KEY." if error.code in (401, 403) else "Check the address and --served-name."
                said = "" if error.code in (401, 403) else f" {error.read(300).decode(errors='replace')!r}"
                raise FIMError(f"{redacted(self._url)} answered HTTP {error.code}{said}. {advice}") from None

        content = retried(self._url, _RETRIES, send)
        try:
            choices = sorted(json.loads(content)["choices"], key=lambda choice: choice.get("index", 0))
            if len(choices) == len(prompts) and all(isinstance(choice["text"], str) for choice in choices):
                return choices
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise FIMError(
            f"{redacted(self._url)} did not answer with one choice for each of {len(prompts)} prompts: "
            f"{content[:200]!r}. If it takes one prompt at a time, set --batch-size 1."
        )
