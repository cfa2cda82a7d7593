"""A Hugging Face model's config and weights, in a folder or on the Hub."""

import json
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nemo_fim.errors import FIMError, require

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def from_pretrained(kind: str, name: str, **options: Any) -> Any:
    """`kind` names a class of transformers. No code that comes with a model is run."""
    loader = getattr(require("transformers", "lora", "A Hugging Face model"), kind)
    try:
        return loader.from_pretrained(os.path.expanduser(name), trust_remote_code=False, **options)
    except Exception as error:  # transformers, the hub and safetensors share no base class
        raise FIMError(
            f"{name} does not load as a Hugging Face causal language model: {' '.join(str(error).splitlines()[:2])} "
            "Check the name, and set HF_TOKEN if the model is gated."
        ) from None


class PublishedWeights:
    """Each read opens its file again, so that mapped pages do not pile up."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._files: dict[str, Path] = {}
        for path in self._paths():
            self._files |= dict.fromkeys(self._open(path).keys(), path)

    @property
    def names(self) -> list[str]:
        return list(self._files)

    def read(self, name: str) -> torch.Tensor:
        opened = self._open(self._files[name])
        return opened[name] if isinstance(opened, dict) else opened.get_tensor(name)

    def _paths(self) -> list[Path]:
        for single in _WEIGHT_FILES:
            if path := self._find(single):
                return [path]
            if index := self._find(f"{single}.index.json"):
                try:
                    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                except (ValueError, KeyError, TypeError) as error:
                    raise FIMError(f"{index} is damaged ({error!r}). Copy or download it again.") from None
                found = {shard: self._find(shard) for shard in shards}
                if missing := [shard for shard, path in found.items() if path is None]:
                    raise FIMError(f"{self._name} lacks {', '.join(missing)}. Copy or download it again.")
                return list(filter(None, found.values()))
        raise FIMError(f"{self._name} has no {' or '.join(_WEIGHT_FILES)}, or it did not download. Check the name.")

    def _find(self, file_name: str) -> Path | None:
        if (folder := Path(self._name).expanduser()).is_dir():
            return folder / file_name if (folder / file_name).is_file() else None
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self._name, file_name))
        except Exception:  # the hub's errors share no base class across its versions
            return None

    def _open(self, path: Path) -> Any:
        try:
            if path.name.endswith(".safetensors"):
                return safe_open(path, "pt")
            return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        except (SafetensorError, RuntimeError, OSError, pickle.UnpicklingError) as error:
            raise FIMError(
                f"{path} is cut off or damaged ({str(error).splitlines()[0]}). Copy or download it again."
            ) from None
