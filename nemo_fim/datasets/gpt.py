"""megatron-core's GPTDataset with fill-in-the-middle."""

import copy
import hashlib
import json
import os
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.datasets.utils import Split
from numpy.typing import NDArray

from nemo_fim.corpus.indexed import IndexedCorpus
from nemo_fim.corpus.manifest import check_tokenizer
from nemo_fim.corpus.trained_ranges import read_trained_ranges
from nemo_fim.datasets.config import GPTFIMDatasetConfig
from nemo_fim.datasets.tensors import TensorMaker
from nemo_fim.errors import FIMError
from nemo_fim.fim.draws import Draws
from nemo_fim.fim.pieces import Excerpt
from nemo_fim.fim.sample import Sample
from nemo_fim.fim.syntax import NodeSource
from nemo_fim.fim.transform import Transform
from nemo_fim.sampling.packed_rows import PackedRows
from nemo_fim.sampling.sequences import Sequences
from nemo_fim.sampling.syntax_nodes import NodeParser, open_nodes

_INDICES = ("document_index", "sample_index", "shuffle_index")
_ABSURD_EPOCHS, _LARGE_INDEX = 1000, 1 << 27


class GPTFIMDataset(GPTDataset):
    """Build it with megatron-core's `BlendedMegatronDatasetBuilder` and a `GPTFIMDatasetConfig`."""

    def __init__(
        self,
        indexed_dataset: Any,
        dataset_path: str | None,
        indexed_indices: NDArray[np.int32] | None,
        num_samples: int | None,
        index_split: Split,
        config: GPTFIMDatasetConfig,
    ) -> None:
        if not isinstance(config, GPTFIMDatasetConfig):
            raise FIMError(f"{type(self).__name__} needs nemo_fim.GPTFIMDatasetConfig, not {type(config)}.")
        if indexed_indices is None:  # with fast_cache_load, a split is a whole corpus
            indexed_indices = np.arange(len(indexed_dataset.sequence_lengths), dtype=np.int32)
        _check_size(indexed_dataset.sequence_lengths[indexed_indices], dataset_path, num_samples, index_split, config)
        settings = config._settings_for(dataset_path)
        if index_split != Split.train:
            settings = settings.for_validation()
        vocabulary = config._vocabulary(settings)
        self._sequences = Sequences(indexed_dataset)
        self._fingerprint = self._sequences.fingerprint()
        self._length: int = config.sequence_length + config.add_extra_token_to_sequence
        self._rows = None
        if (ranges := read_trained_ranges(dataset_path)) is not None:
            self._rows = PackedRows(self._sequences, ranges, settings.loss)
            self._fingerprint = hashlib.sha256(self._fingerprint.encode() + ranges.tobytes()).hexdigest()[:32]
        super().__init__(indexed_dataset, dataset_path, indexed_indices, num_samples, index_split, config)

        self._size: int = 0 if self._rows else super().__len__()

        nodes: NodeSource | None = None
        if settings.uses("syntax") and settings.rate and not self._rows:
            parser = NodeParser(vocabulary, settings.language or ("python" if config.mock else None), dataset_path)
            nodes = open_nodes(parser, self._sequences, self._fingerprint, self._cache_folder())
        draws = Draws(config.random_seed, index_split.name, self._fingerprint)
        self._transform = Transform(settings, vocabulary, draws, nodes)
        self._tensors = TensorMaker(config, vocabulary.eod, vocabulary.pad, settings.loss)

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: GPTFIMDatasetConfig) -> Any:
        if dataset_path is None:
            raise FIMError("The config names no data. Give it a blend, or use MockGPTFIMDataset.")
        tokenizer = config._vocabulary(config._settings_for(dataset_path)).codec.tokenizer
        if "://" not in os.fspath(dataset_path):
            IndexedCorpus(dataset_path)
            check_tokenizer(dataset_path, tokenizer)
        dataset = GPTDataset.build_low_level_dataset(dataset_path, config)
        if not getattr(config, "fast_cache_load", False):  # else it was checked when the cache was built
            Sequences(dataset).check_ids(tokenizer.vocab_size, dataset_path)
        return dataset

    def __getitem__(self, idx: int | None) -> dict[str, torch.Tensor]:
        sample = self._sample(idx or 0)
        item = self._tensors(sample, self._document_ends(idx or 0, sample) if self._tensors.marks_documents else ())
        if idx is None:  # a filler for the last validation batch
            item["loss_mask"].zero_()
        return item

    def __len__(self) -> int:
        return len(self._rows.firsts) - 1 if self._rows else self._size

    def _document_ends(self, idx: int, sample: Sample) -> list[int]:
        """Where each stored sequence but the last ends, after the transform."""
        excerpts = self._excerpts(idx)
        return [sample.position_of(end) for end in accumulate(each.stop - each.start for each in excerpts[:-1])]

    def _sample(self, idx: int) -> Sample:
        return self._rows.sample(idx) if self._rows else self._transform(self._excerpts(idx), self._length)

    def _excerpts(self, idx: int) -> list[Excerpt]:
        """The window that GPTDataset would read, or the rows of a packed sample."""
        if self._rows:
            return self._rows.excerpts(idx)
        if self.shuffle_index is None:
            self._map_indices()
        row = self.shuffle_index.item(idx)
        (first, start), (last, stop) = self.sample_index[row : row + 2].tolist()
        stop += self.config.add_extra_token_to_sequence
        excerpts = []
        for place, sequence in enumerate(self.document_index[first : last + 1].tolist(), first):
            stored = self._sequences[sequence]
            excerpts.append(Excerpt(stored, start, len(stored) if place < last else stop, place, sequence))
            start = 0
        return excerpts

    def _identify(self) -> None:
        """GPTDataset's cache key misses these, and would serve a corpus rebuilt in place through its old index."""
        self.unique_identifiers["corpus"] = self._fingerprint
        for field in ("add_extra_token_to_sequence", "drop_last_partial_validation_sequence"):
            self.unique_identifiers[field] = getattr(self.config, field)
        self.unique_description = json.dumps(self.unique_identifiers, indent=4, default=_identifiers)
        self.unique_description_hash = hashlib.sha256(self.unique_description.encode()).hexdigest()[:32]

    def _build_document_sample_shuffle_indices(self) -> tuple[NDArray[Any], ...]:
        self._identify()
        if self._rows:
            key = f"{self.config.random_seed} {self.index_split.name} {self._fingerprint}"
            self._rows.arrange(self.indices, self._length, self.num_samples, key, self.dataset_path)
            self._index_files = [None]
            return self._rows.order, self._rows.firsts, np.zeros(0, dtype=np.int32)
        indices = super()._build_document_sample_shuffle_indices()
        if indices[0] is None:  # deferred until the first read
            self._index_files = [getattr(self, f"path_to_{name}") for name in _INDICES]
            return indices
        if self._cache_folder() and not isinstance(indices[0], np.memmap):
            indices = super()._build_document_sample_shuffle_indices()  # now mapped from the files just written
        self._index_files = [getattr(index, "filename", None) for index in indices]
        return tuple(map(np.asarray, indices))  # slicing a plain array is several times quicker

    def _cache_folder(self) -> str | None:
        if self.config.path_to_cache is None and not self.config.mock:
            return os.path.join(self.dataset.path_prefix, "cache", f"{type(self).__name__}_indices")
        return self.config.path_to_cache

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker maps the indices again, so that its memory does not grow with the corpus."""
        state = vars(self).copy()
        if all(self._index_files):
            state |= dict.fromkeys((*_INDICES, "indices"))
        # With our own tokenizer in place of the host's, a worker need not import NeMo.
        state["config"] = copy.copy(self.config)
        state["config"].tokenizer = self._transform.vocabulary.codec.tokenizer
        state["unique_identifiers"] = json.loads(self.unique_description)
        return state

    def _map_indices(self) -> None:
        for name, path in zip(_INDICES, self._index_files, strict=True):
            if not os.path.isfile(str(path)):
                raise FIMError(f"{path} is missing. Build the index cache once, with this class and no deferral.")
            setattr(self, name, np.asarray(np.load(str(path), mmap_mode="r")))


def _check_size(lengths: NDArray[Any], path: str | None, samples: int | None, split: Split, config: Any) -> None:
    """GPTDataset would loop for ever on an empty split, and fill the memory with the epochs of a tiny one."""
    if not (tokens := int(lengths.sum(dtype=np.int64))):
        raise FIMError(
            f"The {split.name} split of {path} is empty: split {config.split!r} gives it no documents. "
            "Give it a larger share of splits_string, or 0 if it is not needed."
        )
    epochs = (samples or 0) * config.sequence_length // tokens
    if epochs > _ABSURD_EPOCHS and epochs * len(lengths) > _LARGE_INDEX:
        raise FIMError(
            f"{samples:,} samples of {config.sequence_length:,} tokens are {epochs:,} epochs of the {split.name} split "
            f"of {path}, which has {tokens:,} tokens. Lower trainer.max_steps."
        )


def _identifiers(value: Any) -> Any:
    return value.unique_identifiers
