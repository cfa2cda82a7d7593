"""Tells a rank that has run out whether another still has samples, through torch.distributed's store.

A stream repeats, so "this reader has at least n samples" stays true. That needs no collective call, and so it works
in a loader's workers.
"""

import logging
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_SECONDS_TO_START, _SECONDS_STALLED = 60, 1800


@dataclass(frozen=True)
class StoreAddress:
    """A store itself survives neither a fork nor pickling."""

    host: str | None
    port_or_path: Any

    def connect(self) -> Any:
        if self.host is None:
            return dist.FileStore(self.port_or_path, -1)
        return dist.TCPStore(
            self.host, self.port_or_path, is_master=False, timeout=timedelta(seconds=_SECONDS_TO_START)
        )


def store_address() -> StoreAddress | None:
    store: Any = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return StoreAddress(store.host, store.port)
    return StoreAddress(None, store.path) if hasattr(store, "path") else None


class Peers:
    """The readers that have this one's worker number on the other ranks."""

    def __init__(self, address: StoreAddress, name: str, rank: int, world_size: int) -> None:
        self._store = dist.PrefixStore(f"nemo_fim/{name}", address.connect())
        self._rank, self._others, self._most = rank, set(range(world_size)) - {rank}, 0
        self.announce(0)

    def announce(self, samples: int, is_final: bool = False) -> None:
        try:
            self._store.set(f"{self._rank}/{'total' if is_final else 'least'}", str(samples))
        except RuntimeError:  # the rank that keeps the store has ended
            self._others.clear()

    def has_more_than(self, samples: int) -> bool:
        """Block until a peer reports more samples, or all peers finish."""
        began = time.monotonic()
        while self._most <= samples and self._others:
            for rank in sorted(self._others):
                self._ask(rank, time.monotonic() - began)
            time.sleep(_POLL_SECONDS * (self._most <= samples))
        return self._most > samples

    def _ask(self, rank: int, waited: float) -> None:
        try:
            kind = next((kind for kind in ("total", "least") if self._store.check([f"{rank}/{kind}"])), None)
            self._most = max(self._most, int(self._store.get(f"{rank}/{kind}")) if kind else 0)
        except RuntimeError:
            kind = "total"
        if kind != "total" and waited > (_SECONDS_STALLED if kind else _SECONDS_TO_START):
            logger.warning(
                "Rank %d is not reading this stream, so its share is not served. Give every rank the same stream and "
                "worker count, or read it all here with rank=0, world_size=1.",
                rank,
            )
            kind = "total"
        if kind == "total":
            self._others.remove(rank)
