import re

import pytest

from tests.instructions.test_conversations import conversations  # noqa: F401
from tests.support.models import report
from tests.support.preparing import prepare, write_files

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("format", ["qwen", "starcoder2", "codellama"])
def test_each_piece_is_named_by_its_own_file_and_the_page_shows_the_corpus(kit, tmp_path, format):
    files = {f"f{n}.py": f"own_{n}_ = 1\n" * (5 + n % 40) for n in range(60)} | {"<b>.log": "ok\n" * 4000}
    out = prepare(
        tmp_path / "data",
        write_files(tmp_path / "r", files),
        "--format",
        format,
        "--max-tokens=9000",
        tokenizer=kit.path,
    ).out
    audit = report("inspect", out, "--samples=24", "--html", tmp_path / "page.html")
    named = [
        (piece["source"], f"r/f{number}.py")
        for sample in audit["shown"]
        for piece in sample["pieces"]
        for stretch in piece["stretches"]
        for number in set(re.findall(r"own_(\d+)_", stretch["text"]))
    ]
    assert len(set(named)) > 8
    assert [source for source, _own in named] == [own for _source, own in named]
    page = (tmp_path / "page.html").read_text()
    assert ("Tokens by language" in page, "r/&lt;b&gt;.log alone has" in page) == (True, True)


def test_conversations_keep_the_contract(conversations):  # noqa: F811
    audit = report("inspect", conversations, "--samples=5")
    assert audit["ok"]
    assert audit["shown"][0]["pieces"][0]["source"].startswith("a.jsonl:")
