"""Completes the keys of a job's model that depend on one another."""

from omegaconf import DictConfig, OmegaConf

from nemo_fim.errors import FIMError
from nemo_fim.planning.estimates import APEX_OPTIMIZER, MCORE_OPTIMIZER


def fit_model(config: DictConfig) -> None:
    """Changes the config in place. A second call changes nothing."""
    _fit_length(config.model)
    _fit_optimizer(config)
    if config.model.get("sequence_parallel") and config.model.get("tensor_model_parallel_size", 1) == 1:
        config.model.sequence_parallel = False  # NeMo means to do this too, but fails before it gets there


def _fit_optimizer(config: DictConfig) -> None:
    if OmegaConf.select(config, "model.optim.name") != MCORE_OPTIMIZER:
        return
    if str(config.trainer.get("precision")) in ("16", "16-mixed"):
        config.model.optim.name = APEX_OPTIMIZER  # NeMo does not give megatron-core's optimizer its loss scale
    elif config.trainer.get("gradient_clip_val") is None:
        config.trainer.gradient_clip_val = 0.0  # megatron-core's way to say that there is no clipping


def _fit_length(model: DictConfig) -> None:
    length = model.data.seq_length
    if model.get("imported") and model.position_embedding_type == "learned_absolute":
        if length > model.max_position_embeddings:
            raise FIMError(
                f"model.encoder_seq_length is {length}, but the imported model has learned "
                f"{model.max_position_embeddings} positions. Set it to at most that."
            )
        # NeMo sizes the table of positions by encoder_seq_length, and the weights have all of it.
        model.data.seq_length, model.encoder_seq_length = length, model.max_position_embeddings
    if (window := model.get("window_size")) and length <= window[0] + 1 and not model.get("transformer_engine"):
        model.unreached_window_size, model.window_size = list(window), None  # `export` still needs it
