"""Estimate the memory and time of a run, and find the layouts that fit."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

from nemo_fim.cli.arguments import within
from nemo_fim.cli.train import path_override
from nemo_fim.errors import FIMError, require
from nemo_fim.planning.hardware import GPUS

_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_LAYOUTS_SHOWN = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="CONFIG", help="a recipe's name, a NeMo YAML, or a folder that import wrote")
    add("overrides", nargs="*", metavar="OVERRIDE", help="Hydra overrides, as for train, or a prepared folder")
    add("--gpu", type=str.lower, choices=GPUS, default="a100-80gb", help="default: %(default)s")
    add("--gpus", type=within(int, 1, 1 << 17), default=8, metavar="N", help="default: %(default)s")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--data", type=Path, metavar="DIR", help="a prepared folder; the same as +data=DIR")
    add("--tokens", type=_token_count, metavar="N", help="the size of the corpus instead, such as 100M or 2e9")


def run(given: argparse.Namespace) -> dict[str, Any]:
    require("hydra", "nemo", "plan")
    from nemo_fim.hosts.nemo.composing import compose_job
    from nemo_fim.hosts.nemo.plan import plan_job

    overrides = [path_override("+data", Path(item)) if Path(item).is_dir() else item for item in given.overrides]
    overrides += [path_override("+data", given.data)] if given.data else []
    if given.tokens and any(item.lstrip("+").startswith("data=") for item in overrides):
        raise FIMError("--tokens stands in for a prepared folder. Give one of the two.")
    if given.tokens and not any(item.lstrip("+").startswith(("epochs=", "trainer.max_steps=")) for item in overrides):
        overrides.append("++epochs=1")
    return plan_job(compose_job(given.target, overrides, given.tokens), given.gpu, given.gpus, given.tokens)


def describe(report: dict[str, Any]) -> str:
    hardware = f"{report['gpus']} × {report['gpu']}"
    epochs = f", {report['epochs']:,.2f} epochs" if report["epochs"] else ""
    lines = [
        f"{report['parameters']:,} parameters",
        f"{report['steps']:,} steps, {report['tokens']:,} tokens{epochs}",
        "",
    ]
    if report["problem"]:
        lines.append(f"The config's own layout is not possible: {report['problem']}.")
    if shown := report["configured"] or next(iter(report["layouts"]), report["smallest"]):
        title = "As configured" if report["configured"] else "Instead"
        verdict = "fits" if shown["fits"] else "does not fit"
        lines.append(f"{title}, {_name(shown)} {verdict} {hardware}, and takes {_hours(shown)}. On the fullest GPU:")
        lines += _sizes(shown["memory"])
        lines += ["In host memory, on the fullest node during a save:", *_sizes(shown["host_memory"])]
    if report["layouts"]:
        lines += ["", "Layouts that fit, the quickest first:"]
    else:
        lines += ["", f"No layout fits {hardware}. Use more GPUs or a shorter length, or `nemo-fim lora`."]
    for layout in report["layouts"][:_LAYOUTS_SHOWN]:
        on_gpu, on_host = (layout[kind]["total"] / 1e9 for kind in ("memory", "host_memory"))
        lines.append(f"  {_name(layout)}: {on_gpu:.0f} GB a GPU, {on_host:.0f} GB of host memory, {_hours(layout)}")
        lines.append(f"    {' '.join(layout['overrides'])}")
    return "\n".join(
        [
            *lines,
            "",
            "Parameters and steps are exact. Memory and time are estimates that no GPU run has checked. They assume",
            "30% to 60% of the GPU's peak, a fast interconnect, and 3 GB plus a tenth of the memory as overhead.",
        ]
    )


def _sizes(memory: dict[str, int]) -> list[str]:
    return [f"  {kind:<12}{size / 1e9:>7.1f} GB" for kind, size in memory.items()]


def _name(layout: dict[str, Any]) -> str:
    return "TP {tensor} × PP {pipeline} × DP {data} with micro-batch {micro_batch}".format(**layout)


def _hours(layout: dict[str, Any]) -> str:
    low, high = layout["hours"]
    factor, unit = (60, "minutes") if high < 2 else (1, "hours") if high < 100 else (1 / 24, "days")
    return f"{low * factor:,.1f} to {high * factor:,.1f} {unit}"


def _token_count(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?)([kmbt]?)", re.sub("[,_]", "", text.lower()))
    if not found or not 1 <= (count := float(found[1]) * _SUFFIXES[found[2]]) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a count such as 100M or 2e9, not {text}")
    return round(count)
