"""megatron-core's dataset config, with NeMo's `fim:` block."""

import logging
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

from nemo_fim.errors import FIMError, nearest
from nemo_fim.formats.settings import Settings, parse_settings
from nemo_fim.formats.vocabulary import Vocabulary, bind
from nemo_fim.tokenizer.adapter import Tokenizer
from nemo_fim.tokenizer.wrappers import adapt

logger = logging.getLogger(__name__)

_FLAT_KEYS = ("rate", "spm_rate", "extra_tokens", "split_sample", "fragment_rate", "no_prefix")
_NO_TOKENIZER = "tokenizer is missing. Pass NeMo's, Megatron's, or nemo_fim.load_tokenizer(\"bytes\")."
_OFF_BY_DEFAULT = {"reset_position_ids": False, "reset_attention_mask": False, "eod_mask_loss": False}


@dataclass(init=False)
class GPTFIMDatasetConfig(GPTDatasetConfig):
    """`fim` is a dict or a DictConfig. Every other argument is a field of `GPTDatasetConfig`.

    In place of `fim`, it takes the flat `fim_*` fields of megatron-core's own class of this name.
    """

    fim: Any = None
    fim_rate: float | None = None
    fim_spm_rate: float | None = None
    fim_extra_tokens: Any = None
    fim_split_sample: str | None = None
    fim_fragment_rate: float | None = None
    fim_no_prefix: str | None = None

    def __init__(self, fim: Any = None, **gpt_dataset_config_fields: Any) -> None:
        self.fim = fim
        for key in _FLAT_KEYS:
            setattr(self, f"fim_{key}", gpt_dataset_config_fields.pop(f"fim_{key}", None))
        self._adapted: tuple[int, Tokenizer] | None = None
        self._vocabularies: dict[tuple[object, ...], Vocabulary] = {}
        has_tokenizer = gpt_dataset_config_fields.get("tokenizer") is not None
        if not (has_tokenizer or hasattr(GPTDatasetConfig, "validate")):  # which allows one to be bound later
            raise FIMError(_NO_TOKENIZER)
        super().__init__(**_OFF_BY_DEFAULT | gpt_dataset_config_fields)
        self._check_members()
        for settings in self._settings.with_members() if has_tokenizer else ():
            self._vocabulary(settings)
        if any(settings.rate and not settings.uses("character") for settings in self._settings.with_members()):
            logger.warning(
                "fim.spans has no character spans. A model trained on line cuts alone scored 0.015 on random spans, "
                "against 0.321 with character cuts (Bavarian et al., 2022). Mix some in: {character: 0.1, ...}."
            )

    def validate(self) -> None:
        """Later megatron-core calls this from its builder."""
        self._vocabulary(self._settings)
        getattr(super(), "validate", lambda: None)()

    @property
    def _settings(self) -> Settings:
        flat = {key: value for key in _FLAT_KEYS if (value := getattr(self, f"fim_{key}")) is not None}
        if flat and self.fim is not None:
            raise FIMError(f"Both fim and fim_{next(iter(flat))} are given. Move the flat fields into the block.")
        if self.fim is None and not flat:
            raise FIMError("fim is missing. Pass a block such as {'rate': 0.5}, or fim_rate.")
        return parse_settings(flat or self.fim)

    def _settings_for(self, dataset_path: str | None) -> Settings:
        """Those of the member with the longest matching path, else the block's own."""
        matches = [
            (len(_resolved(path).parts), own) for path, own in self._settings.members if _holds(path, dataset_path)
        ]
        return max(matches, key=lambda match: match[0])[1] if matches else self._settings

    def _vocabulary(self, settings: Settings) -> Vocabulary:
        if self.tokenizer is None:
            raise FIMError(_NO_TOKENIZER)
        if self._adapted is None or self._adapted[0] != id(self.tokenizer):
            self._adapted, self._vocabularies = (id(self.tokenizer), adapt(self.tokenizer)), {}
        key = (settings.format, settings.split_sample, settings.pad_is_required)
        if key not in self._vocabularies:
            self._vocabularies[key] = bind(settings, self._adapted[1], self.tokenizer)
        return self._vocabularies[key]

    def _check_members(self) -> None:
        prefixes = [prefix for blend in (self.blend, *(self.blend_per_split or ())) if blend for prefix in blend[0]]
        for path, _settings in self._settings.members:
            if not any(_holds(path, prefix) for prefix in prefixes):
                raise FIMError(
                    f"fim.members has the path {path!r}, which matches nothing in the blend.{nearest(path, prefixes)} "
                    f"The blend has: {', '.join(map(str, prefixes)) or 'mock data only'}."
                )


def with_fim(plain: GPTDatasetConfig, fim: Any) -> GPTFIMDatasetConfig:
    """A host's own dataset config, with the block added."""
    return GPTFIMDatasetConfig(fim, **{field.name: getattr(plain, field.name) for field in fields(plain) if field.init})


def _resolved(path: str) -> Path:
    return Path(os.path.realpath(path))


def _holds(path: str, prefix: str | None) -> bool:
    return prefix is not None and _resolved(prefix).is_relative_to(_resolved(path))
