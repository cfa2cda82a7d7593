"""Starts rehearsed jobs. NeMo takes long to import, so every rank is forked from one process that has done it."""

import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait

from tests.support.training import PROBE, Run, environment

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.rehearsal.rank"])
_TIME_LIMIT_SECONDS = 300


def rehearse(folder, *arguments, ranks=1, **variables):
    """Runs a job with its ranks started as torchrun starts them."""
    folder.mkdir(parents=True, exist_ok=True)
    overrides = [PROBE, f"exp_manager.explicit_log_dir={folder / 'run'}", f"trainer.devices={ranks}"]
    launcher = {"TORCHELASTIC_RUN_ID": "rehearsal", "GROUP_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    shared = environment(folder, **launcher, **variables)
    command = [*overrides, *map(str, arguments)]
    processes = [
        _PROCESSES.Process(target=_run_rank, args=(folder, command, shared | {"RANK": rank, "LOCAL_RANK": rank}))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    status = _wait_for_all(processes)
    return Run(folder, status, (folder / "output.log").read_text())


def call_on_pretend_gpu(function, *arguments):
    with ProcessPoolExecutor(1, _PROCESSES) as process:
        return process.submit(function, *arguments).result()


def facts(run, rank=0):
    """What `rank.record` noted."""
    return json.loads((run.folder / f"facts{rank}.json").read_text())


def _wait_for_all(processes):
    """Returns the status of the first rank that fails, or 0."""
    deadline, running = time.monotonic() + _TIME_LIMIT_SECONDS, {process.sentinel: process for process in processes}
    try:
        while running:
            ended = wait(list(running), deadline - time.monotonic())
            assert ended, "the job hangs"
            process = running.pop(ended[0])
            process.join()
            if process.exitcode:
                return process.exitcode
        return 0
    finally:
        for process in running.values():
            process.kill()


def _run_rank(folder, arguments, variables):
    from tests.rehearsal import rank

    with (folder / "output.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(folder)
    os.environ.update({name: str(value) for name, value in variables.items()})
    sys.argv[1:] = arguments
    rank.record(folder)
    rank.main()
