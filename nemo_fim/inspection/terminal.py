"""The audit as text. Labels tell the parts apart, so nothing is lost without colour."""

import sys
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from nemo_fim.inspection.reading import JOINED
from nemo_fim.terminal_text import visible

_STYLES = {
    "context": "yellow",
    "prefix": "blue",
    "suffix": "magenta",
    "middle": "bold green",
    JOINED: "cyan",
    "broken": "red",
}
_EDGE_LINES = 3
RATE_TITLES = {"rate": "Pieces transformed", "spm_rate": "Examples in SPM"}


def render(report: dict[str, Any], whole: bool) -> str:
    """Unless `whole`, only a few examples are shown, with their long parts shortened."""
    console = Console(force_terminal=sys.stdout.isatty(), soft_wrap=True, highlight=False)
    with console.capture() as captured:
        for line in (*_samples(report.get("shown", []), whole), *_summary(report)):
            console.print(line)
    return captured.get().rstrip("\n")


def verdict(report: dict[str, Any]) -> str:
    if report["ok"]:
        return f"No breach of the contract in {report['samples']:,} sample{'s' * (report['samples'] != 1)}"
    return f"The contract is breached in {len(report['breaches'])} way{'s' * (len(report['breaches']) > 1)}"


def _samples(samples: list[dict[str, Any]], whole: bool) -> Iterator[Text]:
    if not whole:
        firsts = ((sample, next((piece for piece in sample["pieces"] if piece["layout"]), None)) for sample in samples)
        samples = [
            sample | {"pieces": [piece], "sources": [piece["source"]], "padding": 0}
            for sample, piece in firsts
            if piece
        ][:2]
    for sample in samples:
        yield Text(
            f"Sample {sample['index']}, from {visible(', '.join(sample['sources']))}".replace("\n", "\\n"), "bold"
        )
        for piece in sample["pieces"]:
            for stretch in piece["stretches"]:
                yield from _stretch(stretch, whole)
        if sample["padding"]:
            yield Text(f"{'padding':>27} | {sample['padding']} tokens", "dim")
        yield Text()


def _stretch(stretch: dict[str, Any], whole: bool) -> Iterator[Text]:
    label = stretch["role"] + ("" if stretch["trained"] else ", no loss")
    style = _STYLES.get(stretch["role"], "") + ("" if stretch["trained"] else " dim")
    lines = visible(stretch["text"]).split("\n")
    if not whole and len(lines) > 2 * _EDGE_LINES + 1:
        lines[_EDGE_LINES:-_EDGE_LINES] = [f"[{len(lines) - 2 * _EDGE_LINES} lines]"]
    for number, line in enumerate(lines):
        yield Text.assemble(
            (f"{'' if number else label:>27} | ", "dim"), (line if whole else line[:160], style.strip())
        )


def _summary(report: dict[str, Any]) -> Iterator[Text]:
    if report["samples"]:
        for key, rate in report["rates"].items():
            low, high = rate["interval"]
            yield Text(
                f"{RATE_TITLES[key]}: {rate['measured']:.1%} of {rate['count']:,} "
                f"(95% interval {low:.1%} to {high:.1%}), configured {rate['configured']:.1%}"
            )
        layouts = report["layouts"] if any(report["layouts"].values()) or not report["editors"] else {}
        kinds = (*layouts.items(), *report["editors"].items(), *report["spans"].items())
        counts = ", ".join(f"{count:,} {visible(name)}" for name, count in kinds)
        yield Text(
            f"Examples: {report['examples']:,} ({counts}); {report['span_fallbacks']:,} fell back to a simpler span"
        )
        for key, title in (("middle_tokens", "Tokens in a middle"), ("trained_tokens", "Trained tokens in a sample")):
            if spread := report[key]:
                yield Text(f"{title}: median {spread['median']:,.0f}, from {spread['min']:,} to {spread['max']:,}")
        yield Text(f"Padding: {report['padding']:.2%} of tokens. Dropped to make room: {report['dropped']:.2%}.\n")
    yield Text(verdict(report) + ("." if report["ok"] else ":"), "bold green" if report["ok"] else "bold red")
    for breach in report["breaches"].values():
        where = f" See --index {breach['samples'][0]}." if breach["samples"] else ""
        count = f"{breach['count']:,} " if report["samples"] else ""
        yield Text(f"  {count}{visible(breach['meaning']).rstrip('.')}.{where}")
    if report.get("html"):
        yield Text(f"Wrote {report['html']}")
