"""A dataset of generated Python, for tests that have no corpus."""

import hashlib
from collections.abc import Iterator

import numpy as np
from megatron.core.datasets.gpt_dataset import MockGPTDataset
from numpy.typing import NDArray

from nemo_fim.datasets.config import GPTFIMDatasetConfig
from nemo_fim.datasets.gpt import GPTFIMDataset
from nemo_fim.errors import FIMError
from nemo_fim.formats.vocabulary import Vocabulary

_DOCUMENTS = 30_000
_DISTINCT_DOCUMENTS = 251
_NAMES = ("total", "items", "row", "path", "count", "weights", "node", "buffer", "index", "result", "name", "limit")
_VERBS = ("load", "merge", "parse", "scale", "find", "check", "update", "render")
_STATEMENTS = (
    "    {a} = {b} + {n}\n",
    "    if {a} is None:\n        {a} = [{b}] * {n}\n",
    "    for {a} in range({n}):\n        {b} += {verb}_{a}({a})\n",
    '    {a} = {{"{b}": {n}, "café": "日本語"}}\n',
    "    # {verb} each {a} before the {b}\n",
    "    while len({a}) > {n}:\n        {a}.pop()\n\n",
)


class MockGPTFIMDataset(GPTFIMDataset, MockGPTDataset):
    """Serves generated text through the config's tokenizer. Leave `blend` and `split` out of the config."""

    @staticmethod
    def build_low_level_dataset(dataset_path: str | None, config: GPTFIMDatasetConfig) -> "GeneratedCode":
        if not config.mock:
            raise FIMError("MockGPTFIMDataset takes a config with no blend. Use GPTFIMDataset for real data.")
        return GeneratedCode(config._vocabulary(config._settings))


class GeneratedCode:
    """Stands in for an `IndexedDataset`. With `split_sample`, each document is a repository of one to three files."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._documents = [_document(number, vocabulary) for number in range(_DISTINCT_DOCUMENTS)]
        self.sequence_lengths = np.resize([len(ids) for ids in self._documents], _DOCUMENTS).astype(np.int32)

    def __len__(self) -> int:
        return _DOCUMENTS

    def __getitem__(self, idx: int) -> NDArray[np.int64]:
        return self._documents[idx % _DISTINCT_DOCUMENTS]

    def get(self, idx: int, offset: int = 0, length: int | None = None) -> NDArray[np.int64]:
        return self[idx][offset : None if length is None else offset + length]


def _document(number: int, vocabulary: Vocabulary) -> NDArray[np.int64]:
    rng = iter(hashlib.shake_128(str(number).encode()).digest(1024))
    codec, separator = vocabulary.codec, vocabulary.separator
    if separator is None:
        text = _source_file(rng)
        ids = codec.encode_unchecked(codec.dummy_space(text.encode(), False).decode() + text)
    else:
        ids = []
        for _ in range(1 + next(rng) % 3):
            path = f"{_pick(_NAMES, rng)}.py\n" if separator in vocabulary.path_separators else ""
            ids += [separator, *codec.encode_unchecked(path + _source_file(rng))]
    return np.array([*ids, vocabulary.eod], dtype=np.int64)


def _source_file(rng: Iterator[int]) -> str:
    def words() -> dict[str, object]:
        return {"a": _pick(_NAMES, rng), "b": _pick(_NAMES, rng), "verb": _pick(_VERBS, rng), "n": next(rng)}

    lines = []
    for _ in range(1 + next(rng) % 4):
        lines.append("def {verb}_{a}({a}, {verb}={n}):\n".format(**words()))
        lines += [_pick(_STATEMENTS, rng).format(**words()) for _ in range(1 + next(rng) % 6)]
        lines.append("    return {a}\n\n\n".format(**words()))
    return "".join(lines).rstrip() + "\n"


def _pick(choices: tuple[str, ...], rng: Iterator[int]) -> str:
    return choices[next(rng) % len(choices)]
