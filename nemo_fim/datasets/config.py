"""megatron-core's dataset config, with NeMo's `fim:` block."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

from nemo_fim.errors import FIMError, nearest
from nemo_fim.fim.settings import Settings, parse_settings
from nemo_fim.fim.vocabulary import Vocabulary, bind
from nemo_fim.tokenizer.adapter import Tokenizer
from nemo_fim.tokenizer.wrappers import adapt

logger = logging.getLogger(__name__)

_OFF_BY_DEFAULT = {"reset_position_ids": False, "reset_attention_mask": False, "eod_mask_loss": False}


@dataclass(init=False)
class GPTFIMDatasetConfig(GPTDatasetConfig):
    """`fim` is a dict or a DictConfig. Every other argument is a field of `GPTDatasetConfig`."""

    fim: Any = None

    def __init__(self, fim: Any, **gpt_dataset_config_fields: Any) -> None:
        self.fim = fim
        self._settings = parse_settings(fim)
        self._tokenizer: Tokenizer | None = None
        self._vocabularies: dict[tuple[object, ...], Vocabulary] = {}
        if gpt_dataset_config_fields.get("tokenizer") is None:
            raise FIMError("tokenizer is missing. Pass NeMo's, Megatron's, or nemo_fim.load_tokenizer(\"bytes\").")
        super().__init__(**_OFF_BY_DEFAULT | gpt_dataset_config_fields)
        self._check_members()
        for settings in self._settings.with_members():
            self._vocabulary(settings)
        if any(settings.rate and not settings.uses("character") for settings in self._settings.with_members()):
            logger.warning(
                "fim.spans has no character spans. A model trained on line cuts alone scored 0.015 on random spans, "
                "against 0.321 with character cuts (Bavarian et al., 2022). Mix some in: {character: 0.1, ...}."
            )

    def _settings_for(self, dataset_path: str | None) -> Settings:
        """Those of the member with the longest matching path, else the block's own."""
        matches = [
            (len(_resolved(path).parts), own) for path, own in self._settings.members if _holds(path, dataset_path)
        ]
        return max(matches, key=lambda match: match[0])[1] if matches else self._settings

    def _vocabulary(self, settings: Settings) -> Vocabulary:
        key = (settings.format, settings.split_sample, settings.pad_is_required)
        if key not in self._vocabularies:
            self._tokenizer = self._tokenizer or adapt(self.tokenizer)
            self._vocabularies[key] = bind(settings, self._tokenizer, self.tokenizer)
        return self._vocabularies[key]

    def _check_members(self) -> None:
        prefixes = [prefix for blend in (self.blend, *(self.blend_per_split or ())) if blend for prefix in blend[0]]
        for path, _settings in self._settings.members:
            if not any(_holds(path, prefix) for prefix in prefixes):
                raise FIMError(
                    f"fim.members has the path {path!r}, which matches nothing in the blend.{nearest(path, prefixes)} "
                    f"The blend has: {', '.join(map(str, prefixes)) or 'mock data only'}."
                )


def _resolved(path: str) -> Path:
    return Path(os.path.realpath(path))


def _holds(path: str, prefix: str | None) -> bool:
    return prefix is not None and _resolved(prefix).is_relative_to(_resolved(path))
