"""The audit as one self-contained page."""

import secrets
from importlib.resources import files
from typing import Any

import jinja2

from nemo_fim.inspection.checks import SOURCE_ORDER
from nemo_fim.inspection.terminal import RATE_TITLES, verdict
from nemo_fim.inspection.views import visible


def render(report: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"visible": visible, "in_source_order": _in_source_order, "count": "{:,.0f}".format}
    environment.filters["percent"] = lambda share, digits=1: f"{share:.{digits}%}"
    template = environment.from_string((files("nemo_fim.inspection") / "page.html").read_text(encoding="utf-8"))
    return template.render(report, verdict=verdict(report), rate_titles=RATE_TITLES, nonce=secrets.token_urlsafe())


def _in_source_order(piece: dict[str, Any]) -> list[dict[str, Any]]:
    if piece["layout"] is None:
        return piece["stretches"]
    order = ("plain", *SOURCE_ORDER, "end")
    return sorted(
        (each for each in piece["stretches"] if each["role"] in order), key=lambda each: order.index(each["role"])
    )
