"""Gives NeMo's model its datasets, with the checks that every host makes."""

from dataclasses import replace
from typing import Any

from megatron.core.datasets.utils import Split
from nemo.utils import logging

from nemo_fim.hosts import checks
from nemo_fim.hosts.history import History, build_held_out, first_rank_first
from nemo_fim.hosts.nemo import job_data
from nemo_fim.hosts.nemo.saved import SAMPLE_COUNT, Saved


def build_datasets(model: Any, saved: Saved | None) -> tuple[Any, Any, Any]:
    trainer, batch_size = model.trainer, model.cfg.global_batch_size
    config = job_data.dataset_config(
        model.cfg, model.tokenizer, create_attention_mask=not model.get_attention_mask_from_fusion
    )
    test_size = None if isinstance(trainer.limit_test_batches, float) else trainer.limit_test_batches * batch_size
    with first_rank_first():
        train, history = job_data.build_training(config, model.cfg, trainer.max_steps, saved, logging)
        valid_size = job_data.validation_size(trainer, batch_size, history)
        # At least one batch, or NeMo would pass over validation, and with it over saving.
        valid = build_held_out(config, Split.valid, valid_size, batch_size) if trainer.limit_val_batches else None
        test = build_held_out(config, Split.test, test_size, batch_size)
    if valid is not None and valid_size is None and trainer.limit_val_batches < 1:
        # NeMo would round a share down to no batch at all.
        trainer.limit_val_batches = max(int(trainer.limit_val_batches * len(valid) / batch_size), 1)
    rows = model.cfg.get("override_vocab_size") or model.padded_vocab_size
    checks.check_embedding(train, rows, "model.override_vocab_size")
    model.fim_history = replace(history, validation_samples=valid_size or history.validation_samples)
    model._train_ds, model._validation_ds, model._test_ds = train, valid, test
    return train, valid, test


def record_stock_run(model: Any, saved: Saved | None) -> None:
    """With `add_fim: false` the datasets are NeMo's own, which have no stages."""
    count = model.trainer.max_steps * model.cfg.global_batch_size
    identity = {"add_fim": False, "seed": model.cfg.seed, SAMPLE_COUNT: count, "seq_length": model.cfg.data.seq_length}
    model.fim_history = History(identity)
    if saved is None:
        return
    was = saved.history.identity if saved.history else {}
    changes = checks.differences(was, identity)
    if was.get("add_fim", True):
        job_data.check_changes(changes, saved, model.cfg, logging)
    elif changes:
        logging.warning(
            f"nemo-fim: {changes}, so NeMo's own dataset may repeat or skip samples. A run with add_fim: true goes on "
            "exactly, also with fim.rate: 0."
        )
