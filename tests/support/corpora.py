"""Indexed corpora written by megatron-core's own builder, and datasets on them."""

import numpy as np
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from nemo_fim import GPTFIMDataset, GPTFIMDatasetConfig

FIELDS = {
    "random_seed": 1,
    "sequence_length": 128,
    "split": "1,0,0",
    "reset_position_ids": False,
    "reset_attention_mask": False,
    "eod_mask_loss": False,
    "create_attention_mask": False,
}


def write_corpus(prefix, documents, dtype=np.uint16):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for ids in documents:
        builder.add_document(torch.tensor(ids), [len(ids)])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def build(prefix, tokenizer, fim, sizes=(None, None, None), **fields):
    """The three splits. `fim=None` gives megatron-core's own dataset."""
    fields = FIELDS | {"blend": ([prefix], None), "tokenizer": tokenizer} | fields
    if fim is None:
        dataset_type, config = GPTDataset, GPTDatasetConfig(**fields)
    else:
        dataset_type, config = GPTFIMDataset, GPTFIMDatasetConfig(fim, **fields)
    return BlendedMegatronDatasetBuilder(dataset_type, list(sizes), lambda: True, config).build()


def as_lists(item):
    return {key: (value.tolist(), value.dtype) for key, value in item.items()}


def all_tokens(dataset, count=None):
    return [dataset[index]["tokens"].tolist() for index in range(count or len(dataset))]
