"""NeMo 2's pretraining data module with fill-in-the-middle."""

from typing import Any

from nemo.collections.llm.gpt.data.pre_training import PreTrainingDataModule

from nemo_fim.datasets.config import GPTFIMDatasetConfig, with_fim
from nemo_fim.datasets.gpt import GPTFIMDataset
from nemo_fim.formats.settings import parse_settings

__all__ = ["FIMPreTrainingDataModule"]


class FIMPreTrainingDataModule(PreTrainingDataModule):
    """Takes `PreTrainingDataModule`'s arguments, and a `fim:` block."""

    def __init__(self, paths: Any, *, fim: Any, **arguments: Any) -> None:
        parse_settings(fim)
        super().__init__(paths, **{"dataset_cls": GPTFIMDataset} | arguments)
        self.fim = fim
        # NeMo's own record of the call, which a checkpoint's context is loaded from, cannot follow `**arguments`.
        recorded = self.io_transform_args(PreTrainingDataModule.__init__, paths, **arguments)
        self.__io__ = self.io_init(fim=fim, **recorded)

    @property
    def gpt_dataset_config(self) -> GPTFIMDatasetConfig:
        return with_fim(super().gpt_dataset_config, self.fim)
