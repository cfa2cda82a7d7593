"""The pipeline's encoder for instruction rows: one document a row, with the range that is trained."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from nemo_fim.corpus.instructions.encoding import RowEncoder
from nemo_fim.corpus.preparing.encoding import NO_IDS, Cleaned, EncodedFile, FileEncoder, chance
from nemo_fim.corpus.preparing.options import PrepareOptions
from nemo_fim.corpus.sources.records import Record
from nemo_fim.errors import FIMError
from nemo_fim.formats.presets import Format
from nemo_fim.tokenizer.codec import Codec


class InstructionEncoder(FileEncoder):
    def __init__(self, codec: Codec, options: PrepareOptions) -> None:
        super().__init__(codec, Format("", ""), options)  # a template writes all that a row has: no BOS, no headers
        limit = options.max_tokens and options.max_tokens - 1  # an EOD may follow
        self._rows = RowEncoder(
            self.tokenizer, options.template, options.system, options.format, limit, None, options.long_rows
        )

    def clean(self, record: Record) -> Cleaned | str:
        if not (record.skipped or record.instruction):
            raise FIMError(f"{record.name} is not a row. Prepare code and instructions into separate folders.")
        content = json.dumps(record.instruction).encode()
        return record.skipped or Cleaned(record, content, hashlib.sha256(content).digest()[:16])

    def split_draw(self, file: Cleaned) -> float:
        """By the question, so that its answers stay on one side."""
        assert file.record.instruction
        return chance(self.options.seed, "split", file.record.instruction[:2])

    def encode(self, files: Sequence[Cleaned]) -> list[EncodedFile | str]:
        return [self._encode_row(file.record) for file in files]

    def _encode_row(self, record: Record) -> EncodedFile | str:
        assert record.instruction
        if isinstance(encoded := self._rows(record.instruction), str):
            return encoded
        ids = encoded.prompt + encoded.answer
        trained = (len(encoded.prompt), len(ids), record.instruction.is_fim)
        unended = ids[:-1] if ids[-1] == self.tokenizer.eod else ids  # every document is given its EOD later
        return EncodedFile(NO_IDS, NO_IDS, np.array(unended), ("truncated",) * encoded.truncated, trained)
