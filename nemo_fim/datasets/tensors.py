"""Turns a sample's ids into the tensors that megatron-core's GPTDataset returns."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_fim.fim.sample import Sample


class TensorMaker:
    def __init__(self, config: Any, eod: int, pad: int | None, loss: str) -> None:
        self._length: int = config.sequence_length
        self._has_extra_token = bool(config.add_extra_token_to_sequence)
        self._masks_eod, self._resets_positions = config.eod_mask_loss, config.reset_position_ids
        self._has_attention_mask, self._resets_attention = config.create_attention_mask, config.reset_attention_mask
        self.marks_documents = getattr(config, "inter_document_masking", False)
        self._has_attention_mask &= not self.marks_documents
        self._eod, self._pad, self._loss = eod, pad, loss

    def __call__(self, sample: Sample, document_ends: Sequence[int]) -> dict[str, torch.Tensor]:
        ids, length = sample.ids, self._length
        real = len(ids)
        loss_mask = self._ones.copy()
        if self._loss != "all" or sample.own_mask is not None:
            loss_mask[: real - 1] = sample.trained(self._loss)[1:]
        if real <= length:
            # A sample with no examples is padded as GPTDataset pads it, with 0.
            padded = np.empty(length + 1, dtype=np.int64)
            padded[:real] = ids
            padded[real:] = (self._pad or 0) if sample.examples else 0
            if not self._has_extra_token:
                padded[length] = 0
            ids = padded
            loss_mask[real - 1 :] = 0
        tokens = ids[:-1]
        if self._masks_eod:
            loss_mask[tokens == self._eod] = 0

        item = {"tokens": torch.from_numpy(tokens), "labels": torch.from_numpy(ids[1:].copy())}
        if self._has_attention_mask:
            item["attention_mask"] = self._attention_mask(tokens[:real])
        item["loss_mask"] = torch.from_numpy(loss_mask)
        if self._resets_positions:
            item["position_ids"] = torch.from_numpy(np.arange(length) - self._document_starts(tokens[:real]))
        else:
            item["position_ids"] = self._positions
        return item | self._boundaries([end for end in document_ends if end < real]) if self.marks_documents else item

    def _boundaries(self, ends: list[int]) -> dict[str, torch.Tensor]:
        """For `inter_document_masking`. Padding counts to the last document."""
        edges = np.full(self._length + 1, self._length, dtype=np.int32)
        edges[: len(ends) + 1] = [0, *ends]
        lengths = np.diff(edges)
        positions = np.arange(self._length) - edges[:-1].repeat(lengths)
        return {
            "position_ids": torch.from_numpy(positions),
            "cu_seqlens": torch.from_numpy(edges),
            "max_seqlen": torch.tensor(lengths.max()),
        }

    def _document_starts(self, unpadded: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each position, where its document starts."""
        starts = np.zeros(self._length + 1, dtype=np.int64)
        after_eod = (unpadded == self._eod).nonzero()[0] + 1
        starts[after_eod] = after_eod
        return np.maximum.accumulate(starts[:-1])

    def _attention_mask(self, unpadded: NDArray[np.int64]) -> torch.Tensor:
        """True where attention is barred."""
        if not self._resets_attention:
            return self._causal_mask
        earlier_document = np.arange(self._length) < self._document_starts(unpadded)[:, None]
        return self._causal_mask | torch.from_numpy(earlier_document)

    @cached_property
    def _causal_mask(self) -> torch.Tensor:
        return torch.from_numpy(~np.tri(self._length, dtype=bool)).unsqueeze(0)

    @cached_property
    def _ones(self) -> NDArray[np.float32]:
        return np.ones(self._length, dtype=np.float32)

    @cached_property
    def _positions(self) -> torch.Tensor:
        return torch.from_numpy(np.arange(self._length, dtype=np.int64))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, torch.Tensor)}
