"""Encodes whole files quickly, with the ids of the user's own tokenizer."""

import json
import logging
import string
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from nemo_fim.tokenizer.adapter import backend_of
from nemo_fim.tokenizer.codec import Codec
from nemo_fim.tokenizer.huggingface import IS_COMPILED, HuggingFaceBackend
from nemo_fim.tokenizer.probe import PROBE

logger = logging.getLogger(__name__)

BatchEncoder = Callable[[list[str]], list[NDArray[Any]]]
_CHANGED_BY_NORMALISERS = "\u00c9 e\u0301 \uf900 \ufb01 \u00a0 q\u0307\u0323"
_TEXTS_PER_LOAD, _CHARACTERS_PER_LOAD = 200_000, 200_000_000


class BulkEncoder:
    """Gets ids as arrays, from tokenizers 1 or else from fastokens, if that agrees with the tokenizer on a probe."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self._spec: str | None = None
        self._keeps_ascii = codec.encode(string.printable.removesuffix("\v\f").encode()) is not None
        self._keeps_unicode = self._keeps_ascii and codec.encode(_CHANGED_BY_NORMALISERS.encode()) is not None
        backend = backend_of(codec.tokenizer)
        if not isinstance(backend, HuggingFaceBackend):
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
        """The ids of plain text that has `size` bytes, and whether they spell that text."""
        return self.encode_batch([(text, size)])[0]

    def encode_batch(self, texts: Sequence[tuple[str, int]]) -> list[tuple[NDArray[Any], bool]]:
        if self._spec is None:
            return [self._slowly(*each) for each in texts]
        try:
            quick = self._fast([text for text, _size in texts])
        except ValueError:  # a byte that the vocabulary lacks, or a limit of its regular expressions
            if half := len(texts) // 2:
                return self.encode_batch(texts[:half]) + self.encode_batch(texts[half:])
            return [self._slowly(*texts[0])]
        return [
            (ids, True) if self._spells(ids, *each) else self._slowly(*each)
            for ids, each in zip(quick, texts, strict=True)
        ]

    def _slowly(self, text: str, size: int) -> tuple[NDArray[Any], bool]:
        ids = np.array(self.codec.encode_unchecked(text), dtype=np.uint32)
        return ids, self._spells(ids, text, size)

    def _spells(self, ids: NDArray[Any], text: str, size: int) -> bool:
        """The size shows a dropped byte. A normaliser can keep the size, so its text is spelled out and compared."""
        if self.codec.byte_counts.take(ids).sum() != size:
            return False
        is_kept = self._keeps_ascii if text.isascii() else self._keeps_unicode
        return is_kept or self.codec.spell(ids.tolist()) == text.encode()

    @cached_property
    def _fast(self) -> BatchEncoder:
        return _with_tokenizers_1(self._spec or "") if IS_COMPILED else _WithFastokens(self._spec or "")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fast"}


def _with_tokenizers_1(spec: str) -> BatchEncoder:
    encode = tokenizers.Tokenizer.from_str(spec).compile().encode

    def encode_one(text: str) -> NDArray[Any]:
        encoding = encode(text, add_special_tokens=False, encode_special_tokens=True)
        return np.from_dlpack(encoding.ids_dlpack).astype(np.uint32)

    return lambda texts: list(map(encode_one, texts))


class _WithFastokens:
    """fastokens remembers every word that it has seen, with no bound. So it is loaded anew now and then."""

    def __init__(self, spec: str) -> None:
        import fastokens

        self._load = lambda: fastokens.Tokenizer.from_json_str(spec)
        self._tokenizer, self._texts, self._characters = self._load(), 0, 0

    def __call__(self, texts: list[str]) -> list[NDArray[Any]]:
        if self._texts > _TEXTS_PER_LOAD or self._characters > _CHARACTERS_PER_LOAD:
            self._tokenizer = None  # so that the two are not held at once
            self._tokenizer, self._texts, self._characters = self._load(), 0, 0
        self._texts += len(texts)
        self._characters += sum(map(len, texts))
        ids, offsets = self._tokenizer.encode_batch_flat(texts, split_special_tokens=True)
        flat = np.frombuffer(ids, dtype=np.uint32)
        return [flat[start:stop] for start, stop in pairwise(np.frombuffer(offsets, dtype=np.uint64).tolist())]
