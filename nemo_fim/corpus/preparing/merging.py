"""Writes the prepared folder from the encoded shards."""

import dataclasses
import hashlib
import json
import logging
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import yaml
from numpy.typing import NDArray

from nemo_fim.corpus import catalog, manifest
from nemo_fim.corpus.indexed import token_type, write_index
from nemo_fim.corpus.preparing.encoded import EncodedFiles
from nemo_fim.corpus.preparing.encoding import FileEncoder
from nemo_fim.corpus.preparing.grouping import group
from nemo_fim.corpus.preparing.selection import DUPLICATE, NEAR_DUPLICATE, select
from nemo_fim.corpus.preparing.shards import FINGERPRINT, SKIPPED, TRAIN, VALID, json_line
from nemo_fim.corpus.trained_ranges import RANGES_SUFFIX
from nemo_fim.errors import FIMError
from nemo_fim.tokenizer.saving import save_tokenizer

logger = logging.getLogger(__name__)

SKIPPED_FILE, CHANGED_FILE = "skipped.jsonl", "changed.jsonl"
_SPLIT_SUFFIXES = (".bin", ".idx", catalog.LINES_SUFFIX, catalog.OFFSETS_SUFFIX, RANGES_SUFFIX)
OUTPUT_NAMES = (
    *(manifest.FILE_NAME, manifest.DATA_FILE, "tokenizer", SKIPPED_FILE, CHANGED_FILE),
    *(split + suffix for split in manifest.SPLITS for suffix in _SPLIT_SUFFIXES),
)
_WITHOUT_EFFECT = ("retries", "cache_dir", "instructions")


def merge(shard_folders: Sequence[Path], encoder: FileEncoder, added_tokens: list[str], out: Path) -> dict[str, Any]:
    """Returns the manifest, which is written last."""
    with closing(EncodedFiles(shard_folders, token_type(encoder.tokenizer.vocab_size))) as files:
        assignments, split_by = select(files, encoder.options) if len(files.rows) else (np.zeros(0, np.uint8), "")
        skipped, fields = _write_skipped(files, assignments, out / SKIPPED_FILE)
        if not (assignments == TRAIN).any():
            raise _nothing_to_train_on(skipped, fields, out / SKIPPED_FILE, held_out=int((assignments == VALID).sum()))
        changed: Counter[str] = Counter()
        with (out / CHANGED_FILE).open("wb") as changes:
            splits = {
                name: _write_split(files, np.flatnonzero(assignments == fate), encoder, out / name, changes, changed)
                for name, fate in zip(manifest.SPLITS, (TRAIN, VALID), strict=True)
            }
    inputs = hashlib.sha256(b"".join((folder / FINGERPRINT).read_bytes() for folder in shard_folders))
    tokenizer, settings = encoder.tokenizer, describe_settings(encoder)
    if not splits["valid"]["documents"] and settings["valid_fraction"]:
        logger.warning("One file cannot give a validation split, and NeMo needs one. Add another file.")
    vocabulary = save_tokenizer(tokenizer, out / "tokenizer")
    data = {name: name if splits[name]["documents"] else None for name in manifest.SPLITS}
    data["tokenizer"] = "tokenizer" if vocabulary.suffix == ".json" else f"tokenizer/{vocabulary.name}"
    data |= {"format": settings["format"], "eod": tokenizer.detokenize([tokenizer.eod])}
    comment = "# Train on this with: nemo-fim train +data=THIS_FILE. Paths are relative to it.\n"
    (out / manifest.DATA_FILE).write_text(comment + yaml.safe_dump(data, sort_keys=False))
    described = {
        "made_by": manifest.MAKER,
        "format_version": manifest.FORMAT_VERSION,
        **{key: sum(split[key] for split in splits.values()) for key in ("documents", "files", "tokens")},
        "splits": splits,
        "split_by": split_by,
        "skipped": dict(sorted(skipped.items())),
        "changed": dict(sorted(changed.items())),
        "inputs": {"fingerprint": inputs.hexdigest()[:32]},
        "tokenizer": {
            "fingerprint": tokenizer.fingerprint,
            "vocab_size": tokenizer.vocab_size,
            "added_tokens": added_tokens,
        },
        "settings": {"fingerprint": _digest(settings), **settings},
    }
    (out / manifest.FILE_NAME).write_text(json.dumps(described, indent=2) + "\n")
    return described


def describe_settings(encoder: FileEncoder) -> dict[str, Any]:
    """Those that shape the output, with no path of this machine."""
    settings = dataclasses.asdict(encoder.options)
    settings |= {key: value for key, value in settings.pop("sources").items() if key not in _WITHOUT_EFFECT}
    if not encoder.options.sources.instructions:
        del settings["template"], settings["system"], settings["long_rows"]
    solutions = encoder.solutions.by_longest_word
    return settings | {"keep": sorted(settings["keep"]), "decontaminate": _digest(solutions) if solutions else None}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _write_skipped(files: EncodedFiles, assignments: NDArray[Any], path: Path) -> tuple[Counter[str], list[str]]:
    """The count by reason, and the fields of a skipped row."""
    counts: Counter[str] = Counter()
    fields: list[str] = []
    with path.open("wb") as listing:
        for folder in files.folders:
            with (folder / SKIPPED).open("rb") as lines:
                for line in lines:
                    entry = json.loads(line)
                    fields = entry.pop("fields", None) or fields
                    counts[entry["reason"]] += 1
                    listing.write(json_line(**entry))
        for fate, reason in ((DUPLICATE, "duplicate"), (NEAR_DUPLICATE, "near_duplicate")):
            for file in np.flatnonzero(assignments == fate):
                counts[reason] += 1
                listing.write(json_line(name=files.details(file)["name"], reason=reason))
    return counts, fields


def _nothing_to_train_on(skipped: Counter[str], fields: list[str], listing: Path, held_out: int) -> FIMError:
    if held_out:
        return FIMError(f"All {held_out} kept files are held out for validation. Narrow --valid-path or --valid.")
    if not skipped:
        return FIMError("The sources hold no files or rows. Check their paths.")
    with listing.open("rb") as lines:
        first = json.loads(lines.readline())
    counts = ", ".join(f"{count} {reason}" for reason, count in skipped.most_common())
    seen = f" The fields seen were: {', '.join(fields)}." if fields else ""
    return FIMError(
        f"Every file was skipped: {counts}. The first is {first['name']!r}.{seen} "
        "Turn a filter off with --keep REASON, or check --include, --exclude and --text-field."
    )


def _write_split(
    files: EncodedFiles,
    chosen: NDArray[Any],
    encoder: FileEncoder,
    prefix: Path,
    changes: BinaryIO,
    changed: Counter[str],
) -> dict[str, int]:
    lengths, offsets, trained = array("q"), array("q"), array("i")
    if len(chosen):
        eod = np.array([encoder.tokenizer.eod], dtype=files.dtype).tobytes()
        with open(f"{prefix}.bin", "wb") as data, open(f"{prefix}{catalog.LINES_SUFFIX}", "wb") as lines:
            for document in group(files, chosen, encoder):
                details = [files.details(file) for file in document.files]
                repository = details[0]["repository"]
                opening = encoder.opening(repository if document.named else None).astype(files.dtype).tobytes()
                size = data.write(
                    b"".join([opening, *(files.ids(file, document.named) for file in document.files), eod])
                )
                lengths.append(size // files.dtype.itemsize)
                offsets.append(lines.tell())
                listed = [{key: each[key] for key in ("name", "path", "language")} for each in details]
                lines.write(json_line(repository=repository, files=listed))
                for each in details:
                    trained.extend(each.get("trained", ()))
                    changed.update(each["notes"])
                    changes.writelines(json_line(name=each["name"], change=note) for note in each["notes"])
        with open(f"{prefix}.idx", "wb") as index:
            write_index(index, np.array(lengths), files.dtype)
        Path(f"{prefix}{catalog.OFFSETS_SUFFIX}").write_bytes(np.array(offsets, dtype=catalog.OFFSET_TYPE).tobytes())
    if trained:
        Path(f"{prefix}{RANGES_SUFFIX}").write_bytes(np.array(trained, "<i4").tobytes())
    return {"documents": len(lengths), "files": len(chosen), "tokens": sum(lengths)}
