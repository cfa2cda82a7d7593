"""A model behind a server."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from nemo_fim.errors import FIMError
from nemo_fim.evaluation.answers import Answer, Generation, until_stop
from nemo_fim.evaluation.servers import Stops, connect
from nemo_fim.evaluation.tasks import Choice, Infill
from nemo_fim.files.network import redacted
from nemo_fim.formats.presets import FORMATS, required_tokens
from nemo_fim.formats.prompt import make_prompt
from nemo_fim.formats.resolver import resolve, resolve_for_model
from nemo_fim.formats.settings import Settings
from nemo_fim.tokenizer.adapter import Tokenizer, opens_with_bos
from nemo_fim.tokenizer.loading import BUILT_IN, load_tokenizer
from nemo_fim.tokenizer.saving import with_special_tokens

logger = logging.getLogger(__name__)

_USUAL_EOD = {"deepseek": "<｜end▁of▁sentence｜>", "granite": "<|end_of_text|>"}
"""For formats that leave it to the tokenizer. "</s>" and "<eos>" can be code, and a server stops at its EOS anyway."""

_WITH_DUMMY_SPACE = ("codellama", "codestral")


class Endpoint:
    """With a tokenizer, prompts go as ids if the server takes them. Otherwise they go as text, and it adds any BOS."""

    can_change_unseen = True

    def __init__(self, url: str, generation: Generation) -> None:
        self._generation, self._server = generation, connect(url, generation.served_name)
        self._sends_ids = generation.tokenizer is not None and self._server.takes_ids
        self.identity: object = (self._server.url, generation)

    def describe(self, is_infilling: bool) -> dict[str, Any]:
        if not is_infilling:
            return {}
        if (name := self._format[2]) in _WITH_DUMMY_SPACE and not self._sends_ids:
            logger.warning(
                "A server puts spaces into a %s prompt that is sent as text, so scores may be too low. "
                "With --tokenizer, llama.cpp and vLLM get the exact ids.",
                name,
            )
        return {"format": name}

    @cached_property
    def _format(self) -> tuple[Tokenizer, Settings, str]:
        """Without the model's tokenizer, one with a token for each byte spells the prompts."""
        generation = self._generation
        if generation.tokenizer is not None:
            tokenizer = load_tokenizer(generation.tokenizer)
            return tokenizer, *resolve_for_model(generation.format, tokenizer, generation.tasks_format)
        if (name := generation.format or generation.tasks_format) is None:
            logger.warning("Prompts go in the starcoder format. For another model, give --format or --tokenizer.")
            name = "starcoder"
        tokenizer, _added = with_special_tokens(load_tokenizer(BUILT_IN), required_tokens(FORMATS[name]))
        return tokenizer, resolve({"format": {"base": name, "bos": False}}, tokenizer), name

    def complete(self, tasks: Sequence[Infill]) -> list[Answer]:
        (tokenizer, settings, name), generation = self._format, self._generation
        prompts = [make_prompt(tokenizer, task.prompt, task.suffix, settings, generation.layout) for task in tasks]
        stops = Stops(prompts[0].stop, prompts[0].stop_ids) if generation.tokenizer else Stops(_stop_names(name), [])
        bos_tokens = int(settings.format.bos and opens_with_bos(tokenizer))
        sent = [each.ids if self._sends_ids else tokenizer.detokenize(each.ids[bos_tokens:]) for each in prompts]
        completions = self._server.complete(sent, stops, generation.max_new_tokens)
        answers = []
        for task, (completion, stopped) in zip(tasks, completions, strict=True):
            text, has_stop = until_stop(completion, task.canonical_solution, stops.names)
            answers.append({"completion": text, "stopped": has_stop or stopped})
        return answers

    def choose(self, tasks: Sequence[Choice]) -> list[Answer]:
        texts = [(task, f"{task.ctx} {ending}") for task in tasks for ending in task.endings]
        choices = self._server.choices([text for _, text in texts], max_tokens=1, echo=True, logprobs=1)
        scores = []
        for (task, text), choice in zip(texts, choices, strict=True):
            given = choice.get("logprobs") or {}
            # Offsets count from a BOS that the server may spell out, so find where the prompt starts.
            shift = max("".join(given.get("tokens", ())).find(text), 0)
            pairs = zip(given.get("text_offset", ()), given.get("token_logprobs", ()), strict=False)
            own = [score for offset, score in pairs if len(task.ctx.rstrip()) <= offset - shift < len(text)]
            if not own or None in own:
                raise FIMError(
                    f"{redacted(self._server.url)} gave no log probabilities for the prompt. "
                    "HellaSwag needs echo and logprobs."
                )
            scores.append(sum(own))
        remaining = iter(scores)
        return [{"log_likelihoods": [next(remaining) for _ in task.endings]} for task in tasks]


def _stop_names(name: str) -> list[str]:
    """A format's own tokens, the ends of a middle first."""
    format = FORMATS[name]
    ends = (format.end, format.eod or _USUAL_EOD.get(name), format.file_separator, format.pad)
    return list(dict.fromkeys(filter(None, (*ends, *required_tokens(format)))))
