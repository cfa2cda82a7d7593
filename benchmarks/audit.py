"""Audits our class and NeMo's on Python's standard library, and times `inspect`. docs/benchmarks.md has the method."""

import io
import json
import sysconfig
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from real_code import TOKENIZER

from nemo_fim.cli.main import main as nemo_fim


def run(*arguments: str) -> tuple[dict[str, Any], float]:
    started = time.perf_counter()
    with redirect_stdout(output := io.StringIO()):
        nemo_fim([*arguments, "--json"])
    return json.loads(output.getvalue()), time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        data = str(Path(name, "data"))
        run("prepare", f"{sysconfig.get_path('stdlib')}/*.py", "--tokenizer", TOKENIZER, "--out", data, "--workers=1")
        run("inspect", data, "--samples=1")  # the imports
        for dataset, length in (("nemo-fim", 2048), ("nemo-fim", 8192), ("nemo", 2048)):
            report, seconds = run("inspect", data, f"model.encoder_seq_length={length}", "--dataset", dataset)
            counts = {breach: found["count"] for breach, found in report["breaches"].items()}
            print(f"{dataset} at {length}: {seconds:.1f} s, {report['examples']} examples, breaches {counts}")


if __name__ == "__main__":
    main()
