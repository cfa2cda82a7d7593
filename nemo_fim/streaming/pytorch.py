"""The stream as a PyTorch dataset, shared among ranks and loader workers."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from nemo_fim.streaming.peers import Peers, StoreAddress, store_address
from nemo_fim.streaming.stream import Bookmark, NumpyFIMStream, ReaderId


class FIMStream(NumpyFIMStream, torch.utils.data.IterableDataset):
    """Packed samples of `input_ids` and `labels`, as Hugging Face models take them. docs/stream.md has the options.

    Rank and world size default to those of `torch.distributed`. A rank that runs out before another goes on with
    samples that have no loss, so that all ranks take the same number of steps.
    """

    _inherited: tuple[int, int, StoreAddress | None] | None = None
    """What a spawned worker cannot ask torch.distributed."""

    def _job(self) -> tuple[int, int, StoreAddress | None]:
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size(), store_address()
        return (torch.utils.data.get_worker_info() and self._inherited) or (0, 1, None)

    def _reader_id(self) -> ReaderId:
        worker = torch.utils.data.get_worker_info()
        return ReaderId(*self._ranks or self._job()[:2], *((worker.id, worker.num_workers) if worker else ()))

    def _items(self, reader: ReaderId, position: Bookmark) -> Iterator[dict[str, Any]]:
        _rank, processes, address = self._job()
        peers = None
        if address and 1 < reader.world_size <= processes and self._epochs is not None:
            facts = (self._identity, position.first_epoch, self._epochs, self._max_samples, reader[1:])
            peers = Peers(address, hashlib.sha256(ascii(facts).encode()).hexdigest(), reader.rank, reader.world_size)
        for sample in self._samples(reader, position, peers and peers.announce):
            yield self._tensors(sample)
        if peers:
            peers.announce(position.served, is_final=True)
            while peers.has_more_than(position.served):
                position.served += 1
                yield self._tensors(None)

    def _tensors(self, sample: Any) -> dict[str, Any]:
        return {key: torch.from_numpy(array) for key, array in self._arrays(sample).items()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inherited": self._job()}
