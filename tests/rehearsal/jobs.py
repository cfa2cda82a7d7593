"""Starts rehearsed jobs. Their ranks are forked from a process that has the pretend GPU; the tests' own has not."""

import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support.forking import PROCESSES, run_ranks

PROCESSES.set_forkserver_preload(["tests.rehearsal.rank"])


def rehearse(folder, *arguments, ranks=1, **variables):
    return run_ranks(_run_rank, folder, arguments, ranks, variables)


def call_on_pretend_gpu(function, *arguments):
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(function, *arguments).result()


def facts(run, rank=0):
    """What `rank.record` noted."""
    return json.loads((run.folder / f"facts{rank}.json").read_text())


def _run_rank():
    from tests.rehearsal import rank

    rank.record(Path.cwd())
    rank.main()
