"""Runs Bridge's trainer in forked ranks, since it takes long to import, and records what each rank did."""

import json
import multiprocessing
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.stacks import pretend_bridge  # noqa: F401

# isort: split
from megatron.bridge.training import gpt_step, train

from nemo_fim.cli.main import main
from tests.support.forking import _wait_for_all
from tests.support.training import environment

NO_GPU = ("dist.distributed_backend=gloo", "model.gradient_accumulation_fusion=false")
SMALL = ("model.seq_length=64", "train.global_batch_size=4", "dataset.num_workers=0", "optimizer.lr=3e-3")
EXACT = ("mixed_precision=null", "optimizer.bf16=false", "model.hidden_dropout=0", "model.attention_dropout=0")


@dataclass
class Job:
    status: int
    output: str
    records: Path

    def succeeded(self):
        assert self.status == 0, self.output[-5000:]
        return self

    def refused(self):
        assert (self.status, self.rows("loss")) == (2, []), self.output[-5000:]
        return self.output

    def rows(self, name):
        """Of the first rank that has any."""
        paths = sorted(self.records.glob(f"{name}-*"))
        return [json.loads(line) for path in paths[:1] for line in path.read_text().splitlines()]

    def samples(self, key="tokens"):
        return [sample for batch in self.rows(key) for sample in batch]


def train_command(records, model, data, out, *overrides, ranks=1):
    arguments = ["train", "--host", "bridge", model, data, "--out", out, *NO_GPU, *SMALL, *overrides]
    return run_ranks(records, lambda: sys.exit(main(list(map(str, arguments)))), ranks)


def run_ranks(records, work, ranks=1):
    records.mkdir()
    shared = environment(records, WORLD_SIZE=str(ranks), CUDA_DEVICE_MAX_CONNECTIONS="1")
    processes = [
        multiprocessing.get_context("fork").Process(target=_run_rank, args=(records, work, shared, rank))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    return Job(_wait_for_all(processes), (records / "output.log").read_text(), records)


def _run_rank(records, work, variables, rank):
    sys.stdout = sys.stderr = (records / "output.log").open("a", buffering=1)
    os.chdir(records)
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    get_batch, train_step = gpt_step.get_batch, train.train_step

    def record(name, value):
        if value is not None and torch.is_grad_enabled():
            with (records / f"{name}-{rank}").open("a") as file:
                print(json.dumps(value.tolist()), file=file)

    def recording_batch(*arguments, **keywords):
        batch = get_batch(*arguments, **keywords)
        for name, tensor in zip(("tokens", "labels", "loss_mask"), batch, strict=False):
            record(name, tensor)
        return batch

    def recording_step(*arguments, **keywords):
        result = train_step(*arguments, **keywords)
        record("loss", result[0].get("lm loss"))
        return result

    gpt_step.get_batch, train.train_step = recording_batch, recording_step
    work()
