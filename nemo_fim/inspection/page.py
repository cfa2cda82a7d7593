"""The audit as one self-contained page."""

import secrets
from importlib.resources import files
from typing import Any

import jinja2

from nemo_fim.inspection.checks import SOURCE_ORDER
from nemo_fim.inspection.terminal import RATE_TITLES, verdict
from nemo_fim.terminal_text import visible

_EDGE_LINES = 3


def render(report: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"visible": visible, "in_source_order": _in_source_order, "count": "{:,.0f}".format}
    environment.filters["folded"] = _folded
    environment.filters["percent"] = lambda share, digits=1: f"{share:.{digits}%}"
    template = environment.from_string((files("nemo_fim.inspection") / "page.html").read_text(encoding="utf-8"))
    return template.render(report, verdict=verdict(report), rate_titles=RATE_TITLES, nonce=secrets.token_urlsafe())


def _folded(text: str) -> tuple[str, str, str]:
    """A long part's first lines, the ones to hide, and its last: the cuts are what a reader has come to see."""
    lines = text.split("\n")
    if len(lines) <= 3 * _EDGE_LINES:
        return text, "", ""
    head, hidden, tail = lines[:_EDGE_LINES], lines[_EDGE_LINES:-_EDGE_LINES], lines[-_EDGE_LINES:]
    return "\n".join([*head, ""]), "\n".join(hidden), "\n".join(["", *tail])


def _in_source_order(piece: dict[str, Any]) -> list[dict[str, Any]]:
    if piece["layout"] is None:
        return piece["stretches"]
    order = ("plain", "context", *SOURCE_ORDER, "end")
    return sorted(
        (each for each in piece["stretches"] if each["role"] in order), key=lambda each: order.index(each["role"])
    )
