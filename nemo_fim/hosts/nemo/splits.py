"""Looks inside the dataset of a split, which may be a blend."""

from typing import Any


def leaves(dataset: Any) -> list[Any]:
    return list(getattr(dataset, "datasets", [dataset]))
