"""Turns a task into a prompt, plainly or as an editor would, and a model's text into an answer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from nemo_fim.errors import FIMError
from nemo_fim.evaluation.answers import Answer
from nemo_fim.evaluation.tasks import Infill
from nemo_fim.formats.editors import Editor
from nemo_fim.formats.presets import FILE_HEADER_TOKENS
from nemo_fim.formats.prompt import Prompt, make_prompt
from nemo_fim.formats.requests import Request, dropped_indent, request_prompt, until_editor_stops
from nemo_fim.formats.settings import Settings
from nemo_fim.tokenizer.adapter import Tokenizer


class NoRoom(FIMError):
    """Not even an empty prompt fits the limit."""


class TaskPrompt(NamedTuple):
    task: Infill
    prompt: Prompt
    shortened: bool
    snippets: int
    """How many of the task's were written."""


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    settings: Settings
    layout: str | None
    editor: Editor | None

    def prompt(self, task: Infill, most_tokens: int | None = None) -> TaskPrompt:
        try:
            return self._as_editor(task, self.editor, most_tokens) if self.editor else self._plain(task, most_tokens)
        except UnicodeEncodeError as error:
            raise FIMError(
                f"The task {task.task_id!a} holds {error.object[error.start]!a}, which is half of a character. "
                "Mend or delete its row."
            ) from None

    def _as_editor(self, task: Infill, editor: Editor, most_tokens: int | None) -> TaskPrompt:
        arguments = (self.tokenizer, _request(task), editor, self.settings, self.layout)
        try:
            made = request_prompt(*arguments, most_tokens)
        except FIMError:
            request_prompt(*arguments)  # raises again if the limit was not the cause
            raise NoRoom from None
        return TaskPrompt(task, made.prompt, made.shortened, len(made.snippets))

    def answer(self, sent: TaskPrompt, text: str, stopped: bool) -> Answer:
        """`text` ends before the first stop token."""
        if self.editor:
            request = _request(sent.task)
            text, was_cut = until_editor_stops(text, request, self.editor, self.settings)
            text, stopped = text.removeprefix(dropped_indent(request, self.editor)), stopped or was_cut
        answer: dict[str, Any] = {"completion": text, "stopped": stopped}
        return answer | {"snippets": sent.snippets} if sent.task.context else answer

    def _plain(self, task: Infill, most_tokens: int | None) -> TaskPrompt:
        """Too long a task loses its snippets, the worst first, then the start of its prefix and its suffix's end."""
        sent, prompt = task, self._whole(task)
        while most_tokens is not None and len(prompt.ids) > most_tokens:
            if sent.context:
                sent = sent._replace(context=sent.context[:-1])
            elif len(sent.prompt) > len(sent.suffix):
                sent = sent._replace(prompt=sent.prompt[len(sent.prompt) // 8 + 1 :])
            elif sent.suffix:
                sent = sent._replace(suffix=sent.suffix[: len(sent.suffix) * 7 // 8])
            else:
                raise NoRoom
            prompt = self._whole(sent)
        return TaskPrompt(task, prompt, sent != task, len(sent.context))

    def _whole(self, task: Infill) -> Prompt:
        lacks_header = self.settings.format.file_header and None in map(self.tokenizer.token_id, FILE_HEADER_TOKENS)
        files: dict[str, str] = {}
        for path, text in task.context:
            name = "" if lacks_header else path or ""
            files[name] = f"{text.rstrip()}\n\n{files[name]}" if name in files else text
        path, repository = (None, None) if lacks_header else (task.path, task.repository)
        best_last = dict(reversed(files.items()))
        arguments = (self.tokenizer, task.prompt, task.suffix, self.settings, self.layout)
        return make_prompt(*arguments, path=path, repository=repository, files=best_last)


def _request(task: Infill) -> Request:
    return Request(task.prompt, task.suffix, task.path, task.language, task.context, task.repository)
