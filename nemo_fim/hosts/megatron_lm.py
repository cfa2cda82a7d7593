"""Megatron-LM's GPT pretraining with our dataset, for megatron-core 0.21, whose wheel has `megatron.training`."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from nemo_fim.corpus.manifest import is_requests
from nemo_fim.errors import FIMError, stopping_on_user_error
from nemo_fim.formats.settings import TOKEN_KEYS, parse_settings
from nemo_fim.hosts.cpu.environment import hide_gpu_stack

_THEIR_KEYS = ("rate", "spm_rate", "split_sample", "fragment_rate", "no_prefix")
_OUR_KEYS = {
    "format": str,
    "spans": str,
    "max_middle_chars": int,
    "language": str,
    "loss": str,
    "validation_rate": float,
}
_PER_TOKEN = "--calculate-per-token-loss"
_OTHER_DATASETS = ("sft", "use_varlen_dataset", "sequence_packing_scheduler", "dynamic_context_parallel")


@stopping_on_user_error()
def main() -> None:
    if "--cpu-stand-ins" in sys.argv:
        hide_gpu_stack()
    try:
        from megatron.core.enums import ModelType
        from megatron.training import argument_utils, arguments, global_vars, training
    except ImportError as error:
        raise FIMError(f"This script needs megatron-core 0.21 or later, which does not import ({error}).") from None
    from nemo_fim.hosts.ending import end_together

    # FIM is always on here. With --fim-data, Megatron-LM would refuse a rate of 0 and mock data.
    sys.argv = [argument for argument in sys.argv if argument != "--fim-data"]
    if any(is_requests(argument.rpartition("=")[2]) for argument in sys.argv):
        sys.argv.append(_PER_TOKEN)
    if "--cpu-stand-ins" in sys.argv:
        from nemo_fim.hosts.cpu import megatron_lm

        megatron_lm.install()
    args = arguments.parse_and_validate_args(_add_arguments, args_defaults={"tokenizer_type": "GPT2BPETokenizer"})
    parse_settings(_fim_block(args))
    if other := next((name for name in _OTHER_DATASETS if getattr(args, name, None)), None):
        raise FIMError(f"--{other.replace('_', '-')} needs another dataset than FIM's. Leave it out.")
    model, data = argument_utils.gpt_config_from_args(args), argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    global_vars.set_run_config(config)
    _build_datasets.is_distributed = True  # type: ignore[attr-defined]
    # The wheel has its index builder compiled, and no Makefile to do so again.
    if find_spec("megatron.core.datasets.helpers_cpp"):
        training.initialize_megatron = partial(training.initialize_megatron, skip_dependency_compilation=True)
    training.pretrain(config, _build_datasets, ModelType.encoder_or_decoder, _forward_step)
    end_together()


def _add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("nemo-fim")
    for key, kind in _OUR_KEYS.items():
        group.add_argument(f"--fim-{key.replace('_', '-')}", type=kind, help=f"`{key}` of the fim: block")
    group.add_argument("--fim-allow-changed-resume", action="store_true", help="resume though the samples differ")
    group.add_argument("--cpu-stand-ins", action="store_true", help="run with no GPU, for tests")
    # Unset, so that a named format can supply them.
    parser.set_defaults(**{f"fim_{key}": None for key in (*_THEIR_KEYS, *(f"{key}_token" for key in TOKEN_KEYS))})
    return parser


def _fim_block(args: argparse.Namespace) -> dict[str, Any]:
    import yaml

    block = {key: value for key in (*_THEIR_KEYS, *_OUR_KEYS) if (value := getattr(args, f"fim_{key}")) is not None}
    try:
        block |= {key: yaml.safe_load(block[key]) for key in ("format", "spans") if key in block}
    except yaml.YAMLError as error:
        raise FIMError(f"--fim-format and --fim-spans take a name, or YAML such as '{{line: 1}}': {error}") from None
    return block | {"extra_tokens": {key: getattr(args, f"fim_{key}_token") for key in TOKEN_KEYS}}


def _build_datasets(sizes: list[int], vp_stage: int | None = None) -> list[Any]:
    """On every rank. Samples are pure, so each reads its own copy and no batch need be broadcast."""
    from megatron.training import get_args
    from megatron.training.global_vars import get_run_config, get_train_state

    from nemo_fim.datasets.building import build_splits
    from nemo_fim.datasets.config import with_fim
    from nemo_fim.hosts import checks

    _kind, plain, _is_packed = get_run_config().data.builder_inputs()
    config = with_fim(plain, _fim_block(get_args()))
    datasets, job = build_splits(config, sizes), get_run_config()
    if datasets[0] is not None and not job.validation.skip_train:
        resumes_from = job.checkpoint.load if get_train_state().iteration else None
        run = checks.FolderRun(resumes_from, job.checkpoint.save, get_args().fim_allow_changed_resume)
        checks.check_embedding(datasets[0], job.tokenizer.padded_vocab_size, "--padded-vocab-size")
        checks.warn_of_uneven_tokens(datasets[0], get_args().calculate_per_token_loss, _PER_TOKEN, checks.default_log())
        checks.check_folder_run(datasets[0], sizes[0], run, "--fim-allow-changed-resume")
    return datasets


def _forward_step(batches: Iterator[dict[str, Any]], model: Any) -> tuple[Any, Any]:
    from megatron.core import parallel_state, utils
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.training.global_vars import get_run_config
    from megatron.training.losses import build_loss_func

    batch = {key: tensor.cuda(non_blocking=True) for key, tensor in next(batches).items()}
    batch = utils.flatten_batch_for_packed_sequences(batch)
    if parallel_state.get_context_parallel_world_size() > 1:
        group, is_packed = parallel_state.get_context_parallel_group(), "cu_seqlens" in batch
        batch = utils.get_batch_on_this_cp_rank(batch, False, group, use_per_sequence_balancing=is_packed)
    packing = None
    if batch.get("cu_seqlens") is not None:
        edges, longest = batch["cu_seqlens"].squeeze(0), int(batch["max_seqlen"].max())
        packing = PackedSeqParams("thd", edges, edges, max_seqlen_q=longest, max_seqlen_kv=longest)
    inputs = (batch["tokens"], batch["position_ids"], batch.get("attention_mask"))
    output = model(*inputs, labels=batch["labels"], loss_mask=batch["loss_mask"], packed_seq_params=packing)
    return output, partial(build_loss_func(get_run_config()), batch["loss_mask"], model=model)
