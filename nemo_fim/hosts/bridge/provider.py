"""A dataset provider for Megatron-Bridge, to use as a config's `dataset`."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.bridge.data import loaders
from megatron.bridge.data.base import DatasetBuildContext, DatasetProvider
from megatron.core.datasets.utils import get_blend_from_list

from nemo_fim.datasets.building import build_splits
from nemo_fim.datasets.config import GPTFIMDatasetConfig
from nemo_fim.formats.resolver import complete_block
from nemo_fim.formats.settings import parse_settings
from nemo_fim.hosts.bridge.run import Run

_starting_run: ContextVar[Run | None] = ContextVar("starting_run", default=None)


@dataclass(kw_only=True)
class FIMDatasetProvider(DatasetProvider):
    """Bridge would serve a subclass of its own GPTDatasetConfig as a plain GPTDataset, so this is a provider."""

    fim: dict[str, Any] | str
    """A block, or a format's name."""

    seq_length: int

    data_path: str | list[Any] | None = None
    """Data prefixes, or weights and prefixes in turn. With none, and no `blend_per_split` in `options`, mock data."""

    split: str = "990,10,0"
    random_seed: int = 1234
    path_to_cache: str | None = None

    options: dict[str, Any] = field(default_factory=dict)
    """Further fields of megatron-core's `GPTDatasetConfig`."""

    allow_changed_resume: bool = False

    history: str | None = field(default=None, compare=False, repr=False)
    """Filled in when training starts. As a field, Bridge stores it in each checkpoint's `run_config.yaml`."""

    dataloader_type: str | None = "single"
    skip_getting_attention_mask_from_dataset: bool = True

    def __post_init__(self) -> None:
        parse_settings(complete_block(self.fim, None, None))

    @property
    def inter_document_masking(self) -> bool:
        return self.options.get("inter_document_masking", False)

    def dataset_config(self, tokenizer: Any) -> GPTFIMDatasetConfig:
        fields = {
            "create_attention_mask": not self.skip_getting_attention_mask_from_dataset,
            "tokenizer": tokenizer,
            "sequence_length": self.seq_length,
            "random_seed": self.random_seed,
            "path_to_cache": self.path_to_cache,
        }
        if paths := self.data_path.split() if isinstance(self.data_path, str) else self.data_path:
            fields |= {"blend": get_blend_from_list(list(map(str, paths))), "split": self.split}
        return GPTFIMDatasetConfig(self.fim, **fields | self.options)

    def build_datasets(self, context: DatasetBuildContext) -> tuple[Any, ...]:
        config = self.dataset_config(context.tokenizer)
        sizes = (context.train_samples, context.valid_samples, context.test_samples)
        if run := _starting_run.get():
            datasets, self.history = run.build_datasets(config, sizes)
        else:
            datasets = build_splits(config, sizes)
        for dataset in datasets:
            if self.inter_document_masking and dataset is not None:
                dataset.collate_fn = _collate_with_boundary_count
        return tuple(datasets)


def _collate_with_boundary_count(items: list[dict[str, Any]]) -> dict[str, Any]:
    """Bridge cuts `cu_seqlens` off at its smallest value, which is our first, unless it is told where to cut."""
    batch = torch.utils.data.default_collate(items)
    return batch | {"cu_seqlens_argmin": batch["cu_seqlens"].argmax(dim=1) + 1}


def _showing_the_run(build_loaders: Callable[..., Any]) -> Callable[..., Any]:
    """Bridge tells a provider nothing of the model or the checkpoint. This function of its own is given both."""

    @functools.wraps(build_loaders)
    def build(cfg: Any, train_state: Any, *arguments: Any, **keywords: Any) -> Any:
        is_ours = isinstance(cfg.dataset, FIMDatasetProvider) and not cfg.validation.skip_train
        token = _starting_run.set(Run(cfg, train_state) if is_ours else None)
        try:
            return build_loaders(cfg, train_state, *arguments, **keywords)
        finally:
            _starting_run.reset(token)

    return build


loaders.build_train_valid_test_data_loaders = _showing_the_run(loaders.build_train_valid_test_data_loaders)
