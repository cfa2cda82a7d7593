"""One rank of a rehearsed job: `nemo-fim train` on the pretend GPU."""

import json
import os
import signal
import sys

import tests.rehearsal.pretend_gpu  # noqa: F401

# isort: split
import torch
from megatron.core.dist_checkpointing.strategies.filesystem_async import FileSystemWriterAsync
from nemo.collections.nlp.models.language_modeling.megatron_gpt_model import MegatronGPTModel

from nemo_fim.hosts.nemo import train
from nemo_fim.hosts.nemo.wrapping import around


def main():
    sys.argv.append("trainer.accelerator=cpu")  # the one setting that is not the GPU's
    train.main()


def record(folder):
    """Notes what the job really ran with, and how many bytes its last save copied to the host."""
    facts = {}

    def note(**more):
        facts.update(more)
        (folder / f"facts{torch.distributed.get_rank()}.json").write_text(json.dumps(facts))

    @around(MegatronGPTModel, "on_train_batch_end")
    def note_the_setup(original, model, *arguments):
        decoder = model.get_model_module_list()[0].decoder
        attention = decoder.layers[0].self_attention
        note(
            layer=type(attention.linear_qkv).__name__,
            dtype=str(attention.linear_qkv.weight.dtype),
            sequence_parallel=attention.linear_qkv.sequence_parallel,
            window=getattr(attention.core_attention, "window_size", None),
            norms={name: each.tolist() for name, each in decoder.named_parameters() if "norm" in name},
            optimizer=type(model._optimizer).__name__,
            rates=[group["lr"] for group in model._optimizer.param_groups],
            metrics=list(model.trainer.callback_metrics),
        )
        if os.environ.get("SIGTERM_AFTER_STEPS") == str(model.trainer.global_step):
            os.kill(os.getpid(), signal.SIGTERM)
        return original(model, *arguments)

    def preload_tensors(buckets, non_blocking=True, original=FileSystemWriterAsync.preload_tensors):
        note(saved_bytes=sum(tensor.nbytes for *_, (_, tensors) in buckets for _, tensor in tensors))
        return original(buckets, non_blocking)

    FileSystemWriterAsync.preload_tensors = staticmethod(preload_tensors)


if __name__ == "__main__":
    main()
