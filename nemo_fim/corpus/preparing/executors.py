"""Runs shards in this process, in a pool of processes, or on a Dask cluster."""

import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from nemo_fim.corpus.preparing.shards import encode_shard
from nemo_fim.corpus.sources.records import Shard
from nemo_fim.errors import FIMError, require

Task = tuple[Path, Shard, Path]
_CONNECT_SECONDS = 15


def run_locally(tasks: Sequence[Task], workers: int) -> Iterator[int]:
    """Yields each shard's size as it finishes."""
    if min(workers, len(tasks)) <= 1:
        yield from (encode_shard(*task) for task in tasks)
        return
    pool = ProcessPoolExecutor(min(workers, len(tasks)), multiprocessing.get_context("spawn"), _end_with_parent)
    try:
        for future in as_completed([pool.submit(encode_shard, *task) for task in tasks]):
            yield future.result()
    except BrokenProcessPool:
        raise FIMError(
            "A worker was killed, perhaps for lack of memory. Run again with fewer --workers; it resumes."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def run_on_dask(tasks: Sequence[Task], address: str) -> Iterator[int]:
    distributed = require("distributed", "prepare", "--scheduler")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FIMError(
            f"No Dask scheduler answers at {address} ({error}). Check the address, as tcp://HOST:PORT."
        ) from None
    with client:
        futures = [client.submit(_encode_on_worker, _Sealed(task), pure=False) for task in tasks]
        try:
            for future in distributed.as_completed(futures, loop=client.loop):
                yield future.result()
        except distributed.KilledWorker as error:
            raise FIMError(
                f"One shard ended several workers ({error}). Give them more memory; a rerun resumes."
            ) from None


class _Sealed:
    """Dask would search a tuple for tasks of its own, and rebuild the shard."""

    def __init__(self, task: Task) -> None:
        self.task = task


def _encode_on_worker(sealed: _Sealed) -> int:
    if not sealed.task[0].exists():
        raise FIMError(f"A Dask worker cannot see {sealed.task[0].parent}. Put --out on a file system that all share.")
    return encode_shard(*sealed.task)


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
