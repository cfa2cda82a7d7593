"""Asks a server for greedy completions, in the way that it needs: llama.cpp, vLLM, TGI, Ollama, or OpenAI's API."""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Sequence
from typing import Any, NamedTuple

from nemo_fim.errors import FIMError
from nemo_fim.files.network import redacted, retried

_RETRIES, _TIMEOUT_SECONDS = 5, 600
_MOST_STOPS = 4
"""OpenAI's limit, and TGI's default. The caller cuts a completion at the others."""


class Stops(NamedTuple):
    names: list[str]
    ids: list[int]
    """Empty without the model's tokenizer."""


class Refused(FIMError):
    """The server answered with a status that another try will not change."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """OpenAI's completions API, with the further options that llama.cpp and vLLM need."""

    name = "openai"
    takes_ids = True

    def __init__(self, url: str, model: str | None, batch_size: int | None = None) -> None:
        self.url, self._model, self._batch_size = url, model, batch_size
        self._takes_further_options = True

    def complete(self, prompts: Sequence[Any], stops: Stops, max_tokens: int) -> list[tuple[str, bool]]:
        """Each prompt's completion, and whether it ended by itself."""
        options = {"max_tokens": max_tokens, "stop": stops.names[:_MOST_STOPS]}
        try:
            choices = self.choices(prompts, **options, **self._further_options(stops))
        except Refused as error:
            if not self._takes_further_options or error.status not in (400, 422):
                raise
            choices = self.choices(prompts, **options)  # a strict server refuses an option that it does not know
            self._takes_further_options = False
        return [(choice["text"], choice.get("finish_reason") in ("stop", "stop_sequence")) for choice in choices]

    def _further_options(self, stops: Stops) -> dict[str, Any]:
        """Both servers drop special tokens before they look for a stop, and may take a penalty from the model's files.

        Each ignores the other's options. They go to any server, since a proxy may hide what is behind it.
        """
        for_llama_cpp = {"preserved_tokens": stops.names, "repeat_penalty": 1.0}
        for_vllm = {"skip_special_tokens": False, "stop_token_ids": stops.ids, "repetition_penalty": 1.0}
        return for_llama_cpp | for_vllm if self._takes_further_options else {}

    def choices(self, prompts: Sequence[Any], **options: Any) -> list[dict[str, Any]]:
        size = self._batch_size or len(prompts)
        batches = (prompts[start : start + size] for start in range(0, len(prompts), size))
        return [choice for batch in batches for choice in self._ask(batch, options)]

    def _ask(self, prompts: Sequence[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        named = {"model": self._model} if self._model else {}
        body = {**named, "prompt": prompts if len(prompts) > 1 else prompts[0], "temperature": 0, **options}
        content = _request(self.url, body)
        try:
            answer = json.loads(content)
            replies = answer if isinstance(answer, list) else [answer]  # llama.cpp gives a reply for each prompt
            choices = [choice for reply in replies for choice in reply["choices"]]
            if len(choices) == len(prompts) and all(isinstance(choice["text"], str) for choice in choices):
                return sorted(choices, key=lambda choice: choice.get("index", 0))
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise FIMError(
            f"{redacted(self.url)} did not answer with one choice for each of {len(prompts)} prompts: "
            f"{content[:200]!r}. If it takes one prompt at a time, set --batch-size 1."
        )


class TGI(Server):
    name = "tgi"
    takes_ids = False


class Ollama(Server):
    """Its own API, since its OpenAI-style one wraps each prompt in the model's template."""

    name = "ollama"
    takes_ids = False

    def complete(self, prompts: Sequence[Any], stops: Stops, max_tokens: int) -> list[tuple[str, bool]]:
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": max_tokens, "stop": stops.names}
        body = {"model": self._model, "raw": True, "stream": False, "options": options}
        replies = [_as_object(_request(self.url, body | {"prompt": prompt})) for prompt in prompts]
        if not all(isinstance(reply.get("response"), str) for reply in replies):
            raise FIMError(f"{redacted(self.url)} did not answer with a completion. Look at Ollama's log.")
        return [(reply["response"], reply.get("done_reason") == "stop") for reply in replies]

    def choices(self, prompts: Sequence[Any], **options: Any) -> list[dict[str, Any]]:
        raise FIMError(
            "Ollama gives no log probabilities for a prompt, which HellaSwag needs. Score the model's folder."
        )


def connect(url: str, model: str | None) -> Server:
    """`url` is the server's root, its /v1, or the whole address of its completions."""
    base = url.rstrip("/").removesuffix("/completions")
    is_root = base.count("/") == 2 and not url.rstrip("/").endswith("/completions")
    completions, root = f"{base}/v1/completions" if is_root else f"{base}/completions", base.removesuffix("/v1")
    if isinstance(most := _look_at(f"{root}/info").get("max_client_batch_size"), int):
        return TGI(completions, model, most)
    if isinstance(listed := _look_at(f"{root}/api/tags").get("models"), list) and _is_ollama(root):
        names = [each.get("name") for each in listed]
        if model is None and len(names) != 1:
            raise FIMError(f"{redacted(url)} is Ollama, and has the models {names!a}. Name one with --served-name.")
        return Ollama(f"{root}/api/generate", model or names[0])
    return Server(completions, model)


def _is_ollama(root: str) -> bool:
    """llama.cpp imitates Ollama's list of models, but not this."""
    return "version" in _look_at(f"{root}/api/version")


def _look_at(url: str) -> dict[str, Any]:
    """Empty if the server has no such page."""
    try:
        return _as_object(_request(url, None))
    except Refused:
        return {}


def _as_object(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError):
        return {}


def _request(url: str, body: dict[str, Any] | None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    if key := os.environ.get("OPENAI_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")

    def send() -> bytes:
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            may_pass = error.code in (408, 429, 503) or (error.code >= 500 and body is not None)
            if may_pass:
                raise
            advice = "Set OPENAI_API_KEY." if error.code in (401, 403) else "Check the address and --served-name."
            said = "" if error.code in (401, 403) else f" {error.read(300).decode(errors='replace')!r}"
            raise Refused(f"{redacted(url)} answered HTTP {error.code}{said}. {advice}", error.code) from None

    return retried(url, _RETRIES, send)
