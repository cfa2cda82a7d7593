"""Replaces what Megatron-LM's `pretrain()` takes from CUDA. Only `--cpu-stand-ins` installs these."""

import functools
import sys
from contextlib import nullcontext

import torch

from nemo_fim.hosts.cpu.cuda import do_nothing, replace, stand_in_for_cuda

_FLAGS = (
    "--distributed-backend=gloo", "--transformer-impl=local", "--use-cpu-initialization", "--no-persist-layer-norm",
    "--no-masked-softmax-fusion", "--no-gradient-accumulation-fusion", "--no-rope-fusion",
)  # fmt: skip


class _Stream:
    __init__ = wait_stream = synchronize = do_nothing


def install() -> None:
    from megatron.training import arguments, training

    sys.argv += _FLAGS
    stand_in_for_cuda(("arange", "empty", "full", "ones", "tensor", "zeros"))
    replace(torch.cuda, device_count=lambda: 1, is_current_stream_capturing=lambda: False)
    replace(torch.cuda, Stream=_Stream, current_stream=_Stream, stream=lambda stream: nullcontext())
    replace(training, initialize_megatron=functools.partial(training.initialize_megatron, allow_no_cuda=True))
    replace(arguments, get_device_arch_version=lambda: 10)  # earlier GPUs have rules of their own for TP
    replace(training, set_jit_fusion_options=do_nothing, warmup_training_kernels=do_nothing)
