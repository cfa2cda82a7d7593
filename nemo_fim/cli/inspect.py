"""Show and audit the samples that training would read. Exits with 1 on a breach of the contract."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from nemo_fim.checkpoints.folders import imported_format
from nemo_fim.cli.arguments import within
from nemo_fim.cli.train import path_override
from nemo_fim.corpus.manifest import DATA_FILE, SPLITS
from nemo_fim.errors import FIMError, WrongTokenizer, require

_SHOWN = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="DIR_OR_YAML", help="a prepared, imported or run's folder, a NeMo YAML, or a recipe")
    add("overrides", nargs="*", metavar="OVERRIDE", help="Hydra overrides, as for train")
    add("--config-name", default="starcoder_tiny", metavar="NAME", help="the recipe for a folder; default: %(default)s")
    add("--split", choices=SPLITS, default="train")
    add("--dataset", choices=("nemo-fim", "nemo"), default="nemo-fim", help="nemo audits NeMo's own class instead")
    add("--html", type=Path, metavar="FILE", help="also write a self-contained page")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--samples", type=within(int, 1), default=1000, metavar="N", help="audit the first N; default: %(default)s")
    add("--index", type=within(int, 0), metavar="N", help="show this sample whole")
    add("--step", type=within(int, 0), metavar="N", help="show the batch of this global_step, counted from 0")


def run(given: argparse.Namespace) -> dict[str, Any]:
    require("hydra", "nemo", "inspect")
    if given.step is not None and given.split != "train":
        raise FIMError("--step is for the train split. Use --index with --split valid.")
    if given.html and not given.html.absolute().parent.is_dir():
        raise FIMError(f"--html: the folder {given.html.parent} does not exist. Make it, or choose another file.")
    try:
        report = _audit(given)
    except WrongTokenizer as error:
        report = {
            "ok": False,
            "samples": 0,
            "breaches": {"other_tokenizer": {"count": 1, "meaning": str(error), "samples": []}},
        }
    report |= {key: getattr(given, key) for key in ("target", "split", "dataset", "index", "step")}
    if given.html:
        from nemo_fim.inspection import page

        try:
            given.html.write_text(page.render(report), encoding="utf-8")
        except OSError as error:
            raise FIMError(f"--html: {given.html} cannot be written: {error.strerror}.") from None
    return report | {"html": given.html and str(given.html)}


def describe(report: dict[str, Any]) -> str:
    from nemo_fim.inspection import terminal

    return terminal.render(report, whole=report["index"] is not None or report["step"] is not None)


def _audit(given: argparse.Namespace) -> dict[str, Any]:
    from omegaconf.errors import OmegaConfBaseException

    try:
        config = _load_job(given)
        with tempfile.TemporaryDirectory() as scratch:
            return _audit_job(config, given, scratch)
    except OmegaConfBaseException as error:
        raise FIMError(f"{given.target}: {error}") from None


def _load_job(given: argparse.Namespace) -> Any:
    from nemo_fim.hosts.nemo.composing import load_job

    target = Path(given.target)
    if (target / "checkpoints").is_dir():
        from nemo_fim.hosts.nemo.reading import load_run

        if given.step is None or given.overrides:
            raise FIMError(f"{target} is a run's folder. Give it --step and no overrides, or name the job's config.")
        if run := load_run(target):
            return run
        raise FIMError(f"{target} has no whole checkpoint yet. Name the job's config instead.")
    is_data_file = target.name == DATA_FILE and target.with_name("manifest.json").is_file()
    if is_data_file or (target.is_dir() and not imported_format(given.target)):
        return load_job(given.config_name, [path_override("+data", target), *given.overrides])
    return load_job(given.target, given.overrides)


def _audit_job(config: Any, given: argparse.Namespace, scratch: str) -> dict[str, Any]:
    from nemo_fim.hosts.nemo import reading
    from nemo_fim.inspection.audit import Audit

    if given.step is not None:
        ours, chosen = reading.build_step(config, given.step, scratch)
    else:
        ours = reading.build_split(config, SPLITS.index(given.split), scratch)
        if (given.index or 0) >= len(ours):
            raise FIMError(f"--index must be below {len(ours):,}, the size of the {given.split} split.")
        chosen = range(min(given.samples, len(ours))) if given.index is None else range(given.index, given.index + 1)
    audited = reading.with_nemos_class(ours, config.model, scratch) if given.dataset == "nemo" else ours
    return Audit(ours, audited).run(chosen, _SHOWN if given.step is None else len(chosen))
