"""A base model with rows for added tokens, as LoRA trains it and as an adapter is merged into it."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nemo_fim.checkpoints.embeddings import extended
from nemo_fim.checkpoints.folders import ADAPTER_FILE
from nemo_fim.checkpoints.published import load_model
from nemo_fim.errors import FIMError, require


def load_base(name: str, dtype: Any, in_4_bits: bool = False, device: Any = "cpu") -> Any:
    options: dict[str, Any] = {"torch_dtype": dtype}
    if in_4_bits:
        if not torch.cuda.is_available():
            raise FIMError("--load-in-4bit needs an NVIDIA GPU, and none was found. Leave it out.")
        try:
            import bitsandbytes  # noqa: F401
        except ImportError:
            raise FIMError("--load-in-4bit needs bitsandbytes. Run: pip install bitsandbytes") from None
        from transformers import BitsAndBytesConfig

        quantized = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        options |= {"quantization_config": quantized, "device_map": {"": device}}
    # An adapter records this name, and must find its base from any folder.
    model = load_model(os.path.abspath(name) if os.path.isdir(name) else name, **options)
    return model if in_4_bits else model.to(device)


def add_rows(model: Any, vocab_size: int, added: Sequence[int]) -> dict[str, list[int]]:
    """Gives added tokens their start. Returns their ids by the name of each table that must train them."""
    tables = {id(table.weight): table for table in (model.get_output_embeddings(), model.get_input_embeddings())}
    rows = max(vocab_size, model.get_input_embeddings().num_embeddings)
    if not added and rows == model.get_input_embeddings().num_embeddings:
        return {}
    starts = [extended(table.weight.data, rows, added) for table in tables.values()]
    model.resize_token_embeddings(rows, mean_resizing=False)
    resized = (model.get_output_embeddings(), model.get_input_embeddings())[-len(tables) :]
    for table, start in zip(resized, starts, strict=True):
        table.weight.data.copy_(start)
    return {name: list(added) for name, module in model.named_modules() if added and module in resized}


def base_name(adapter: Path) -> str:
    try:
        return json.loads((adapter / ADAPTER_FILE).read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError) as error:
        raise FIMError(f"{adapter / ADAPTER_FILE} is damaged ({error!r}). Copy the adapter again.") from None


def load_merged(adapter: Path, vocab_size: int, dtype: Any) -> Any:
    peft = require("peft", "lora", "An adapter")
    add_rows(model := load_base(base_name(adapter), dtype), vocab_size, [])
    try:
        return peft.PeftModel.from_pretrained(model, str(adapter)).merge_and_unload()
    except Exception as error:  # PEFT, safetensors and torch each have their own
        raise FIMError(f"{adapter} does not load onto {base_name(adapter)}: {str(error).splitlines()[0]}") from None
