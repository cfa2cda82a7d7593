"""Completes the keys of a job's model that depend on one another."""

from omegaconf import DictConfig

from nemo_fim.errors import FIMError


def fit_model(config: DictConfig) -> None:
    """Changes the config in place. A second call changes nothing."""
    model = config.model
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
