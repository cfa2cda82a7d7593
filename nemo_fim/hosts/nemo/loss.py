"""With `model.data.loss_average: global_batch`, every trained token of a step weighs the same."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_num_microbatches

from nemo_fim.hosts.nemo.wrapping import around


def install(model_class: type) -> None:
    """NeMo divides each micro-batch's loss by its own count of trained tokens, and then averages the micro-batches.

    Dividing each by their mean count instead makes that average the mean over all the tokens.
    """

    @around(model_class, "fwd_bwd_step")
    def count_tokens_first(original: Any, model: Any, batches: Iterator[Any], *arguments: Any, **keywords: Any) -> Any:
        model.mean_trained_tokens = None
        if model.cfg.data.get("loss_average") == "global_batch":
            fetched = [next(batches) for _ in range(get_num_microbatches())]
            model.mean_trained_tokens, batches = _mean_trained_tokens(fetched), iter(fetched)
        return original(model, batches, *arguments, **keywords)

    @around(model_class, "get_batch_on_this_context_parallel_rank")
    def use_the_mean_count(original: Any, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        batch = original(model, batch)
        if getattr(model, "mean_trained_tokens", None) is not None:
            batch["num_valid_tokens_in_ub"] = model.mean_trained_tokens
        return batch


def _mean_trained_tokens(fetched: list[Any]) -> torch.Tensor:
    """Over the micro-batches of every data-parallel rank. Lightning gives each with its index, as a tuple."""
    masks = [(each[0] if isinstance(each, tuple) else each)["loss_mask"] for each in fetched]
    total = torch.stack([mask.count_nonzero() for mask in masks]).sum().cuda()
    torch.distributed.all_reduce(total, group=parallel_state.get_data_parallel_group())
    return total.clamp(min=1) / (len(masks) * parallel_state.get_data_parallel_world_size())
