import pytest

from tests.evaluation.conftest import completion_rows, infill_rows
from tests.support.preparing import call


@pytest.fixture
def against(evaluate, rows_file):
    def run(tasks, before, after, *arguments):
        old = rows_file("before.jsonl", [row | {"stopped": False} for row in completion_rows(before)])
        new = rows_file("after.jsonl", [row | {"stopped": True} for row in completion_rows(after)])
        return evaluate(rows_file("t.jsonl", tasks), "--completions", new, "--baseline", old, *arguments)

    return run


@pytest.mark.parametrize("silence", [[""] * 40, [" \n"] * 40, ["<|endoftext|>x + 1"] * 40, [None] * 40])
def test_a_model_that_answers_nothing_gains_nothing(against, silence):
    tasks = [row | {"canonical_solution": "\n"} if n < 15 else row for n, row in enumerate(infill_rows(40))]
    report = against(tasks, ["???"] * 40, silence)
    changes = {name: (own["change"], own["verdict"]) for name, own in report["comparison"].items()}
    assert changes.pop("empty_rate") == (1, "worse")
    assert changes == dict.fromkeys(
        ("exact_match", "first_line_match", "edit_similarity", "stop_rate"), (0, "within noise")
    )
    assert report["verdict"] == "worse"
    assert report["empty_middles"] == {"tasks": 15, "left_empty": 0 if None in silence else 15}


def test_tests_that_pass_with_nothing_written_earn_no_praise(against):
    tasks = [row | {"prompt": "def f(x):\n    return 2", "canonical_solution": " * x"} for row in infill_rows(8)]
    silent = against(tasks, ["?"] * 8, [""] * 8, "--execute")
    assert (silent["pass_at_1"], silent["comparison"]["pass_at_1"]["verdict"]) == (1, "from empty answers")
    assert silent["verdict"] == "worse"
    assert against(tasks, ["?"] * 8, [" * x"] * 8, "--execute")["comparison"]["pass_at_1"]["verdict"] == "better"


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (["?"] * 30, ["x + 1"] * 30, "better"),
        (["x + 1"] * 30, ["x + 2"] * 30, "worse"),
        (["?"] * 30, ["x + 1"] * 15 + [""] * 15, "mixed"),
        ([""] * 30, ["?"] * 30, "unclear"),
        (["?"] * 30, ["x + 2"] * 30, "unclear"),
    ],
)
def test_only_more_right_answers_and_no_loss_make_a_model_better(against, before, after, verdict):
    assert against(infill_rows(30), before, after)["verdict"] == verdict


def test_the_first_line_is_scored_apart_and_tasks_are_grouped(against):
    place = [{"language": "go", "kind": "block"}] * 8 + [{"language": "python", "kind": "line"}] * 2
    tasks = [
        row | own | {"canonical_solution": "\n  a \r\n  b\n"} for row, own in zip(infill_rows(10), place, strict=True)
    ]
    report = against(tasks, ["b"] * 10, ["a \n  b"] * 8 + ["a\nc", "ab"])
    assert (report["exact_match"], report["first_line_match"]) == (0.8, 0.9)
    assert {name: own["first_line_match"] for name, own in report["kinds"].items()} == {"block": 1, "line": 0.5}
    verdicts = {name: own["comparison"]["exact_match"]["verdict"] for name, own in report["languages"].items()}
    assert verdicts == {"go": "better", "python": "within noise"}


def test_tasks_that_all_want_nothing_have_no_scores(rows_file, tmp_path):
    tasks = rows_file("t.jsonl", [row | {"canonical_solution": "", "kind": "line"} for row in infill_rows(3)])
    file = rows_file("c.jsonl", completion_rows(["", "", "x"]))
    for baseline in ((), ("--baseline", file)):
        _, output, _ = call("eval", "--tasks", tasks, "--completions", file, *baseline, "--html", tmp_path / "p.html")
        assert "rightly left 2 of them empty" in output
        assert "Exact match" not in output
