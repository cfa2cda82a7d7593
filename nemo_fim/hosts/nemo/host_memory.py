"""Warns, before the first step, when a save would not fit the node's memory."""

import functools
from typing import Any

from megatron.core import parallel_state
from nemo.collections.nlp.models.language_modeling.megatron_gpt_model import MegatronGPTModel
from nemo.utils import logging
from omegaconf import OmegaConf

from nemo_fim.hosts.nemo.wrapping import around
from nemo_fim.planning.estimates import MCORE_OPTIMIZER, Estimator, Layout
from nemo_fim.planning.hardware import node_memory


@functools.cache
def install() -> None:
    @around(MegatronGPTModel, "setup")
    def check_room_for_a_save(setup: Any, model: Any, stage: str | None = None) -> None:
        if stage == "fit" and model.trainer.is_global_zero and model.trainer.checkpoint_callback:
            _warn_if_short(model)
        setup(model, stage)


def _warn_if_short(model: Any) -> None:
    keys: Any = OmegaConf.to_container(model.cfg, resolve=True)
    layout = Layout(
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_data_parallel_world_size(with_context_parallel=True),
        model.cfg.micro_batch_size,
    )
    estimator = Estimator(keys, model.tokenizer.vocab_size, "32" not in str(model.trainer.precision))
    needed, available = estimator.host_memory(layout, model.trainer.num_devices)["total"], node_memory()
    if needed <= available:
        return
    remedies = "Ask for more memory (in Slurm, --mem=0), or split the model over more nodes."
    if not model.use_mcore_dist_optim:
        remedies += f" In a new run, model.optim.name={MCORE_OPTIMIZER} has each rank save only its share."
    logging.warning(
        f"nemo-fim: a save needs about {needed / 1e9:,.1f} GB of host memory on a node, and this job has "
        f"{available / 1e9:,.1f} GB there. It may be killed at its first checkpoint. {remedies}"
    )
