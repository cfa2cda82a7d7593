"""Plan the shards, encode those that are not done, merge them, publish."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_fim.corpus.preparing.encoding import FileEncoder
from nemo_fim.corpus.preparing.executors import Task, run_locally, run_on_dask
from nemo_fim.corpus.preparing.instructions import InstructionEncoder
from nemo_fim.corpus.preparing.merging import OUTPUT_NAMES, describe_settings, merge
from nemo_fim.corpus.preparing.options import PrepareOptions
from nemo_fim.corpus.preparing.shards import save_encoder
from nemo_fim.corpus.preparing.workspace import Workspace
from nemo_fim.corpus.sources.planning import plan_source
from nemo_fim.errors import FIMError
from nemo_fim.formats.presets import FORMATS
from nemo_fim.formats.resolver import resolve, with_format
from nemo_fim.formats.vocabulary import bind
from nemo_fim.progress import progress
from nemo_fim.tokenizer.adapter import Tokenizer
from nemo_fim.version import __version__

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Execution:
    """How the work is spread. It never changes the output."""

    workers: int = 1
    scheduler: str | None = None
    share: tuple[int, int] | None = None
    """Encode only share I of N, counted from 0, and do not merge."""

    merge_only: bool = False


def prepare(
    sources: Sequence[str],
    valid_sources: Sequence[str],
    tokenizer: Tokenizer,
    out: Path,
    options: PrepareOptions,
    execution: Execution,
) -> dict[str, Any]:
    """Returns the manifest, or for one share the count of its shards."""
    tokenizer, added = with_format(tokenizer, options.format, options.headers)
    vocabulary = bind(resolve(options.format, tokenizer), tokenizer)
    if options.sources.instructions:
        encoder: FileEncoder = InstructionEncoder(vocabulary.codec, options)
    else:
        encoder = FileEncoder(vocabulary.codec, FORMATS[options.format], options)
    workspace = Workspace(out)
    with workspace.locked(shared=execution.share is not None):
        try:
            tasks = _plan(sources, valid_sources, encoder, workspace.folder)
        except FIMError:
            if execution.share is None and len(list(workspace.folder.iterdir())) == 1:
                workspace.remove()
            raise
        if execution.share:
            tasks = tasks[execution.share[0] :: execution.share[1]]
        _encode([task for task in tasks if not task[2].exists()], len(tasks), execution)
        if execution.share:
            return {"shards": len(tasks)}
        manifest = merge([folder for _encoder, _shard, folder in tasks], encoder, added, workspace.stage())
        workspace.publish(OUTPUT_NAMES)
        workspace.remove()
        return manifest


def _plan(sources: Sequence[str], valid_sources: Sequence[str], encoder: FileEncoder, work: Path) -> list[Task]:
    """A shard's folder is named after all that its content depends on, so stale work is never taken up."""
    options = encoder.options.sources
    shards = [shard for source in sources for shard in plan_source(source, options, "train" if valid_sources else None)]
    shards += [shard for source in valid_sources for shard in plan_source(source, options, "valid")]
    job = _digest(__version__, encoder.tokenizer.fingerprint, describe_settings(encoder))
    encoder_file = work / f"{_digest(job, options.retries, options.cache_dir)}.encoder"
    save_encoder(encoder, encoder_file)
    return [(encoder_file, shard, work / _digest(job, shard)) for shard in shards]


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def _encode(pending: list[Task], total: int, execution: Execution) -> None:
    if execution.merge_only and pending:
        raise FIMError(
            f"{len(pending)} of {total} shards are not encoded, or their inputs have changed. "
            "Run every --shard I/N with these same arguments, or leave --merge out to finish them here."
        )
    if len(pending) < total and not execution.merge_only:
        logger.info("Resuming: %d of %d shards were already done.", total - len(pending), total)
    pending = list({task[2]: task for task in pending}.values())  # a source may be named twice
    finished = (
        run_on_dask(pending, execution.scheduler) if execution.scheduler else run_locally(pending, execution.workers)
    )
    with progress("Encoding", sum(shard.size + 1 for _encoder, shard, _folder in pending)) as advance:
        for size in finished:
            advance(size + 1)
