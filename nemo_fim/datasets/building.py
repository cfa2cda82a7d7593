"""Builds the three splits of a config with megatron-core's builder, on every rank."""

from collections.abc import Sequence
from typing import Any

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder

from nemo_fim.datasets.config import GPTFIMDatasetConfig
from nemo_fim.datasets.gpt import GPTFIMDataset
from nemo_fim.datasets.mock import MockGPTFIMDataset


def dataset_class(config: GPTFIMDatasetConfig) -> Any:
    return MockGPTFIMDataset if config.mock else GPTFIMDataset


def build_splits(config: GPTFIMDatasetConfig, sizes: Sequence[int | None]) -> list[Any]:
    return BlendedMegatronDatasetBuilder(dataset_class(config), list(sizes), lambda: True, config).build()
