"""Looks inside the dataset of a split, which may be a blend."""

from typing import Any


def leaves(dataset: Any) -> list[Any]:
    return list(getattr(dataset, "datasets", [dataset]))


def locate(dataset: Any, index: int) -> tuple[int, int]:
    """The leaf that serves a sample, and the sample's index there."""
    if not hasattr(dataset, "datasets"):
        return 0, index
    return int(dataset.dataset_index[index]), int(dataset.dataset_sample_index[index])
