"""Mends NeMo 2.4's use of megatron-core's distributed optimizer, and keeps Apex's for the runs that began with it."""

import functools
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallel
from nemo.collections.nlp.models.language_modeling.megatron_gpt_model import MegatronGPTModel
from nemo.core.optim.mcore_optim import McoreDistributedOptimizer
from nemo.core.optim.optimizers import AVAILABLE_OPTIMIZERS
from nemo.utils import logging
from omegaconf import DictConfig

from nemo_fim.errors import FIMError
from nemo_fim.hosts.nemo.gpu_stack import CONTAINER
from nemo_fim.hosts.nemo.wrapping import around
from nemo_fim.planning.estimates import APEX_OPTIMIZER, MCORE_OPTIMIZER


@functools.cache
def install() -> None:
    around(MegatronGPTModel, "__init__")(_keep_apex_for_its_checkpoints)
    around(MegatronGPTModel, "setup_optimization")(_spare_biases_and_norms)
    around(MegatronGPTModel, "optimizer_step")(_log_gradient_norm)
    around(MegatronGPTModel, "on_save_checkpoint")(_gather_weights_first)
    around(MegatronGPTModel, "save_to")(_gather_weights_first)
    around(McoreDistributedOptimizer, "step")(_step_all_groups)
    around(McoreDistributedOptimizer, "load_state_dict")(_load_groups_in_own_order)


def _keep_apex_for_its_checkpoints(initialize: Any, model: Any, cfg: DictConfig, trainer: Any) -> None:
    checkpoint = trainer and trainer.ckpt_path
    if checkpoint and cfg.optim.get("name") == MCORE_OPTIMIZER and _holds_apex_state(str(checkpoint)):
        cause = f"{checkpoint} holds the state of Apex's {APEX_OPTIMIZER}, which {MCORE_OPTIMIZER} cannot read"
        if APEX_OPTIMIZER not in AVAILABLE_OPTIMIZERS:
            raise FIMError(f"{cause}, and this Apex lacks that optimizer. Resume in {CONTAINER}.")
        logging.warning(f"nemo-fim: {cause}, so this run keeps Apex's.")
        cfg.optim.name = APEX_OPTIMIZER
    initialize(model, cfg, trainer)


def _holds_apex_state(checkpoint: str) -> bool:
    folders = (Path(checkpoint.removesuffix(".ckpt")), Path(checkpoint))
    if (folder := next((each for each in folders if (each / "common.pt").is_file()), None)) is None:
        return False
    state = (dist_checkpointing.load_common_state_dict(folder).get("optimizer_states") or [{}])[0]
    return isinstance(state, dict) and "step" in state.get("state", {})  # the others count steps by parameter or group


def _spare_biases_and_norms(set_up: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    """megatron-core exempts them from weight decay through `wd_mult`, which NeMo's schedulers do not read."""
    result = set_up(model, *arguments, **keywords)
    if model.use_mcore_dist_optim and not model.cfg.get("do_layer_norm_weight_decay"):
        for group in model._optimizer.param_groups:
            group["weight_decay"] *= group["wd_mult"]
    return result


def _log_gradient_norm(step: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
    """NeMo logs it for the other optimizers only."""
    step(model, *arguments, **keywords)
    if (norm := getattr(model._optimizer, "gradient_norm", None)) is not None:
        model.log("grad_norm", norm, rank_zero_only=True, batch_size=1)


def _gather_weights_first(save: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    """A step updates only this rank's share. With `overlap_param_sync`, the rest arrives in the next forward pass.

    A save that no validation precedes, as on SIGTERM or at a time limit, would hold the rest as it was a step ago.
    """
    for chunk in model.model if isinstance(model.model, list) else ():
        if isinstance(chunk, DistributedDataParallel) and chunk.ddp_config.overlap_param_gather:
            chunk.start_param_sync(force_sync=True)
    return save(model, *arguments, **keywords)


def _step_all_groups(step: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
    """Adam counts no steps for a group of which this rank has no share, yet all resume from the first rank's counts."""
    loss, optimizer.gradient_norm, zeros = step(optimizer, *arguments, **keywords)
    if steps := max(group.get("step", 0) for group in optimizer.param_groups):
        for group in optimizer.param_groups:
            group["step"] = steps
    return loss, optimizer.gradient_norm, zeros


def _load_groups_in_own_order(load: Any, optimizer: Any, state: Any) -> None:
    """The saved groups are in the first stage's order. A stage that begins with a norm has them the other way round."""
    if "optimizer" in state:  # a model with experts has several optimizers instead
        order = [group["wd_mult"] for group in optimizer.param_groups]
        state["optimizer"]["param_groups"].sort(key=lambda group: order.index(group["wd_mult"]))
    load(optimizer, state)
