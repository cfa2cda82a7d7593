import pytest

from tests.inspection.conftest import HOSTILE
from tests.support.browser import watched_page
from tests.support.preparing import call
from tests.support.requests import prepare_requests

pytestmark = pytest.mark.browser


@pytest.fixture
def open_page(tmp_path):
    with watched_page() as page:

        def load(*arguments):
            call("inspect", *arguments, "--samples=100", "--html", tmp_path / "page.html")
            page.goto((tmp_path / "page.html").as_uri())
            return page

        yield load


def test_the_verdict_comes_first_and_examples_can_be_browsed_in_both_orders(open_page, folder):
    page = open_page(folder, "model.data.fim.rate=1", "model.data.fim.spm_rate=0")
    assert page.inner_text("h1") == "No breach of the contract in 100 samples"
    tops = [page.locator(f"#{name}").bounding_box()["y"] for name in ("verdict", "plots", "examples")]
    assert tops == sorted(tops)

    def roles():
        return (
            page.locator("article:visible pre:visible")
            .first.locator("> span")
            .evaluate_all("all => all.map(e => e.classList[0])")
        )

    assert [role for role in roles() if role != "sentinel"] == ["prefix", "suffix", "middle", "end"]
    page.get_by_text("Source order").click()
    assert roles() == ["prefix", "middle", "suffix", "end"]
    first = page.inner_text("article:visible")
    page.get_by_label("Next sample").click()
    assert page.inner_text("article:visible") != first
    page.keyboard.press("ArrowLeft")
    assert page.inner_text("article:visible") == first

    page.locator("select").select_option(
        index=page.evaluate("articles.findIndex(a => a.querySelector('.source .fold'))")
    )
    lines = page.inner_text("article:visible").count("\n")
    page.locator(".fold:visible").first.click()
    assert page.inner_text("article:visible").count("\n") > lines

    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_failing_audit_opens_on_a_breach(open_page, folder):
    page = open_page(folder, "--dataset=nemo")
    assert "The contract is breached" in page.inner_text("h1")
    assert page.locator("article:visible .breach").count() == 1


def test_source_text_and_names_stay_text(open_page, hostile_folder):
    page = open_page(hostile_folder, "model.data.fim.rate=0")
    assert HOSTILE.split("\x1b")[0] in page.inner_text("article:visible")
    assert "<b>\\x1b[31m" in page.inner_text("article:visible")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_a_requests_snippets_are_shown_apart_from_its_code(open_page, kit, tmp_path):
    page = open_page(prepare_requests(tmp_path / "requests", kit))
    assert "Requests by editor" in page.inner_text("#plots")
    assert "Rates" not in page.inner_text("#plots")
    written = page.locator("pre.training .context").all_text_contents()
    assert any(text.startswith("# Path: package") for text in written)
    assert not any("# Path: package" in text for text in page.locator("pre.training .prefix").all_text_contents())
