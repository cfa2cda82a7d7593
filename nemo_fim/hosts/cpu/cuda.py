"""Sends what megatron-core asks of CUDA to the CPU."""

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch


def do_nothing(*arguments: Any, **keywords: Any) -> None:
    return None


def replace(target: Any, **replacements: Any) -> None:
    owner = importlib.import_module(target) if isinstance(target, str) else target
    for name, value in replacements.items():
        setattr(owner, name, value)


def stand_in_for_cuda(factories: Iterable[str] = ("empty", "ones", "tensor", "zeros")) -> None:
    def without_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def make(*arguments: Any, **keywords: Any) -> torch.Tensor:
            if "cuda" in str(keywords.get("device")):
                del keywords["device"]
            return factory(*arguments, **keywords)

        return make

    def get_state(*arguments: Any, **keywords: Any) -> torch.Tensor:
        return torch.get_rng_state()

    def set_state(state: torch.Tensor, *arguments: Any, **keywords: Any) -> None:
        torch.set_rng_state(state)

    torch.compiler.set_stance("force_eager")  # fused functions would need a C++ compiler and minutes
    # On its first use, `with torch.device(...)` stores the list of factories that it applies to. Use it once now:
    # if that list held our wrappers in place of torch's own functions, the chosen device would be silently ignored.
    with torch.device("cpu"):
        torch.empty(0)
    replace(torch, **{name: without_cuda(getattr(torch, name)) for name in factories})
    replace(torch.cuda, current_device=lambda: "cpu", FloatTensor=torch.FloatTensor)
    replace(torch.cuda, **dict.fromkeys(("set_device", "synchronize", "Stream"), do_nothing))
    replace(
        torch.cuda, manual_seed=torch.default_generator.manual_seed, get_rng_state=get_state, set_rng_state=set_state
    )
    replace(torch.Tensor, cuda=lambda tensor, *arguments, **keywords: tensor)
    replace("megatron.core.tensor_parallel.random", _get_cuda_rng_state=get_state, _set_cuda_rng_state=set_state)
