"""Tokens per second of FIMStream beside the usual `datasets` recipe, and its memory."""

import argparse
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from memory import peak_megabytes
from real_code import python_files, save_tokenizer

from nemo_fim import FIMStream

LENGTH = 2048


def usual_recipe(path: Path, tokenizer_folder: Path) -> Iterable[Any]:
    import datasets
    from transformers import AutoTokenizer

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)

    def tokenize_and_pack(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        encoded = tokenizer(batch["content"], return_attention_mask=False, verbose=False)["input_ids"]
        ids = list(itertools.chain.from_iterable([*each, tokenizer.eos_token_id] for each in encoded))
        return {"input_ids": [ids[start : start + LENGTH] for start in range(0, len(ids) - LENGTH + 1, LENGTH)]}

    rows = datasets.load_dataset("json", data_files=str(path), split="train", streaming=True)
    return rows.map(tokenize_and_pack, batched=True, remove_columns=["content"])


def tokens_per_second(samples: Iterable[Any]) -> tuple[float, float]:
    """By the clock, and by the CPU time of all threads."""
    started, started_cpu = time.perf_counter(), time.process_time()
    tokens = sum(len(sample["input_ids"]) for sample in samples)
    return tokens / (time.perf_counter() - started), tokens / (time.process_time() - started_cpu)


def write_rows(path: Path, megabytes: float) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"content": text}) + "\n" for text in python_files(megabytes))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=20, help="the smaller source; the larger is ten times it")
    parser.add_argument("--only-speed", action="store_true", help="leave out the larger source")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        tokenizer, small = (
            save_tokenizer(Path(name, "tokenizer")),
            write_rows(Path(name, "small.jsonl"), options.megabytes),
        )
        streams = {
            "datasets, no FIM": usual_recipe(small, tokenizer),
            "FIMStream, rate 0.5": FIMStream(small, tokenizer=tokenizer, fim="starcoder", sequence_length=LENGTH),
            "FIMStream, no FIM": FIMStream(small, tokenizer=tokenizer, fim=None, sequence_length=LENGTH),
        }
        speeds = {title: tokens_per_second(samples) for title, samples in streams.items()}
        usual = speeds["datasets, no FIM"]
        print("| | Tokens a second | Ratio | Ratio in CPU time |\n|---|---|---|---|")
        for title, (clock, cpu) in speeds.items():
            print(f"| {title} | {clock:,.0f} | {clock / usual[0]:.1f} | {cpu / usual[1]:.1f} |")
        if not options.only_speed:
            program = (
                "import sys, nemo_fim; sum(1 for _ in nemo_fim.NumpyFIMStream(sys.argv[1], tokenizer=sys.argv[2]))"
            )
            for path in (small, write_rows(Path(name, "large.jsonl"), 10 * options.megabytes)):
                peak = peak_megabytes(sys.executable, "-c", program, path, tokenizer)
                print(f"Peak memory on {path.stat().st_size / 1e6:.0f} MB: {peak:.0f} MB")


if __name__ == "__main__":
    main()
