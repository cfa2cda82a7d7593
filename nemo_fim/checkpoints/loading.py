"""Opens a Hugging Face model, a LoRA adapter or a NeMo checkpoint, as a transformers model."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache

from nemo_fim.checkpoints.adapters import base_name, load_merged
from nemo_fim.checkpoints.exporting import NemoCheckpoint
from nemo_fim.checkpoints.folders import ADAPTER_FILE, find_checkpoint, staged
from nemo_fim.checkpoints.published import load_config, load_model
from nemo_fim.tokenizer.adapter import Tokenizer
from nemo_fim.tokenizer.loading import load_tokenizer
from nemo_fim.tokenizer.saving import save_tokenizer


class OpenedModel(NamedTuple):
    config: Any
    tokenizer: Tokenizer
    format: str | None
    version: object
    """Changes when the weights do."""

    load: Callable[[Any], Any]
    """Reads the weights, in a torch type or "auto"."""


def open_model(name: str, tokenizer_name: str | None) -> OpenedModel:
    if ((adapter := Path(name).expanduser()) / ADAPTER_FILE).is_file():
        base = open_model(base_name(adapter), tokenizer_name or (name if any(adapter.glob("tokenizer.*")) else None))
        load_adapter = partial(load_merged, adapter, base.tokenizer.vocab_size)
        return base._replace(version=(base.version, _stamps(adapter)), load=load_adapter)

    if (path := find_checkpoint(name)) is not None:
        checkpoint = NemoCheckpoint(path, tokenizer_name)

        def load_exported(dtype: Any) -> Any:
            with tempfile.TemporaryDirectory() as scratch:
                checkpoint.save(Path(scratch, "model"))
                return load_model(f"{scratch}/model", torch_dtype=dtype)

        return OpenedModel(checkpoint.config, checkpoint.tokenizer, checkpoint.format, _stamps(path), load_exported)

    config = load_config(name)
    folder = Path(name).expanduser()
    version = _stamps(folder) if folder.exists() else try_to_load_from_cache(name, "config.json")  # a commit's path

    def load(dtype: Any) -> Any:
        return load_model(name, torch_dtype=dtype)

    return OpenedModel(config, load_tokenizer(tokenizer_name or name), None, version, load)


def _stamps(path: Path) -> list[tuple[str, int, int]]:
    files = sorted(file for file in (path, *path.glob("*"), *path.glob("model_weights/*")) if file.is_file())
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]


def save_merged(adapter: str, tokenizer_name: str | None, out: Path) -> Any:
    """Writes the base model with the adapter merged into it, and returns that model."""
    opened = open_model(adapter, tokenizer_name)
    model = opened.load("auto")
    with staged(out) as folder:
        model.save_pretrained(folder)
        save_tokenizer(opened.tokenizer, folder)
    return model
