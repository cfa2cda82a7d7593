"""Shows the user one decoded example at start-up. It needs no megatron-core, so `lora` does so too."""

import json
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Protocol

from nemo_fim.formats.vocabulary import Vocabulary

_SHOWN_CHARACTERS = 160


class Log(Protocol):
    def info(self, message: str, /) -> None: ...

    def warning(self, message: str, /) -> None: ...


def report_example(samples: Iterable[Any], vocabulary: Vocabulary, log: Log) -> bool:
    """Log the first example among the samples' ids, decoded. Returns whether there was one."""
    sentinels, enders = set(vocabulary.sentinels.values()), {vocabulary.end, vocabulary.eod, vocabulary.separator}
    for sample in samples:
        ids = sample.tolist()
        starts = [index for index, token in enumerate(ids) if token in sentinels][: len(sentinels)]
        end = next((index for index in range(starts[-1], len(ids)) if ids[index] in enders), None) if starts else None
        if end is not None:
            stretches = (ids[start:stop] for start, stop in pairwise([*starts, end + 1]))
            text = "".join(_shortened(vocabulary.codec.tokenizer.detokenize(stretch)) for stretch in stretches)
            log.info(f"nemo-fim: example: {json.dumps(text, ensure_ascii=False)}")
            return True
    return False


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
