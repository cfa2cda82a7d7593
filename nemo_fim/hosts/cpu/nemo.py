"""Replaces what NeMo's trainer takes from CUDA, Apex and Transformer Engine. Only `+platform=cpu` installs these."""

import functools
import importlib
import os
import types
from collections.abc import Callable
from typing import Any

import torch

from nemo_fim.hosts.cpu.cuda import replace, stand_in_for_cuda
from nemo_fim.hosts.cpu.optimizer import CheckpointableAdamW


@functools.cache
def install() -> None:
    os.environ.setdefault("NVIDIA_PYTORCH_VERSION", "25.06")  # NeMo parses it without checking that it is set
    # NeMo compiles some functions with TorchScript on import, and needs torch's real factories for that.
    importlib.import_module("nemo.collections.nlp.models.language_modeling.megatron_gpt_model")
    stand_in_for_cuda()
    seed_without_a_gpu()
    stand_in_for_apex()
    _stand_in_for_transformer_engine()


def seed_without_a_gpu() -> None:
    from megatron.core.tensor_parallel import random
    from nemo.collections.nlp.modules.common.megatron import megatron_init

    def seed_with_tracker(seed: int, seed_torch: Callable[[int], None] = megatron_init._set_random_seed) -> None:
        seed_torch(seed)
        random.model_parallel_cuda_manual_seed(torch.initial_seed())  # NeMo does this only if it sees a GPU

    replace(megatron_init, _set_random_seed=seed_with_tracker)


def stand_in_for_apex() -> None:
    from megatron.core import tensor_parallel
    from nemo.core.optim.mcore_optim import McoreDistributedOptimizer
    from nemo.core.optim.optimizers import AVAILABLE_OPTIMIZERS

    def total_norm(kernel: None, flag: Any, gradients: list[list[torch.Tensor]], each: bool) -> tuple[Any, None]:
        return torch.nn.utils.get_total_norm(gradients[0]), None

    class AbsentOptimizer:
        """Only ever the second argument of isinstance."""

    common = "nemo.collections.nlp.modules.common.megatron"
    mark_parameter = "set_defaults_if_not_set_tensor_model_parallel_attributes"
    replace(f"{common}.build_model", **{mark_parameter: getattr(tensor_parallel, mark_parameter)})
    replace(
        f"{common}.clip_grads", amp_C=types.SimpleNamespace(multi_tensor_l2norm=None), multi_tensor_applier=total_norm
    )
    replace(f"{common}.utils", listify_model=lambda model: model if isinstance(model, list) else [model])
    replace(f"{common}.utils", FusedLayerNorm=torch.nn.LayerNorm, FastLayerNorm=torch.nn.LayerNorm)
    replace(f"{common}.utils", MixedFusedRMSNorm=torch.nn.RMSNorm)
    replace(
        "nemo.collections.nlp.parts.nlp_overrides",
        HAVE_APEX=True,
        McoreDistributedOptimizer=McoreDistributedOptimizer,
        MegatronDistributedFusedAdam=AbsentOptimizer,
    )
    AVAILABLE_OPTIMIZERS["adamw"] = CheckpointableAdamW


def _stand_in_for_transformer_engine() -> None:
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    def local_spec(name: str, config: Any, *others: Any, **keywords: Any) -> Any:
        # Of NeMo's specs, only this one has norms on queries and keys.
        return get_gpt_layer_local_spec(qk_layernorm=name == "decoder_block_gpt" and config.qk_layernorm)

    replace("nemo.collections.nlp.models.language_modeling.megatron_gpt_model", get_specs=local_spec)
