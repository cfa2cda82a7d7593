"""Every change that we make to NeMo, on every platform."""

import copy
import functools
from typing import Any

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.utils import get_blend_from_list
from nemo.collections.nlp.data.language_modeling.megatron.data_samplers import MegatronPretrainingSampler
from nemo.collections.nlp.models.language_modeling import megatron_gpt_model as nemo_gpt
from nemo.collections.nlp.parts.megatron_trainer_builder import MegatronTrainerBuilder
from omegaconf import DictConfig

from nemo_fim.datasets.config import GPTFIMDatasetConfig
from nemo_fim.datasets.gpt import GPTFIMDataset
from nemo_fim.datasets.mock import MockGPTFIMDataset
from nemo_fim.hosts.nemo import ranks, report, resume, sentinels
from nemo_fim.hosts.nemo.job import complete, uses_fim
from nemo_fim.hosts.nemo.wrapping import around

Model = nemo_gpt.MegatronGPTModel


@functools.cache
def mend_trainer() -> None:
    """What NeMo 2.4.1 needs in order to train at all on megatron-core 0.13, with any dataset."""

    @around(nemo_gpt, "build_model")
    def connect_ranks_first(build_model: Any, model_provider_func: Any, **keywords: Any) -> Any:
        ranks.connect(model_provider_func.__self__.trainer)
        return build_model(model_provider_func, **keywords)

    @around(MegatronPretrainingSampler, "__len__")
    def count_all_batches(original: Any, sampler: Any) -> int:
        """Lightning takes a resumed run's steps off this length again, and would start the data over too soon."""
        whole = copy.copy(sampler)
        whole.consumed_samples = 0
        return original(whole)

    @around(Model, "fwd_bwd_step")
    def step_at_sample_length(original: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
        """NeMo sizes the pipeline's buffers by the table of positions, which may be longer than the samples."""
        positions, model.cfg.encoder_seq_length = model.cfg.encoder_seq_length, model.cfg.data.seq_length
        try:
            return original(model, *arguments, **keywords)
        finally:
            model.cfg.encoder_seq_length = positions

    @around(Model, "setup")
    def name_the_dataset(setup: Any, model: Any, stage: str | None = None) -> None:
        setup(model, stage)
        report.log_start(model)


@functools.cache
def use_fim_dataset() -> None:
    nemo_gpt.GPTFIMDataset, nemo_gpt.GPTFIMDatasetConfig = GPTFIMDataset, GPTFIMDatasetConfig
    nemo_gpt.BlendedMegatronDatasetBuilder = _builder
    nemo_gpt.get_blend_from_list = _blend

    @around(MegatronTrainerBuilder, "create_trainer")
    def with_our_callbacks(create_trainer: Any, builder: Any, callbacks: list[Any] | None = None) -> Any:
        complete(builder.cfg)
        return create_trainer(builder, [*(callbacks or ()), resume.DataPosition(), report.LossLines()])

    @around(Model, "_build_tokenizer")
    def with_sentinels(build_tokenizer: Any, model: Any) -> None:
        build_tokenizer(model)
        if uses_fim(model.cfg):
            sentinels.add_before_sizing(model)

    @around(Model, "build_train_valid_test_datasets")
    def checked(build: Any, model: Any) -> Any:
        with sentinels.frozen(model.tokenizer):
            datasets = build(model)
        if uses_fim(model.cfg):
            sentinels.check_embedding(model)
        resume.check_unchanged(model)
        return datasets

    @around(Model, "_extract_consumed_samples_from_ckpt")
    def restore_consumed_samples(original: Any, model: Any, path: str) -> int:
        position = resume.stored_position(path)
        return original(model, path) if position is None else position


def _builder(dataset_type: type, sizes: Any, is_built_on_rank: Any, config: Any) -> BlendedMegatronDatasetBuilder:
    if dataset_type is GPTFIMDataset and config.mock:
        dataset_type = MockGPTFIMDataset
    return BlendedMegatronDatasetBuilder(dataset_type, sizes, is_built_on_rank, config)


def _blend(blend: list[Any] | DictConfig | str | None) -> Any:
    return get_blend_from_list([blend] if isinstance(blend, str) else blend)
