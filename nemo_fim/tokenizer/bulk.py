"""Encodes whole files quickly, with the ids of the user's own tokenizer."""

import json
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_fim.tokenizer.adapter import backend_of
from nemo_fim.tokenizer.codec import Codec
from nemo_fim.tokenizer.huggingface import HuggingFaceBackend
from nemo_fim.tokenizer.probe import PROBE

logger = logging.getLogger(__name__)


class BulkEncoder:
    """Uses fastokens if it is installed and agrees with the tokenizer on a probe text."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self._spec: str | None = None
        backend = backend_of(codec.tokenizer)
        if not isinstance(backend, HuggingFaceBackend):
            return
        spec = backend.text_spec(codec.special)
        probe = PROBE + "".join(f"a{token['content']} {token['content']}\n" for token in spec["added_tokens"][:500])
        self._spec = json.dumps(spec)
        try:
            agrees = self._fast(probe).tolist() == codec.encode_unchecked(probe)
        except (ImportError, ValueError) as error:
            logger.info("Encoding with tokenizers, which is slower than fastokens: %s", error)
            agrees = False
        if not agrees:
            self._spec = None

    def encode(self, text: str, size: int) -> tuple[NDArray[Any], bool]:
        """The ids of plain text that has `size` bytes, and whether they spell as many."""
        if self._spec is not None:
            try:
                ids = self._fast(text)
                if self.codec.byte_counts.take(ids).sum() == size:
                    return ids, True
            except ValueError:  # a byte that the vocabulary lacks, or a limit of its regular expressions
                pass
        ids = np.array(self.codec.encode_unchecked(text), dtype=np.uint32)
        return ids, bool(self.codec.byte_counts.take(ids).sum() == size)

    @cached_property
    def _fast(self) -> Callable[[str], NDArray[np.uint32]]:
        import fastokens

        encode = fastokens.Tokenizer.from_json_str(self._spec or "").encode_batch_flat
        return lambda text: np.frombuffer(encode([text], split_special_tokens=True)[0], dtype=np.uint32)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fast"}
