"""The tokenizer that `load_tokenizer` returns, and that every other kind is turned into."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_fim.tokenizer.backend import Backend
from nemo_fim.tokenizer.probe import PROBE


class Tokenizer:
    """Has what megatron-core's datasets ask of a tokenizer."""

    def __init__(
        self,
        backend: Backend,
        name: str,
        eod: int,
        bos: int | None,
        saved_settings: Mapping[str, Any] | None = None,
        companion_files: Iterable[Path] = (),
    ) -> None:
        self._backend = backend
        self._companion_files = tuple(companion_files)
        self._saved_settings = dict(saved_settings or {})
        self.name = name
        self.eod = eod
        self.bos = bos

    @property
    def vocab_size(self) -> int:
        return len(self._backend.spellings)

    def token_id(self, token: str) -> int | None:
        """The id of one token, or None if the vocabulary lacks it."""
        return self._backend.token_id(token)

    def tokenize(self, text: str) -> list[int]:
        """The tokenizer's own encoding, in which a special token's name becomes that token. Adds no BOS or EOS."""
        return self._backend.encode(text)

    def detokenize(self, ids: Iterable[int]) -> str:
        """The text of the ids, with special tokens spelled out and any dummy space kept."""
        spellings = self._backend.spellings
        return b"".join(spellings[token] for token in ids).decode(errors="replace")

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that agree on every id and on how text is split, however they were loaded."""
        digest = hashlib.sha256(b"\0".join(self._backend.spellings).replace("▁".encode(), b" "))
        digest.update(repr((self.eod, self.tokenize(PROBE))).encode())
        return digest.hexdigest()[:32]

    @property
    def unique_identifiers(self) -> dict[str, str]:
        return {"fingerprint": self.fingerprint}

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, vocab_size={self.vocab_size})"


def settings_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """What transformers saves in tokenizer_config.json."""
    return tokenizer._saved_settings


def companion_files(tokenizer: Tokenizer) -> tuple[Path, ...]:
    """The same vocabulary in other forms, which lay beside its file. Slow tokenizers and llama.cpp read them."""
    return tokenizer._companion_files


def with_changes(tokenizer: Tokenizer, **changes: Any) -> Tokenizer:
    """A copy in which some arguments of `Tokenizer` differ."""
    arguments: dict[str, Any] = {
        "backend": tokenizer._backend,
        "name": tokenizer.name,
        "eod": tokenizer.eod,
        "bos": tokenizer.bos,
        "saved_settings": tokenizer._saved_settings,
        "companion_files": tokenizer._companion_files,
    }
    return Tokenizer(**arguments | changes)


def opens_with_bos(tokenizer: Tokenizer) -> bool:
    """Whether transformers would put BOS before a text."""
    stated = tokenizer._saved_settings.get("add_bos_token")
    return tokenizer.bos is not None and (tokenizer._backend.adds_bos if stated is None else stated)


def backend_of(tokenizer: Tokenizer) -> Backend:
    """The library behind a tokenizer, for use inside this package."""
    return tokenizer._backend
