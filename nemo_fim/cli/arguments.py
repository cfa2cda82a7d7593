"""Arguments that commands share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nemo_fim.corpus.sources.decoding import decode
from nemo_fim.errors import FIMError


def within(kind: type, lowest: float, highest: float = float("inf")) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not lowest <= (value := kind(text)) <= highest:
            wanted = f"at least {lowest}" if highest == float("inf") else f"from {lowest} to {highest}"
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")
        return value

    return number


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 16)


def add_template_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("instruction rows").add_argument
    add("--template", help="deepseek (the default), chat, or text or a file with {instruction} and {output}")
    add("--system", metavar="TEXT", help="the system text; default: the chat template's")
    add("--long-rows", choices=("skip", "truncate"), default="skip", help="default: %(default)s")


def template_options(given: argparse.Namespace) -> dict[str, Any]:
    template = given.template or "deepseek"
    if template not in ("deepseek", "chat") and os.path.isfile(template):
        decoded = decode(Path(template).read_bytes())
        if decoded is None:
            raise FIMError(f"--template: {template} is not UTF-8. Save it as UTF-8.")
        # An editor's line endings and closing newline are no part of the template.
        template = decoded[0].replace("\r\n", "\n")
        template = template.rstrip("\n") if "{output}" in template else template
    return {"template": template, "system": given.system, "long_rows": given.long_rows}
