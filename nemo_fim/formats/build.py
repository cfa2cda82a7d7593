"""`build_prompt`: the prompt that a program sends to a model, as training or an editor lays it out."""

import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from nemo_fim.formats.editor_files import load_editor
from nemo_fim.formats.headers import File
from nemo_fim.formats.prompt import Prompt, adapted_tokenizer, make_prompt
from nemo_fim.formats.requests import Request, request_prompt
from nemo_fim.formats.resolver import resolve
from nemo_fim.formats.settings import Settings
from nemo_fim.formats.vocabulary import fitting_formats
from nemo_fim.tokenizer.adapter import Tokenizer
from nemo_fim.tokenizer.notes import noted

logger = logging.getLogger(__name__)


def build_prompt(
    tokenizer: Any,
    prefix: str,
    suffix: str,
    *,
    fim: Any = None,
    layout: str | None = None,
    path: str | None = None,
    repository: str | None = None,
    files: Mapping[str, str] | None = None,
    editor: Any = None,
) -> Prompt:
    """The ids after which a model writes the middle, and the tokens that stop it.

    `fim` is a format's name or the `fim:` block of the training run. The default is the format noted in a tokenizer
    that nemo-fim saved, else StarCoder's if the vocabulary fits it, else the one that it fits. `layout` is "psm" or
    "spm"; the default is PSM where it was trained. `path` and `repository` go into the header, if the format has one.
    `files` maps the paths of other files to their text.

    With `editor`, a name or a YAML file, the prompt is the one that this editor sends: within its budgets, with `files`
    as its snippets, and with its stop texts at the end of `stop`.
    """
    adapted = adapted_tokenizer(tokenizer)
    if fim is None and not noted(adapted, "format") and _fits_starcoder(adapted):
        fim = "starcoder"
    settings = resolve(fim, adapted)
    _warn_if_text_misleads(settings, tokenizer)
    if editor is None:
        return make_prompt(tokenizer, prefix, suffix, settings, layout, path=path, repository=repository, files=files)
    request = Request(prefix, suffix, path, None, tuple(File(*item) for item in (files or {}).items()), repository)
    sent = request_prompt(tokenizer, request, load_editor(editor), settings, layout)
    return sent.prompt._replace(stop=[*sent.prompt.stop, *sent.text_stops])


def _fits_starcoder(tokenizer: Tokenizer) -> bool:
    fitting = fitting_formats(tokenizer)
    return "starcoder" in fitting and "mellum" not in fitting


@lru_cache(maxsize=4)
def _warn_if_text_misleads(settings: Settings, tokenizer: Any) -> None:
    """Once for each tokenizer and format."""
    adapted, prompt = adapted_tokenizer(tokenizer), make_prompt(tokenizer, "a", "z", settings)
    if adapted.tokenize(prompt.text) != prompt.ids:
        logger.warning(
            "With %s, a prompt's text does not encode back to the ids of training. Send prompt.ids, not prompt.text.",
            adapted.name,
        )
