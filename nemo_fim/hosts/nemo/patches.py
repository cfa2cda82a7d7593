"""Installs our changes to NeMo's trainer."""

import functools
from dataclasses import replace
from typing import Any

from nemo.collections.nlp.data.language_modeling.megatron import data_samplers
from nemo.collections.nlp.models.language_modeling import megatron_gpt_model as nemo_gpt
from nemo.collections.nlp.parts.megatron_trainer_builder import MegatronTrainerBuilder
from nemo.utils import exp_manager, model_utils
from omegaconf import DictConfig, OmegaConf

from nemo_fim.hosts.nemo import loss, multipliers, ranks, report, resume, saving, sentinels, training_data
from nemo_fim.hosts.nemo.job import complete, literal, uses_fim
from nemo_fim.hosts.nemo.wrapping import around

Model = nemo_gpt.MegatronGPTModel


@functools.cache
def mend_trainer() -> None:
    """What NeMo 2.4.1 needs in order to train at all on megatron-core 0.13, with any dataset."""
    multipliers.install(Model)

    @around(nemo_gpt, "build_model")
    def connect_ranks_first(build_model: Any, model_provider_func: Any, **keywords: Any) -> Any:
        ranks.connect(model_provider_func.__self__.trainer)
        return build_model(model_provider_func, **keywords)

    def count_earlier_steps_too(original: Any, sampler: Any) -> int:
        """Lightning takes a resumed run's steps off this length again, and would start the data over too soon.

        Those steps are never more than the samples that they consumed.
        """
        return original(sampler) + sampler.consumed_samples

    for sampler_class in (data_samplers.MegatronPretrainingSampler, data_samplers.MegatronPretrainingRandomSampler):
        around(sampler_class, "__len__")(count_earlier_steps_too)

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
    loss.install(Model)

    @around(MegatronTrainerBuilder, "create_trainer")
    def with_our_callbacks(original: Any, builder: Any, callbacks: list[Any] | None = None) -> Any:
        complete(builder.cfg)
        ours = (saving.DataPosition(), saving.SaveLastStep(), resume.FollowSchedule(), report.LossLines())
        trainer = original(builder, [*(callbacks or ()), *ours])
        trainer.fim_job = builder.cfg
        return trainer

    @around(exp_manager, "check_resume")
    def choose_checkpoint(original: Any, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        if hasattr(trainer, "fim_job"):
            resume.choose_checkpoint(original, trainer.fim_job, trainer, *arguments, **keywords)
        else:  # a script that makes its trainer without NeMo's builder
            original(trainer, *arguments, **keywords)

    @around(model_utils, "convert_model_config_to_dict_config")
    def keep_names_as_text(original: Any, config: Any) -> DictConfig:
        """NeMo resolves the config into a new one, in which a path with "${" in it would be resolved again."""
        if not isinstance(config, DictConfig):
            return original(config)
        return OmegaConf.create(literal(OmegaConf.to_container(config, resolve=True)))

    @around(Model, "_build_tokenizer")
    def with_sentinels(original: Any, model: Any) -> None:
        original(model)
        if uses_fim(model.cfg):
            sentinels.add_before_sizing(model)

    @around(Model, "_extract_consumed_samples_from_ckpt")
    def restore_consumed_samples(original: Any, model: Any, path: str) -> int:
        """NeMo reads the position from the checkpoint's name, and takes 0 if it is not there."""
        saved = resume.resumed_from(model)
        if saved is None or (saved.history is None and "consumed_samples=" in str(path)):
            consumed = original(model, path)
        else:
            consumed = saved.done.samples
        model.fim_saved = saved and replace(saved, done=saved.done._replace(samples=consumed))
        return consumed

    @around(Model, "build_train_valid_test_datasets")
    def build_ours(original: Any, model: Any) -> Any:
        saved = getattr(model, "fim_saved", None)
        if uses_fim(model.cfg):
            return training_data.build_datasets(model, saved)
        training_data.record_stock_run(model, saved)
        return original(model)

    @around(Model, "setup_validation_data")
    def only_with_data(original: Any, model: Any, config: Any) -> None:
        if getattr(model, "_validation_ds", None) is not None:
            original(model, config)
