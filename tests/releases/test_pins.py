import json
from pathlib import Path

import pytest

from tests.releases.pins import FORMATS, KINDS, digests

RECORDED = json.loads((Path(__file__).parent / "digests.json").read_text())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_samples_streams_prompts_and_corpora_never_change_between_releases(kind, format, tmp_path):
    """Release 202471d made these digests. Never update them: they stand for runs that users will resume."""
    assert digests(kind, format, tmp_path) == RECORDED[f"{kind} {format}"]
