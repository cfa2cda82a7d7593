"""One of two ranks that take a step together after each batch, as data-parallel training does."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from nemo_fim import FIMStream
from nemo_fim.hosts.ending import end_together
from tests.streaming.conftest import PLAIN

if __name__ == "__main__":
    source, rendezvous, rank, workers, context = sys.argv[1:]
    stream = FIMStream(source, **PLAIN, buffer_bytes=200)  # before the ranks are known, as trainers often do
    dist.init_process_group("gloo", rendezvous, timedelta(seconds=100), 2, int(rank))
    loader = torch.utils.data.DataLoader(stream, 3, num_workers=int(workers), multiprocessing_context=context or None)
    if rank == "0":
        next(iter(loader))  # a look at the data on one rank must not put the ranks out of step
    passes = []
    for _ in range(2):
        passes.append([])
        for batch in loader:
            dist.all_reduce(torch.ones(1))
            passes[-1].append(batch["labels"].tolist())
        dist.barrier()
    Path(f"{source}.{rank}").write_text(json.dumps(passes))
    end_together()
