"""What the first rank tells the user."""

import json
from itertools import pairwise
from typing import Any

from lightning.pytorch import Callback
from nemo.utils import logging

from nemo_fim.datasets.blends import leaves
from nemo_fim.datasets.gpt import GPTFIMDataset
from nemo_fim.hosts.nemo.preflight import cautions

_FEW_EPOCHS = 4
_SAMPLES_SEARCHED = 50
_SHOWN_CHARACTERS = 160


def log_start(model: Any) -> None:
    if not model.trainer.is_global_zero or not hasattr(model, "_train_ds"):
        return
    members = leaves(model._train_ds)
    has_rows = any(getattr(member, "_rows", None) for member in members)
    for caution in cautions(model.cfg, model.trainer.max_steps, has_rows):
        logging.warning(f"nemo-fim: {caution}")
    dataset_type = type(members[0])
    logging.info(f"nemo-fim: the dataset is {dataset_type.__module__}.{dataset_type.__name__}")
    if not isinstance(members[0], GPTFIMDataset):
        return
    _log_epochs(model)
    if not (members := [member for member in members if not member._rows]):
        logging.warning("nemo-fim: the data is all instruction rows. Blend in code, or the model may forget infilling.")
        return
    for member in members:
        settings = json.dumps(member._transform.settings.describe(), ensure_ascii=False)
        logging.info(f"nemo-fim: settings for {member.dataset_path or 'mock data'}: {settings}")
    if members[0]._transform.vocabulary.codec.can_splice:
        logging.info("nemo-fim: fast path: only the text around each cut is encoded again")
    else:
        logging.warning("nemo-fim: slow path: this tokenizer has no known seams, so whole pieces are encoded again")
    if example := next(filter(None, map(_first_example, members)), None):
        logging.info(f"nemo-fim: example: {json.dumps(example, ensure_ascii=False)}")
    elif any(member._transform.settings.rate for member in members):
        logging.warning(
            f"nemo-fim: the first {_SAMPLES_SEARCHED} samples hold no FIM example. Check rate and no_prefix."
        )


def _log_epochs(model: Any) -> None:
    steps, dataset, length = model.trainer.max_steps, model._train_ds, model.cfg.data.seq_length
    samples = steps * model.cfg.global_batch_size
    logging.info(f"nemo-fim: training on {samples * length:,} tokens in {steps:,} steps")
    for member, share in zip(leaves(dataset), getattr(dataset, "weights", [1]), strict=True):
        tokens = int(member._sequences.lengths[member.indices].sum(dtype="int64"))
        per_epoch = member._rows.samples_per_epoch if member._rows else tokens / length
        epochs = share / sum(getattr(dataset, "weights", [1])) * samples / per_epoch
        line = f"nemo-fim: {epochs:,.2f} epochs of {member.dataset_path or 'mock data'}, which has {tokens:,} tokens"
        if round(epochs, 1) > _FEW_EPOCHS:
            logging.warning(f"{line}. Past {_FEW_EPOCHS} a model may learn its data by heart: watch val_loss.")
        else:
            logging.info(line)


def _first_example(dataset: GPTFIMDataset) -> str | None:
    tokenizer = dataset._transform.vocabulary.codec.tokenizer
    for index in range(min(_SAMPLES_SEARCHED, len(dataset))):
        sample = dataset._sample(index)
        for example in sample.examples:
            parts = (example.prefix, example.suffix, example.middle)
            edges = sorted({edge for part in (example.whole, *parts) for edge in (part.start, part.stop)})
            stretches = (sample.ids[start:stop] for start, stop in pairwise(edges))
            return "".join(_shortened(tokenizer.detokenize(ids)) for ids in stretches)
    return None


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


class LossLines(Callback):
    """With the progress bar off, as suits a batch job's log, a plain line takes its place."""

    def on_train_batch_end(self, trainer: Any, *arguments: Any) -> None:
        step, loss = trainer.global_step, trainer.callback_metrics.get("reduced_train_loss")
        is_due = step in (1, trainer.max_steps) or step % trainer.log_every_n_steps == 0
        if is_due and loss is not None and trainer.is_global_zero and trainer.progress_bar_callback is None:
            logging.info(f"nemo-fim: global_step {step - 1}, loss {float(loss):.4f}")
