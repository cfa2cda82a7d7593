import doctest

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nemo_fim.fim
from nemo_fim.fim.draws import Draws
from tests.fim.reference import reference_sample
from tests.fim.test_contract import FRAGMENTS
from tests.support.windows import make_transform, windows

TEXTS = st.lists(st.sampled_from([*FRAGMENTS, " return", "self.value"]), min_size=1, max_size=30).map("".join)


@pytest.mark.parametrize("kind", ["starcoder", "qwen", "llama3", "strings"])
@given(st.lists(TEXTS, min_size=1, max_size=5), st.integers(5, 60), st.sampled_from([0.5, 1]), st.integers(0, 99))
def test_the_transform_gives_the_references_samples(kits, kind, texts, length, rate, seed):
    kit = kits(kind)
    transform = make_transform(kit, seed, rate=rate, spm_rate=0.5)
    for excerpts in windows([kit.document(text) for text in texts], length, epochs=3):
        first = excerpts[0]
        if not transform.vocabulary.codec.continues[first.stored[first.start]]:
            expected = reference_sample(kit, excerpts, length, Draws(seed), rate, 0.5)
            assert transform(excerpts, length).ids.tolist() == expected


def test_the_worked_example_is_true():
    result = doctest.testmod(nemo_fim.fim)
    assert result.attempted > 0
    assert result.failed == 0
