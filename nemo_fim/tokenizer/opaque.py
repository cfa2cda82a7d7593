"""A tokenizer that is known only through its encode and decode methods."""

from collections.abc import Callable
from typing import Any

from nemo_fim.tokenizer.backend import Encoder

# Stands for a token with no text of its own. Not being a character, it is never cut or encoded again.
_UNREADABLE = b"\x80"


def method(host: Any, *names: str) -> Callable[..., Any] | None:
    return next((getattr(host, name) for name in names if hasattr(host, name)), None)


def host_encode(host: Any, text: str) -> list[int]:
    """The ids that a NeMo, transformers or Megatron tokenizer gives a text."""
    if hasattr(host, "text_to_ids"):
        ids = host.text_to_ids(text)
    elif hasattr(host, "convert_tokens_to_ids"):
        ids = host.encode(text, add_special_tokens=False, verbose=False)
    else:
        ids = host.tokenize(text)
    return [int(token) for token in ids]


class OpaqueBackend:
    merges_locally = adds_bos = False

    def __init__(self, host: Any) -> None:
        self._host = host
        added = getattr(host, "special_token_to_id", {})
        self._added = {name: token for name, token in added.items() if isinstance(name, str)}
        self.special = frozenset(self._added.values())
        anchor = self.encode("a")
        self.spellings = [self._spell(token, anchor) or _UNREADABLE for token in range(host.vocab_size)]
        for name, token in self._added.items():
            self.spellings[token] = name.encode()

    def _spell(self, token: int, anchor: list[int]) -> bytes:
        """Decoded between two letters, since decoders strip white space."""
        decode = method(self._host, "ids_to_text", "detokenize")
        try:
            text = decode([*anchor, token, *anchor])[1:-1] if decode else ""
        except (KeyError, ValueError):
            return b""
        return b"" if "\ufffd" in text else text.encode()

    def token_id(self, name: str) -> int | None:
        ids = self.encode(name)
        return ids[0] if len(ids) == 1 else None

    def encode(self, text: str) -> list[int]:
        return [self._added[text]] if text in self._added else host_encode(self._host, text)

    def text_encoder(self, reserved: frozenset[int]) -> Encoder:
        def encode(text: str) -> list[int]:
            ids = host_encode(self._host, text)
            if len(text) < 2 or reserved.isdisjoint(ids):
                return ids
            # Halving breaks the name of a special token sooner or later.
            return encode(text[: len(text) // 2]) + encode(text[len(text) // 2 :])

        return encode
