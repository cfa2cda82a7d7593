"""`prepare` for instruction rows: one document a row, with the range that is trained."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nemo_fim.corpus.indexed import token_type, write_index
from nemo_fim.corpus.instructions.encoding import InstructionRow, RowEncoder, is_instruction_row, parse_row
from nemo_fim.corpus.manifest import SPLITS
from nemo_fim.corpus.preparing.encoding import chance
from nemo_fim.corpus.preparing.merging import CHANGED_FILE, OUTPUT_NAMES, SKIPPED_FILE, Contents, write_description
from nemo_fim.corpus.preparing.options import PrepareOptions
from nemo_fim.corpus.preparing.shards import json_line
from nemo_fim.corpus.preparing.workspace import Workspace
from nemo_fim.corpus.sources.planning import plan_source
from nemo_fim.corpus.sources.records import SourceOptions
from nemo_fim.corpus.sources.table_shards import TEXT_FIELDS, RowShard, checked_rows
from nemo_fim.corpus.trained_ranges import RANGE, RANGES_SUFFIX
from nemo_fim.errors import FIMError
from nemo_fim.files.tables import is_table
from nemo_fim.formats.resolver import with_format
from nemo_fim.progress import progress
from nemo_fim.tokenizer.adapter import Tokenizer


@dataclass(frozen=True)
class RowOptions:
    template: str = "deepseek"
    system: str | None = None
    long_rows: str = "skip"


def holds_instructions(source: str, options: SourceOptions) -> bool:
    """Judged by the first row of a local file."""
    if options.text_field or not (is_table(source) and Path(source).is_file()):
        return False
    try:
        first = next((fields for _where, fields in checked_rows(source)), {})
    except FIMError:
        return False
    return is_instruction_row(first) and ("output" in first or not any(field in first for field in TEXT_FIELDS))


def prepare_instructions(
    sources: Sequence[str],
    valid_sources: Sequence[str],
    tokenizer: Tokenizer,
    out: Path,
    options: PrepareOptions,
    rows: RowOptions,
) -> dict[str, Any]:
    """Returns the manifest."""
    tokenizer, added = with_format(tokenizer, options.format, options.headers)
    limit = options.max_tokens and options.max_tokens - 1  # an EOD may follow
    encoder = RowEncoder(tokenizer, rows.template, rows.system, options.format, limit, None, rows.long_rows)
    files = [file for source in valid_sources for file in _files(source, options.sources, "valid")]
    files += [
        file for source in sources for file in _files(source, options.sources, "train" if valid_sources else None)
    ]
    files.sort(key=lambda file: file[1] != "valid")  # of two copies, the held-out one is kept
    workspace = Workspace(out)
    with workspace.locked(shared=False):
        try:
            contents = _write(files, encoder, options, folder := workspace.stage())
            settings = asdict(rows) | {
                key: getattr(options, key) for key in ("format", "max_tokens", "valid_fraction", "seed")
            }
            manifest = write_description(folder, contents, tokenizer, added, settings)
            workspace.publish(OUTPUT_NAMES)
        finally:
            workspace.remove()
    return manifest


def _files(source: str, options: SourceOptions, split: str | None) -> list[tuple[str, str | None]]:
    shards = plan_source(source, replace(options, limit=None), split)
    files = list(dict.fromkeys((shard.url, shard.split) for shard in shards if isinstance(shard, RowShard)))
    if not files:
        raise FIMError(f"{source} holds no JSON or Parquet rows. Prepare code and instructions into separate folders.")
    return files


def _rows(
    files: list[tuple[str, str | None]], options: SourceOptions
) -> Iterator[tuple[str, InstructionRow, bytes, str | None]]:
    """Each row after its name, with a digest of it and its file's split."""
    with progress("Encoding", len(files)) as advance:
        for url, split in files:
            for where, fields in islice(checked_rows(url, options.retries), options.limit):
                row = parse_row(fields, where)
                name = where.removesuffix(",").rpartition("/")[2]
                yield name, row, hashlib.sha256(json.dumps(row).encode()).digest()[:16], split
            advance(1)


def _write(files: list[tuple[str, str | None]], encoder: RowEncoder, options: PrepareOptions, out: Path) -> Contents:
    eod, dtype = encoder.tokenizer.eod, token_type(encoder.tokenizer.vocab_size)
    lengths = {split: array("q") for split in SPLITS}
    skipped: Counter[str] = Counter()
    changed: Counter[str] = Counter()
    sides: dict[bytes, str] = {}
    inputs = hashlib.sha256()
    with ExitStack() as stack:
        names = (
            SKIPPED_FILE,
            CHANGED_FILE,
            *(split + suffix for split in SPLITS for suffix in (".bin", RANGES_SUFFIX)),
        )
        opened = {name: stack.enter_context((out / name).open("wb")) for name in names}
        for name, row, digest, split in _rows(files, options.sources):
            is_copy = digest in sides and "duplicate" not in options.sources.keep
            if isinstance(encoded := "duplicate" if is_copy else encoder(row), str):
                skipped[encoded] += 1
                opened[SKIPPED_FILE].write(json_line(name=name, reason=encoded))
                continue
            if encoded.truncated:
                changed["truncated"] += 1
                opened[CHANGED_FILE].write(json_line(name=name, change="truncated"))
            if split is None:
                # The first row trains and the second is held out, so that two rows are enough for NeMo.
                is_drawn = not lengths["valid"] or chance(options.seed, "split", row[:2]) < options.valid_fraction
                split = "valid" if lengths["train"] and options.valid_fraction and is_drawn else "train"
            split = sides.setdefault(digest, split)
            ids = encoded.prompt + encoded.answer
            opened[split + RANGES_SUFFIX].write(
                np.array([(len(encoded.prompt), len(ids), row.is_fim)], RANGE).tobytes()
            )
            ids += [eod] * (ids[-1] != eod)
            opened[f"{split}.bin"].write(np.array(ids, dtype).tobytes())
            lengths[split].append(len(ids))
            inputs.update(digest)
    if not lengths["train"]:
        counts = ", ".join(f"{count} {reason}" for reason, count in skipped.items()) or "none"
        raise FIMError(f"No row is left to train on. Skipped: {counts}. Check --max-tokens and --long-rows.")
    splits = {}
    for split, own in lengths.items():
        splits[split] = {"documents": len(own), "files": len(own), "tokens": sum(own)}
        if own:
            with (out / f"{split}.idx").open("wb") as index:
                write_index(index, np.array(own), dtype)
        else:
            for suffix in (".bin", RANGES_SUFFIX):
                (out / f"{split}{suffix}").unlink()
    split_by = "source" if all(split for _url, split in files) else "row"
    return Contents(splits, split_by, skipped, changed, inputs.hexdigest()[:32])
