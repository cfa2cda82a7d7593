"""Whether training on editor requests beats training on code, on a repository's later commits.

docs/benchmarks.md has the method. The same command resumes.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import yaml
from needed_names import name_shares
from requests_training import BATCH_SIZE, LENGTH, MODEL, train

# Continue's way of writing a request, with a third of its budgets.
EDITOR = {"base": "continue", "prefix_tokens": 112, "suffix_tokens": 48, "prompt_tokens": 320}
EDITOR |= {"snippets": 2, "snippet_lines": 8, "max_new_tokens": 48}
ARMS = {
    "default": ("code", {}),
    "cursor": ("code", {"rate": 0.9, "spans": "cursor", "max_middle_chars": 200, "loss": "middle"}),
    "requests": ("rows", {}),
}
SCORES = ("exact_match", "first_line_match", "edit_similarity", "empty_rate")


def nemo_fim(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "nemo_fim", *map(str, arguments), "--json"]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.run(command, env=one_thread, check=True, stdout=subprocess.PIPE).stdout)


def prepare(given: argparse.Namespace) -> None:
    """In Codestral's layout the middle follows its prefix. A model that has never seen FIM can learn that quickly."""
    work = given.work
    (work / "editor.yaml").write_text(yaml.safe_dump(EDITOR))
    shared = (given.repository, f"--tokenizer={MODEL}", "--format=codestral", f"--languages={given.languages}")
    shared += (f"--holdout-after={given.after}", "--valid-fraction=0.1")
    rows = (f"--editor={work}/editor.yaml", f"--max-tokens={LENGTH}", f"--requests={2 * given.tokens // LENGTH}")
    for name, flags in (("code", ()), ("rows", rows)):
        if not (work / name).exists():
            nemo_fim("prepare", *shared, *flags, f"--out={work / name}")
    tasks = (work / "rows" / "tasks.jsonl").read_bytes().splitlines(keepends=True)
    if len(tasks) < given.tasks:
        raise SystemExit(f"The commits after {given.after} give only {len(tasks)} tasks. Choose an earlier date.")
    (work / "tasks.jsonl").write_bytes(b"".join(random.Random(0).sample(tasks, given.tasks)))


def evaluate(work: Path, arm: str, baseline: str | None = None) -> dict[str, Any]:
    """`eval` saves its completions, so a comparison generates nothing anew."""
    flags = [f"--tasks={work}/tasks.jsonl", f"--editor={work}/editor.yaml", f"--out={work}/completions"]
    flags += [f"--baseline={work / baseline}", f"--html={work}/{arm}-against-{baseline}.html"] if baseline else []
    return nemo_fim("eval", f"--model={work / arm}", "--batch-size=16", *flags)


def run_arm(given: argparse.Namespace, arm: str) -> dict[str, Any]:
    (data, fim), work = ARMS[arm], given.work
    facts = train(work / data, fim, work / "code", given.tokens // (LENGTH * BATCH_SIZE), work / arm)
    return facts | evaluate(work, arm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path, help="a clone with its history")
    parser.add_argument("--after", required=True, help="the last date or commit to train on")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the data, adapters and pages")
    parser.add_argument("--languages", default="python")
    parser.add_argument("--tokens", type=int, default=250_000, help="for each arm, padding included")
    parser.add_argument("--tasks", type=int, default=400)
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    if (settings := given.work / "settings.txt").exists() and settings.read_text() != repr(given):
        raise SystemExit(f"{given.work} holds a run with other settings. Choose another --work.")
    settings.write_text(repr(given))
    prepare(given)
    with ProcessPoolExecutor(len(ARMS), multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(ARMS, pool.map(run_arm, [given] * len(ARMS), ARMS), strict=True))
    report(given, results)


def report(given: argparse.Namespace, results: dict[str, Any]) -> None:
    print(f"Left-to-right loss before training: {results['default']['plain_loss_before']:.3f}")
    print(f"| Arm | Context | {' | '.join(SCORES)} |")
    for arm, result in results.items():
        for context in ("without", "with"):
            scores = result["context_effect"][context]
            print(f"| {arm} | {context} | {' | '.join(f'{scores[name]:.1%}' for name in SCORES)} |")
    for arm, result in results.items():
        print(f"{arm}: {result['trained_tokens']:,} trained tokens, left-to-right loss {result['plain_loss']:.3f}")
        print_change("  from context", result["context_effect"]["comparison"])
    for baseline in ("default", "cursor"):
        print_change(f"requests against {baseline}", evaluate(given.work, "requests", baseline)["comparison"])
        files = [results[arm]["context_effect"]["completions"] for arm in ("requests", baseline)]
        bare = nemo_fim("eval", f"--tasks={given.work}/tasks.jsonl", "--completions", files[0], "--baseline", files[1])
        print_change("  without context", bare["comparison"])
    for name, title in (("rows", "the short editor's"), ("code", "Continue's")):
        file = given.work / name / "tasks.jsonl"
        tasks, needy, retrieved, at_random = name_shares(given.repository, given.after, file)
        print(f"Of {tasks} middles, {needy} need a name that their file lacks.")
        print(f"  {title} snippets hold one for {retrieved:.0%} of these, and random snippets for {at_random:.0%}.")


def print_change(title: str, comparison: dict[str, Any]) -> None:
    for name in SCORES:
        change, (low, high) = comparison[name], comparison[name]["interval"]
        print(f"{title}, {name}: {change['change']:+.1%} ({low:+.1%} to {high:+.1%}), p = {change['p_value']:.2g}")


if __name__ == "__main__":
    main()
