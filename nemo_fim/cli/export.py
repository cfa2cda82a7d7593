"""Write a NeMo checkpoint, or a LoRA adapter merged into its base, as a Hugging Face model."""

import argparse
from pathlib import Path
from typing import Any

from nemo_fim.checkpoints.folders import ADAPTER_FILE, check_unused, find_checkpoint
from nemo_fim.errors import FIMError, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        metavar="DIR_OR_CHECKPOINT",
        help="a checkpoint, a .nemo file, an adapter, or a run's folder for its latest",
    )
    add("--out", required=True, type=Path, metavar="DIR")
    add("--tokenizer", help="default: the one that the checkpoint names")


def run(given: argparse.Namespace) -> dict[str, Any]:
    check_unused(given.out)
    if Path(given.checkpoint, ADAPTER_FILE).is_file():
        require("peft", "lora", "An adapter")
        from nemo_fim.checkpoints.loading import save_merged

        model = save_merged(given.checkpoint, given.tokenizer, given.out)
        return _report(given.checkpoint, model.config, model.num_parameters(), given.out)
    if (path := find_checkpoint(given.checkpoint)) is None:
        raise FIMError(
            f"{given.checkpoint} holds no finished NeMo checkpoint. Name a .nemo file, a folder that `nemo-fim import` "
            "wrote, a run's folder, or one of its checkpoints."
        )
    require("transformers", "nemo", "export")
    from nemo_fim.checkpoints.exporting import NemoCheckpoint

    checkpoint = NemoCheckpoint(path, given.tokenizer)
    return _report(str(path), checkpoint.config, checkpoint.save(given.out), given.out)


def _report(checkpoint: str, config: Any, parameters: int, out: Path) -> dict[str, Any]:
    return {"checkpoint": checkpoint, "model_type": config.model_type, "parameters": parameters, "out": str(out)}


def describe(report: dict[str, Any]) -> str:
    return (
        f"Exported {report['checkpoint']}\nto {report['out']}: a {report['model_type']} model of "
        f"{report['parameters']:,} parameters, with its tokenizer."
    )
