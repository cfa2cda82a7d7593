"""CPU time per sample beside an earlier release's, which is taken from git. It also checks that the samples agree."""

import argparse
import gc
import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from dataset import FIM, LENGTHS, SHAPES, write_corpus
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from real_code import save_tokenizer

ROUNDS, ROUND = 150, 20


def import_release(commit: str, folder: Path) -> Any:
    """Under another name, so that both versions run in one process."""
    archive = subprocess.check_output(["git", "archive", commit, "nemo_fim"], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    for path in (folder / "nemo_fim").rename(folder / "released_fim").rglob("*.py"):
        path.write_text(path.read_text().replace("nemo_fim", "released_fim"))
    sys.path.append(str(folder))
    return importlib.import_module("released_fim")


def build(package: Any, prefix: str, length: int, tokenizer: Path) -> Any:
    fields = {"blend": ([prefix], None), "split": "1,0,0", "create_attention_mask": False, "random_seed": 1}
    config = package.GPTFIMDatasetConfig(
        FIM, tokenizer=package.load_tokenizer(tokenizer), sequence_length=length, **fields
    )
    return BlendedMegatronDatasetBuilder(package.GPTFIMDataset, [ROUNDS * ROUND, 0, 0], lambda: True, config).build()[0]


def microseconds(datasets: list[Any]) -> list[float]:
    """They take turns, and turns at going first, since the second finds the tokens in the processor's cache."""
    gc.collect()
    gc.freeze()
    totals = [0.0, 0.0]
    for turn in range(ROUNDS):
        served = []
        for number in (turn % 2, 1 - turn % 2):
            started = time.process_time()
            served.append([datasets[number][index]["tokens"] for index in range(turn * ROUND, (turn + 1) * ROUND)])
            totals[number] += time.process_time() - started
        assert all(ours.equal(theirs) for ours, theirs in zip(*served, strict=True))
    return [1e6 * total / (ROUNDS * ROUND) for total in totals]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    print(f"| Data | Length | {commit}, µs | Now, µs | Now ÷ then |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = save_tokenizer(Path(name))
        packages = (import_release(commit, folder), importlib.import_module("nemo_fim"))
        for shape, piece in SHAPES.items():
            prefix = write_corpus(folder / f"code{piece}", 20, piece, folder)
            for length in LENGTHS:
                then, now = microseconds([build(package, prefix, length, folder) for package in packages])
                print(f"| {shape} | {length:,} | {then:.0f} | {now:.0f} | {now / then:.2f} |")


if __name__ == "__main__":
    main()
