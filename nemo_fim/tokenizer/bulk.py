"""Encodes whole files quickly, with the ids of the user's own tokenizer."""

import json
import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.tokenizer.adapter import backend_of
from nemo_fim.tokenizer.codec import Codec
from nemo_fim.tokenizer.huggingface import IS_COMPILED, HuggingFaceBackend
from nemo_fim.tokenizer.probe import PROBE

logger = logging.getLogger(__name__)


class BulkEncoder:
    """With tokenizers 0.2x, uses fastokens if it is installed and agrees with the tokenizer on a probe text."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self._spec: str | None = None
        backend = backend_of(codec.tokenizer)
        if IS_COMPILED or not isinstance(backend, HuggingFaceBackend):
            return
        spec = backend.text_spec(codec.special)
        probe = PROBE + "".join(f"a{token['content']} {token['content']}\n" for token in spec["added_tokens"][:500])
        self._spec = json.dumps(spec)
        try:
            agrees = self._fast([probe])[0].tolist() == codec.encode_unchecked(probe)
        except (ImportError, ValueError) as error:
            logger.info("Encoding with tokenizers, which is slower than fastokens: %s", error)
            agrees = False
        if not agrees:
            self._spec = None

    def encode(self, text: str, size: int) -> tuple[NDArray[Any], bool]:
        """The ids of plain text that has `size` bytes, and whether they spell as many."""
        return self.encode_batch([(text, size)])[0]

    def encode_batch(self, texts: Sequence[tuple[str, int]]) -> list[tuple[NDArray[Any], bool]]:
        def checked(ids: NDArray[Any], size: int) -> tuple[NDArray[Any], bool]:
            return ids, bool(self.codec.byte_counts.take(ids).sum() == size)

        def slowly(text: str, size: int) -> tuple[NDArray[Any], bool]:
            return checked(np.array(self.codec.encode_unchecked(text), dtype=np.uint32), size)

        if self._spec is None:
            return [slowly(*each) for each in texts]
        try:
            quick = self._fast([text for text, _size in texts])
        except ValueError:  # a byte that the vocabulary lacks, or a limit of its regular expressions
            if half := len(texts) // 2:
                return self.encode_batch(texts[:half]) + self.encode_batch(texts[half:])
            return [slowly(*texts[0])]
        results = (checked(ids, size) for ids, (_text, size) in zip(quick, texts, strict=True))
        return [result if result[1] else slowly(*each) for result, each in zip(results, texts, strict=True)]

    def _fast(self, texts: list[str]) -> list[NDArray[np.uint32]]:
        ids, offsets = self._library.encode_batch_flat(texts, split_special_tokens=True)
        flat = np.frombuffer(ids, dtype=np.uint32)
        return [flat[start:stop] for start, stop in pairwise(np.frombuffer(offsets, dtype=np.uint64).tolist())]

    @cached_property
    def _library(self) -> Any:
        import fastokens

        return fastokens.Tokenizer.from_json_str(self._spec or "")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_library"}
