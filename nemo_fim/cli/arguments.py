"""Argument types that commands share."""

import argparse
import os
from collections.abc import Callable
from typing import Any


def within(kind: type, lowest: float, highest: float = float("inf")) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not lowest <= (value := kind(text)) <= highest:
            wanted = f"at least {lowest}" if highest == float("inf") else f"from {lowest} to {highest}"
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")
        return value

    return number


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 16)
