"""Which tensor, pipeline and data parallel layouts a model can take in NeMo 2.4."""

from collections.abc import Iterator

from omegaconf import DictConfig

from nemo_fim.errors import FIMError
from nemo_fim.planning.estimates import MCORE_OPTIMIZER

_UNEVEN_PIPELINE_KEYS = (
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


def check_layout(config: DictConfig, world_size: int) -> None:
    model = config.model
    if model.get("window_size") and not model.get("transformer_engine"):
        raise FIMError(
            "model.window_size needs Transformer Engine, which is off: megatron-core's own attention has no sliding "
            "window. Set model.transformer_engine=true on a GPU, or model.window_size=null."
        )
    if (model.get("virtual_pipeline_model_parallel_size") or 1) > 1:
        raise FIMError("NeMo 2.4 has no virtual pipeline. Set model.virtual_pipeline_model_parallel_size=null.")
    tensor, pipeline = model.get("tensor_model_parallel_size", 1), model.get("pipeline_model_parallel_size", 1)
    length, positions = model.data.seq_length, model.encoder_seq_length
    if length > positions:
        raise FIMError(f"model.data.seq_length is {length}, but encoder_seq_length is {positions}. Make them equal.")
    problem = next(layout_problems(model, world_size, tensor, pipeline), None)
    if problem is None:
        return
    sizes = [size for size in range(1, world_size + 1) if world_size % size == 0]
    working = [f"TP {t} × PP {p}" for t in sizes for p in sizes if not any(layout_problems(model, world_size, t, p))]
    advice = (
        f"On {world_size} ranks these work: {', '.join(working)}." if working else f"None works on {world_size} ranks."
    )
    raise FIMError(
        f"TP {tensor} × PP {pipeline} is not possible: {problem}. {advice} The keys are "
        "model.tensor_model_parallel_size, model.pipeline_model_parallel_size, trainer.devices and trainer.num_nodes."
    )


def layout_problems(model: DictConfig, world_size: int, tensor: int, pipeline: int) -> Iterator[str]:
    ranks = tensor * pipeline * model.get("context_parallel_size", 1)
    if min(tensor, pipeline) < 1 or world_size % ranks:
        yield f"one model needs {ranks} ranks, and the job has {world_size}"
        return
    if model.num_attention_heads % tensor:
        yield f"TP must divide model.num_attention_heads ({model.num_attention_heads})"
    if (groups := model.get("num_query_groups")) and groups % tensor:
        yield f"in this megatron-core, TP must divide model.num_query_groups ({groups})"
    if model.get("sequence_parallel") and model.data.seq_length % tensor:
        yield f"with model.sequence_parallel, TP must divide model.data.seq_length ({model.data.seq_length})"
    if model.get("qk_layernorm") and tensor > 1 and model.optim.get("name") != MCORE_OPTIMIZER:
        yield f"only model.optim.name={MCORE_OPTIMIZER} sums the gradients of model.qk_layernorm over TP ranks"
    if model.num_layers % pipeline and not any(model.get(key) for key in _UNEVEN_PIPELINE_KEYS):
        yield f"PP must divide model.num_layers ({model.num_layers})"
    if model.global_batch_size % (model.micro_batch_size * (copies := world_size // ranks)):
        yield (
            f"model.global_batch_size ({model.global_batch_size}) must be a multiple of model.micro_batch_size "
            f"({model.micro_batch_size}) × {copies} data-parallel ranks"
        )
