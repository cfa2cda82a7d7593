"""NeMo 2's pretraining data module with fill-in-the-middle."""

import json
from typing import Any

from nemo.collections.llm.gpt.data.pre_training import PreTrainingDataModule
from nemo.utils import logging

from nemo_fim.datasets.config import GPTFIMDatasetConfig, with_fim
from nemo_fim.datasets.corpora import is_first_rank
from nemo_fim.datasets.gpt import GPTFIMDataset
from nemo_fim.formats.resolver import complete_block
from nemo_fim.formats.settings import parse_settings
from nemo_fim.hosts import checks

__all__ = ["FIMPreTrainingDataModule"]

_STATE_KEY = "nemo_fim"


class FIMPreTrainingDataModule(PreTrainingDataModule):
    """Takes `PreTrainingDataModule`'s arguments, and a `fim:` block."""

    def __init__(self, paths: Any, *, fim: Any, allow_changed_resume: bool = False, **arguments: Any) -> None:
        parse_settings(complete_block(fim, None, None))
        super().__init__(paths, **{"dataset_cls": GPTFIMDataset} | arguments)
        self.fim, self.allow_changed_resume = fim, allow_changed_resume
        # NeMo's own record of the call, which a checkpoint's context is loaded from, cannot follow `**arguments`.
        recorded = self.io_transform_args(PreTrainingDataModule.__init__, paths, **arguments)
        self.__io__ = self.io_init(fim=fim, allow_changed_resume=allow_changed_resume, **recorded)

    @property
    def gpt_dataset_config(self) -> GPTFIMDatasetConfig:
        return with_fim(super().gpt_dataset_config, self.fim)

    def build(self, trainer_max_steps: int, *arguments: Any, **keywords: Any) -> None:
        super().build(trainer_max_steps, *arguments, **keywords)
        self._identity: dict[str, Any] = {}
        if self._train_ds is None:
            return
        samples = self.num_train_samples or trainer_max_steps * self.data_sampler.global_batch_size
        self._identity = checks.fixed_run_identity(self._train_ds, samples)
        model = getattr(self.trainer, "lightning_module", None)
        if rows := getattr(getattr(model, "config", None), "vocab_size", None):  # else the tokenizer gives the size
            checks.check_embedding(self._train_ds, rows, "the model config's vocab_size")
        per_token = getattr(getattr(model, "config", None), "calculate_per_token_loss", False)
        checks.warn_of_uneven_tokens(self._train_ds, per_token, "the model config's calculate_per_token_loss", logging)
        if is_first_rank():
            checks.report_start(self._train_ds, samples, logging)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {_STATE_KEY: json.dumps(self._identity)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoint = str(getattr(self.trainer, "ckpt_path", None) or "the checkpoint")
        if _STATE_KEY not in state_dict:
            checks.warn_of_no_record(checkpoint, logging)
        changes = checks.differences(json.loads(state_dict.get(_STATE_KEY, "{}")), getattr(self, "_identity", {}))
        override = f"allow_changed_resume=True {checks.REPEATS_OR_SKIPS}"
        checks.check_resume(changes, checkpoint, self.allow_changed_resume, override, logging)
        super().load_state_dict(state_dict)
