"""Progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the amount just done."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done, last_line = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, last_line
        done += amount
        if done >= total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            print(f"{title}: {done / (total or 1):.0%}", file=sys.stderr, flush=True)
            last_line = time.monotonic()

    yield advance
