"""What a host needs of a folder that `nemo-fim prepare` wrote."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nemo_fim.corpus.manifest import DATA_FILE, read_manifest
from nemo_fim.errors import FIMError
from nemo_fim.formats.resolver import complete_block


class Prepared(NamedTuple):
    """The folder's `data.yaml`, with whole paths."""

    train: str
    valid: str | None
    tokenizer: str
    format: str
    eod: str

    @property
    def blend_per_split(self) -> list[Any]:
        """As megatron-core's dataset config takes it."""
        return [[[prefix], None] if prefix else None for prefix in (self.train, self.valid, None)]

    def block(self, fim: Any) -> Any:
        """The `fim:` block, with the folder's format and end token unless it names its own."""
        return complete_block({"format": fim} if isinstance(fim, str) else fim, self.format, self.eod)


def read_prepared(name: str | os.PathLike[str]) -> Prepared:
    """`name` is the folder or its `data.yaml`."""
    path = Path(name).expanduser()
    path = Path(os.path.abspath(path / DATA_FILE if path.is_dir() else path))
    if not path.is_file() or read_manifest(path.parent) is None:
        raise FIMError(f"data: {path} is not part of a finished `nemo-fim prepare` folder. Run prepare to its end.")
    try:
        data = yaml.safe_load(path.read_bytes())
        paths = {key: data[key] and str(path.parent / data[key]) for key in ("train", "valid", "tokenizer")}
        return Prepared(**paths, format=data["format"], eod=data["eod"])
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise FIMError(f"{path} is damaged ({error!r}). Delete it and run the same prepare command again.") from None
