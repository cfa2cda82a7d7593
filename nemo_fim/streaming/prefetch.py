"""Runs a generator one item ahead, in a thread."""

import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")


def prefetched(items: Iterator[Item]) -> Generator[Item, None, None]:
    """The thread is a daemon, since it may be waiting out a network fault when the program ends."""
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
    made: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def work() -> None:
        while wanted.get():
            try:
                made.put(next(items))
            except BaseException as error:  # StopIteration too
                made.put(error)

    threading.Thread(target=work, name="nemo-fim prefetch", daemon=True).start()
    try:
        wanted.put(True)
        while not isinstance(item := made.get(), BaseException):
            wanted.put(True)
            yield item
        if not isinstance(item, StopIteration):
            raise item
    finally:
        wanted.put(False)
