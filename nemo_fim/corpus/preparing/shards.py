"""The pure function of one shard, and the files that it leaves for the merge."""

import hashlib
import json
import os
import pickle
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nemo_fim.corpus.cleaning.near_duplicates import signature
from nemo_fim.corpus.indexed import token_type
from nemo_fim.corpus.preparing.encoding import FileEncoder, stable_hash
from nemo_fim.corpus.sources.paths import patterns
from nemo_fim.corpus.sources.records import Shard
from nemo_fim.files.atomic import written_whole

HASHED, TRAIN, VALID = range(3)
ROW = np.dtype(
    [
        ("digest", "<u8", 2),
        ("repository", "<u8"),  # a hash of its name, or 0 for none
        ("ids_at", "<i8"),
        ("lengths", "<i4", 3),  # of an EncodedFile's three parts, which are stored in that order
        ("details_at", "<i8"),
        ("details_size", "<i4"),
        ("split", "u1"),
        ("draw", "<f8"),
    ]
)
"""One per kept file."""
IDS, ROWS, DETAILS, SIGNATURES, SKIPPED, FINGERPRINT = "ids", "rows", "details", "signatures", "skipped", "fingerprint"


def encode_shard(encoder_file: Path, shard: Shard, folder: Path) -> int:
    """Writes `folder` whole or not at all, with the same bytes wherever it runs. Returns the shard's size."""
    # A worker that was given up for lost may finish the same shard.
    with written_whole(folder, overwrite=False) as partial, ExitStack() as stack:
        partial.mkdir()
        names = (IDS, ROWS, DETAILS, SIGNATURES, SKIPPED, FINGERPRINT)
        files: dict[str, BinaryIO] = {name: stack.enter_context((partial / name).open("wb")) for name in names}
        _write(_encoders.get(encoder_file) or _load_encoder(encoder_file), shard, files)
        for file in files.values():
            file.flush()
            if file.tell():
                os.fsync(file.fileno())
    return shard.size


_encoders: dict[Path, FileEncoder] = {}


def save_encoder(encoder: FileEncoder, path: Path) -> None:
    """For workers. This process goes on using the one that it has."""
    with written_whole(path) as partial:
        partial.write_bytes(pickle.dumps(encoder))
    _encoders.clear()
    _encoders[path] = encoder


@lru_cache(maxsize=1)
def _load_encoder(path: Path) -> FileEncoder:
    return pickle.loads(path.read_bytes())


def json_line(**fields: object) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def _write(encoder: FileEncoder, shard: Shard, files: dict[str, BinaryIO]) -> None:
    options, dtype = encoder.options, token_type(encoder.tokenizer.vocab_size)
    own_split = {None: HASHED, "train": TRAIN, "valid": VALID}[shard.split]
    fingerprint = hashlib.sha256()
    for record in shard.read(options.sources):
        cleaned = encoder.clean(record)
        encoded = cleaned if isinstance(cleaned, str) else encoder.encode([cleaned])[0]
        if isinstance(cleaned, str) or isinstance(encoded, str):
            fields = {"fields": record.fields} if record.fields and not files[SKIPPED].tell() else {}
            files[SKIPPED].write(json_line(name=record.name, reason=encoded, **fields))
            continue
        details = json_line(
            name=record.name,
            repository=record.repository,
            path=record.path,
            language=record.language,
            notes=encoded.notes,
            **({"trained": encoded.trained} if encoded.trained else {}),
        )
        is_held_out = options.valid_paths and record.path and patterns(options.valid_paths).match_file(record.path)
        parts = (encoded.named_start, encoded.bare_start, encoded.rest)
        row = (
            np.frombuffer(cleaned.digest, "<u8"),
            stable_hash(record.repository) if record.repository else 0,
            files[IDS].tell(),
            [len(part) for part in parts],
            files[DETAILS].tell(),
            len(details),
            VALID if is_held_out else own_split,
            encoder.split_draw(cleaned),
        )
        files[ROWS].write(np.array([row], dtype=ROW).tobytes())
        files[IDS].write(np.concatenate(parts).astype(dtype).tobytes())
        files[DETAILS].write(details)
        if options.near_duplicates:
            files[SIGNATURES].write(signature(cleaned.content).tobytes())
        fingerprint.update(cleaned.digest + details)
    files[FINGERPRINT].write(fingerprint.digest())
