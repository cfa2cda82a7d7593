import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_fim.formats.presets import FORMATS
from tests.support.code import short_files
from tests.support.windows import check_contract, make_transform, parts, whole, windows


def mixed_documents(kit, separator="<file_sep>", repository="<repo_name>"):
    texts, documents = list(short_files()), []
    while len(texts) > 6:
        documents += [
            kit.document(texts.pop()),
            kit.document("<s>", texts.pop()),
            kit.document("<reponame>", "a/b", "<filename>", "src/c.py\n" + texts.pop()),
            kit.document(repository, "a/b", separator, "c.py\n" + texts.pop(), separator, "d.py\n" + texts.pop()),
            kit.document(texts.pop())[:-1],
        ]
    return documents


@pytest.mark.parametrize("length", [9, 61, 700])
def test_every_tokenizer_keeps_the_contract_on_both_paths(any_kit, length):
    block = {"rate": 0.9, "fragment_rate": 0.9, "split_sample": "<file_sep>", "no_prefix": "<repo_name>"}
    fast, oracle = make_transform(any_kit, **block), make_transform(any_kit, oracle=True, **block)
    examples = 0
    for excerpts in list(windows(mixed_documents(any_kit), length))[:900]:
        sample = fast(excerpts, length)
        check_contract(any_kit, fast, excerpts, sample, length)
        slow = oracle(excerpts, length)
        assert (sample.ids.tolist(), *sample[1:]) == (slow.ids.tolist(), *slow[1:])
        examples += len(sample.examples)
    assert examples > 50


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kind", ["qwen", "sentencepiece"])
@pytest.mark.parametrize("cap", [None, 30])
def test_every_format_and_span_keeps_the_contract(kits, kind, name, cap):
    kit, format = kits(kind), FORMATS[name]
    spans = {"character": 1, "line": 1, "cursor": 1, "syntax": 1}
    transform = make_transform(kit, format=name, rate=1, spans=spans, language="python", max_middle_chars=cap)
    documents = mixed_documents(kit, format.file_separator or "<file_sep>", format.repository_token or "<repo_name>")
    documents += [
        kit.document(f"def f{n}(a, b):\r\n    if a:\n        return '語{n}'\n    return [b]\n" * 4) for n in range(30)
    ]
    kinds = set()
    for excerpts in windows(documents, 150):
        sample = transform(excerpts, 150)
        check_contract(kit, transform, excerpts, sample, 150)
        for example in sample.examples:
            kinds.add(example.span)
            middle = sample.ids[example.middle]
            assert cap is None or transform.vocabulary.codec.character_counts[middle].sum() <= cap
    assert kinds == set(spans)


FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "a",
    "Z",
    "if",
    "'s",
    "'",
    "1",
    "234",
    "):",
    '"',
    "_",
    "é",
    "語",
    "🙂",
    "\xa0",
]


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=25).map("".join), st.integers(6, 40))
def test_any_text_keeps_the_contract(any_kit, text, length):
    transform = make_transform(any_kit, rate=1, spans={"character": 2, "line": 1, "cursor": 1})
    for excerpts in windows([any_kit.document(text)], length, epochs=6):
        check_contract(any_kit, transform, excerpts, transform(excerpts, length), length)


def test_ids_that_the_tokenizer_never_wrote_lose_nothing(any_kit):
    rng, transform = random.Random(0), make_transform(any_kit, rate=1, spans={"character": 2, "line": 1, "cursor": 1})
    usable = [
        token for token in range(any_kit.tokenizer.vocab_size) if token not in transform.vocabulary.sentinels.values()
    ]
    documents = [[*rng.choices(usable, k=rng.randrange(1, 90)), any_kit.tokenizer.eod] for _ in range(400)]
    examples = 0
    for excerpts in windows(documents, 100):
        sample = transform(excerpts, 100)
        check_contract(any_kit, transform, excerpts, sample, 100, exact=False)
        examples += len(sample.examples)
    assert examples > 300


@pytest.mark.parametrize("kind", ["llama2", "metaspace", "sentencepiece", "unigram"])
def test_sentencepiece_parts_join_to_the_source_at_every_cut(kits, kind):
    kit, source = kits(kind), "    if x:\n"
    transform, seen = make_transform(kit, rate=1), set()
    dummy = "" if kind == "metaspace" else " "  # Metaspace adds none before a space
    for place in range(1500):
        sample = whole(transform, kit.document(source), place)
        prefix, middle, suffix = parts(kit, sample, sample.examples[0])
        assert prefix == "" or prefix.startswith(dummy)
        assert prefix.removeprefix(dummy) + middle + suffix == source
        seen.add((len(prefix), len(middle)))
    assert len(seen) == 11 * 12 // 2


def test_the_fast_path_is_taken_where_it_is_safe(any_kit):
    has_seams = any_kit.path.name not in ("strings", "unigram")
    assert make_transform(any_kit).vocabulary.codec.can_splice == has_seams
