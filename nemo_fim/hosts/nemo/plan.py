"""Plans a NeMo job on given hardware: its size, its length, and the layouts that fit."""

import copy
import math
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from nemo_fim.errors import FIMError
from nemo_fim.hosts.nemo.epochs import tokens_per_epoch
from nemo_fim.hosts.nemo.layout import layout_problems
from nemo_fim.planning.estimates import Estimator, Layout
from nemo_fim.planning.hardware import GPUS, GPUS_PER_NODE
from nemo_fim.tokenizer.loading import load_tokenizer

_MICRO_BATCHES = (1, 2, 4, 8)
_KNOWN_VOCABULARIES = {"bigcode/": 49152, "GPT2BPETokenizer": 50257}
"""So that a plan needs no download, and no access to a gated model."""


def plan_job(config: DictConfig, gpu_name: str, gpus: int, corpus_tokens: int | None) -> dict[str, Any]:
    model, gpu = config.model, GPUS[gpu_name]
    if gpus > GPUS_PER_NODE and gpus % GPUS_PER_NODE:
        raise FIMError(f"--gpus {gpus} does not fill nodes of {GPUS_PER_NODE}. Give a multiple of {GPUS_PER_NODE}.")
    for key, usual in (("num_moe_experts", None), ("context_parallel_size", 1), ("rampup_batch_size", None)):
        if model.get(key, usual) != usual:
            raise FIMError(f"plan has no estimate for model.{key}. Plan the job without it.")
    keys: Any = OmegaConf.to_container(model, resolve=True)
    estimator = Estimator(keys, _vocab_size(model), "32" not in str(config.trainer.get("precision")))
    steps = config.trainer.max_steps
    tokens = steps * model.global_batch_size * model.data.seq_length
    if corpus_tokens is None and model.data.get("data_prefix"):
        corpus_tokens = tokens_per_epoch(model.data)

    def estimated(layout: Layout) -> dict[str, Any]:
        memory = estimator.memory(layout)
        return {
            **layout._asdict(),
            "memory": memory,
            "host_memory": estimator.host_memory(layout, GPUS_PER_NODE),
            "fits": memory["total"] <= gpu.gigabytes * 1e9,
            "hours": [seconds / 3600 for seconds in estimator.seconds(layout, gpu, tokens)],
            "overrides": _overrides(layout, gpus),
        }

    roomy = 0.85 * gpu.gigabytes * 1e9
    possible = {layout: estimated(layout) for layout in _layouts(model, gpus, model.micro_batch_size)}
    # The time model does not see TP's communication or a larger micro-batch's gain, so they break ties, with headroom.
    fitting = sorted(
        (each for each in possible.values() if each["fits"]),
        key=lambda each: (each["hours"][0], each["tensor"], each["memory"]["total"] > roomy, -each["micro_batch"]),
    )
    tensor, pipeline = (model.get(f"{kind}_model_parallel_size", 1) for kind in ("tensor", "pipeline"))
    own = Layout(tensor, pipeline, gpus // max(tensor * pipeline, 1), model.micro_batch_size)
    smallest = min(possible.values(), key=lambda each: each["memory"]["total"], default=None)
    shown = possible.get(own) or next(iter(fitting), smallest)
    return {
        "parameters": estimator.parameters(max(tensor, 1)),
        "gpu": gpu_name,
        "gpus": gpus,
        "steps": steps,
        "tokens": tokens,
        "epochs": corpus_tokens and tokens / corpus_tokens,
        "configured": possible.get(own),
        "problem": next(layout_problems(model, gpus, tensor, pipeline), None),
        "layouts": fitting,
        "smallest": smallest,
        "host_memory": shown and shown["host_memory"],
    }


def _layouts(model: DictConfig, gpus: int, own_micro_batch: int) -> Iterator[Layout]:
    trial = copy.deepcopy(model)
    sizes = [size for size in range(1, gpus + 1) if gpus % size == 0]
    for trial.micro_batch_size in sorted({*_MICRO_BATCHES, own_micro_batch}):
        for tensor in (size for size in sizes if size <= GPUS_PER_NODE):
            for pipeline in sizes:
                if not any(layout_problems(trial, gpus, tensor, pipeline)):
                    yield Layout(tensor, pipeline, gpus // (tensor * pipeline), trial.micro_batch_size)


def _overrides(layout: Layout, gpus: int) -> list[str]:
    return [
        f"trainer.num_nodes={math.ceil(gpus / GPUS_PER_NODE)}",
        f"trainer.devices={min(gpus, GPUS_PER_NODE)}",
        f"model.tensor_model_parallel_size={layout.tensor}",
        f"model.pipeline_model_parallel_size={layout.pipeline}",
        f"model.micro_batch_size={layout.micro_batch}",
    ]


def _vocab_size(model: DictConfig) -> int:
    name = model.tokenizer.get("model") or model.tokenizer.get("type") or ""
    known = next((size for start, size in _KNOWN_VOCABULARIES.items() if name.startswith(start)), None)
    try:
        return model.get("override_vocab_size") or known or load_tokenizer(name).vocab_size
    except FIMError as error:
        raise FIMError(f"{error} To plan without it, add +model.override_vocab_size=N.") from None
