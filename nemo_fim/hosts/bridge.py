"""A dataset provider for Megatron-Bridge, to use as a config's `dataset`."""

from dataclasses import dataclass, field
from typing import Any

from megatron.bridge.data.base import DatasetBuildContext, DatasetProvider
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix
from megatron.core.datasets.utils import get_blend_from_list

from nemo_fim.datasets.building import build_splits
from nemo_fim.datasets.config import GPTFIMDatasetConfig
from nemo_fim.formats.settings import parse_settings

__all__ = ["FIMDatasetProvider"]

register_allowed_target_prefix(f"{__name__}.")  # so that a saved run config loads


@dataclass(kw_only=True)
class FIMDatasetProvider(DatasetProvider):
    """Bridge would serve a subclass of its own GPTDatasetConfig as a plain GPTDataset, so this is a provider."""

    fim: dict[str, Any]
    seq_length: int

    data_path: str | list[Any] | None = None
    """Data prefixes, or weights and prefixes in turn. With none, and no `blend_per_split` in `options`, mock data."""

    split: str = "990,10,0"
    random_seed: int = 1234
    path_to_cache: str | None = None

    options: dict[str, Any] = field(default_factory=dict)
    """Further fields of megatron-core's `GPTDatasetConfig`."""

    dataloader_type: str | None = "single"
    skip_getting_attention_mask_from_dataset: bool = True

    def __post_init__(self) -> None:
        parse_settings(self.fim)

    @property
    def inter_document_masking(self) -> bool:
        """Bridge's training step asks the dataset's config."""
        return self.options.get("inter_document_masking", False)

    def build_datasets(self, context: DatasetBuildContext) -> tuple[Any, ...]:
        fields = {
            "create_attention_mask": not self.skip_getting_attention_mask_from_dataset,
            "tokenizer": context.tokenizer,
        }
        fields |= {
            "sequence_length": self.seq_length,
            "random_seed": self.random_seed,
            "path_to_cache": self.path_to_cache,
        }
        if paths := self.data_path.split() if isinstance(self.data_path, str) else self.data_path:
            fields |= {"blend": get_blend_from_list(list(map(str, paths))), "split": self.split}
        config = GPTFIMDatasetConfig(self.fim, **fields | self.options)
        return tuple(build_splits(config, (context.train_samples, context.valid_samples, context.test_samples)))
