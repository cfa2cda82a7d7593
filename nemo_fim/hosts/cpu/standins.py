"""Replaces what NeMo's trainer takes from CUDA, Apex and Transformer Engine. Only `+platform=cpu` installs these."""

import functools
import importlib
import os
import types
from collections.abc import Callable
from typing import Any

import torch

from nemo_fim.hosts.cpu.optimizer import CheckpointableAdamW


@functools.cache
def install() -> None:
    os.environ.setdefault("NVIDIA_PYTORCH_VERSION", "25.06")  # NeMo parses it without checking that it is set
    torch.compiler.set_stance("force_eager")  # fused functions would need a C++ compiler and minutes
    _stand_in_for_cuda()
    _stand_in_for_cuda_random_state()
    _stand_in_for_apex()
    _stand_in_for_transformer_engine()


def _do_nothing(*arguments: Any, **keywords: Any) -> None:
    return None


def _replace(target: Any, **replacements: Any) -> None:
    owner = importlib.import_module(target) if isinstance(target, str) else target
    for name, value in replacements.items():
        setattr(owner, name, value)


def _stand_in_for_cuda() -> None:
    def without_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def make(*arguments: Any, **keywords: Any) -> torch.Tensor:
            if "cuda" in str(keywords.get("device")):
                del keywords["device"]
            return factory(*arguments, **keywords)

        return make

    # NeMo compiles some functions with TorchScript on import, and needs the real factories for that.
    importlib.import_module("nemo.collections.nlp.models.language_modeling.megatron_gpt_model")
    _replace(torch, **{name: without_cuda(getattr(torch, name)) for name in ("empty", "ones", "tensor", "zeros")})
    _replace(torch.cuda, current_device=lambda: "cpu", FloatTensor=torch.FloatTensor)
    _replace(torch.cuda, **dict.fromkeys(("set_device", "synchronize", "Stream"), _do_nothing))
    _replace(torch.Tensor, cuda=lambda tensor, *arguments, **keywords: tensor)


def _stand_in_for_cuda_random_state() -> None:
    from megatron.core.tensor_parallel import random
    from nemo.collections.nlp.modules.common.megatron import megatron_init

    def get_state(*arguments: Any, **keywords: Any) -> torch.Tensor:
        return torch.get_rng_state()

    def set_state(state: torch.Tensor, *arguments: Any, **keywords: Any) -> None:
        torch.set_rng_state(state)

    def seed_with_tracker(seed: int, seed_torch: Callable[[int], None] = megatron_init._set_random_seed) -> None:
        seed_torch(seed)
        random.model_parallel_cuda_manual_seed(torch.initial_seed())  # NeMo does this only if it sees a GPU

    _replace(torch.cuda, manual_seed=torch.default_generator.manual_seed, get_rng_state=get_state)
    _replace(random, _get_cuda_rng_state=get_state, _set_cuda_rng_state=set_state)
    _replace(megatron_init, _set_random_seed=seed_with_tracker)


def _stand_in_for_apex() -> None:
    from megatron.core import tensor_parallel
    from nemo.core.optim.mcore_optim import McoreDistributedOptimizer
    from nemo.core.optim.optimizers import AVAILABLE_OPTIMIZERS

    def total_norm(kernel: None, flag: Any, gradients: list[list[torch.Tensor]], each: bool) -> tuple[Any, None]:
        return torch.nn.utils.get_total_norm(gradients[0]), None

    class AbsentOptimizer:
        """Only ever the second argument of isinstance."""

    common = "nemo.collections.nlp.modules.common.megatron"
    mark_parameter = "set_defaults_if_not_set_tensor_model_parallel_attributes"
    _replace(f"{common}.build_model", **{mark_parameter: getattr(tensor_parallel, mark_parameter)})
    _replace(
        f"{common}.clip_grads", amp_C=types.SimpleNamespace(multi_tensor_l2norm=None), multi_tensor_applier=total_norm
    )
    _replace(f"{common}.utils", listify_model=lambda model: model if isinstance(model, list) else [model])
    _replace(f"{common}.utils", FusedLayerNorm=torch.nn.LayerNorm, FastLayerNorm=torch.nn.LayerNorm)
    _replace(f"{common}.utils", MixedFusedRMSNorm=torch.nn.RMSNorm)
    _replace(
        "nemo.collections.nlp.parts.nlp_overrides",
        HAVE_APEX=True,
        McoreDistributedOptimizer=McoreDistributedOptimizer,
        MegatronDistributedFusedAdam=AbsentOptimizer,
    )
    AVAILABLE_OPTIMIZERS["adamw"] = CheckpointableAdamW


def _stand_in_for_transformer_engine() -> None:
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    _replace(
        "nemo.collections.nlp.models.language_modeling.megatron_gpt_model",
        get_specs=lambda *arguments, **keywords: get_gpt_layer_local_spec(),
    )
