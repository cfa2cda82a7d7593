"""The report as one self-contained page."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from nemo_fim.evaluation import verdict
from nemo_fim.evaluation.examples import Section
from nemo_fim.evaluation.scores import TITLES
from nemo_fim.terminal_text import visible


def render(report: dict[str, Any], sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,  # a macro's Markup is done already
    )
    environment.filters |= {
        "count": "{:,}".format,
        "percent": "{:.1%}".format,
        "points": lambda change: f"{100 * change:+.1f}",
    }
    template = environment.from_string((files("nemo_fim.evaluation") / "page.html").read_text(encoding="utf-8"))
    headline, reasons = _conclusion(report)
    return template.render(
        report=report,
        baseline=report.get("baseline"),
        headline=headline,
        reasons=reasons,
        cautions=verdict.cautions(report),
        provenance=verdict.provenance(report),
        sections=sections,
        titles=TITLES,
    )


def _conclusion(report: dict[str, Any]) -> tuple[str, list[str]]:
    if "verdict" in report:
        return verdict.HEADLINES[report["verdict"]], verdict.reasons(report)
    if (name := verdict.deciding_score(report)) is None:
        return "No task has code in its middle", []
    advice = "There is no baseline, so this does not show whether the model has improved. Give --baseline to compare."
    return f"{TITLES[name]}: {report[name]:.1%}", [advice]
