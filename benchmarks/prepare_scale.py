"""Peak memory of `nemo-fim prepare` as the count of files grows. docs/benchmarks.md has the method."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

# A child's peak can be read only by its parent, so the command reports its own and its workers'.
MEASURED = """
import resource, sys
from nemo_fim.cli.main import main
status = main(sys.argv[1:])
uses = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
print(*(use.ru_maxrss / 1000 for use in uses), sum(use.ru_utime + use.ru_stime for use in uses))
sys.exit(status)
"""


def write_rows(path: Path, count: int) -> Path:
    """Tiny files, twenty to a repository. One in ten is a copy."""
    with path.open("w") as rows:
        for number in range(count):
            text = f"value = {number - (number % 10 == 9)}\n"
            print(json.dumps({"content": text, "path": f"src/{number}.py", "repo_name": f"r{number // 20}"}), file=rows)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to prepare.")
    parser.add_argument("--files", type=int, nargs="+", default=[200_000, 2_000_000])
    options, flags = parser.parse_known_args()
    print("| Files | Main process | Largest worker | CPU seconds |\n|---|---|---|---|")
    for count in options.files:
        with tempfile.TemporaryDirectory() as folder:
            source = write_rows(Path(folder, "rows.jsonl"), count)
            command = ["prepare", str(source), "--tokenizer=bytes", f"--out={folder}/out", "--workers=2", *flags]
            output = subprocess.check_output([sys.executable, "-c", MEASURED, *command], text=True)
            own, worker, seconds = map(float, output.splitlines()[-1].split())
            print(f"| {count:,} | {own:.0f} MB | {worker:.0f} MB | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
