import re

import pytest

from nemo_fim import load_tokenizer
from tests.support.preparing import content_rows, numbered, write_files

BYTES = load_tokenizer("bytes")
PLAIN = {"tokenizer": BYTES, "fim": None, "sequence_length": 16, "shuffle": False, "valid_fraction": 0}


def row_numbers(samples):
    """Of the `numbered` rows that the samples hold, in order. The samples must be in order too."""
    ids = [token for sample in samples for token in sample["labels"].tolist() if token >= 0]
    return [int(number) for number in re.findall(r"value_(\d+) = \1\n<\|endoftext\|>", BYTES.detokenize(ids))]


def listed(samples):
    return [(sample["input_ids"].tolist(), sample["labels"].tolist()) for sample in samples]


@pytest.fixture
def rows(tmp_path):
    """100 numbered rows in 4 files."""
    return write_files(tmp_path / "rows", {f"{part}.jsonl": content_rows(numbered(25, 25 * part)) for part in range(4)})
