import numpy as np
import pytest

from nemo_fim.evaluation.noise import Origin, change_interval, p_value, score_interval
from nemo_fim.intervals import mean_interval, proportion_interval, t_quantile, t_tail
from tests.evaluation.conftest import completion_rows, infill_rows

TRIALS, TASKS = 400, 160


def simulated(rng, files, commits, skew):
    """Where tasks come from, and two equally good models' results, each lucky in its own files and commits."""
    weights = 1 / np.arange(1, files + 1) ** skew
    file, commit = rng.choice(files, TASKS, p=weights / weights.sum()), rng.integers(commits, size=TASKS)
    luck = rng.normal(size=(2, files))[:, file] + rng.normal(size=(2, commits))[:, commit]
    before, after = (luck + rng.normal(size=(2, TASKS)) > 0).astype(float)
    return list(map(Origin, file.tolist(), commit.tolist())), before, after


@pytest.mark.parametrize(("files", "commits", "skew"), [(20, 20, 0), (5, 80, 0), (80, 6, 0), (40, 40, 1)])
def test_intervals_cover_the_truth_when_tasks_share_files_and_commits(files, commits, skew):
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(TRIALS):
        origins, before, after = simulated(rng, files, commits, skew)
        shares, differences = after.tolist(), (after - before).tolist()
        intervals = {
            0.5: (score_interval(shares, origins), score_interval(shares, [Origin()] * TASKS)),
            0: (change_interval(differences, origins), change_interval(differences, [Origin()] * TASKS)),
        }
        covered = [low <= truth <= high for truth, pair in intervals.items() for low, high in pair]
        outcomes.append([*covered, p_value(differences, origins) < 0.05])
    share, naive_share, change, naive_change, false_alarms = np.mean(outcomes, axis=0)
    assert min(share, change) >= 0.93
    assert false_alarms <= 0.06
    assert max(naive_share, naive_change) < 0.8


def test_a_real_gain_is_found_although_files_and_commits_link_every_task():
    rng, found = np.random.default_rng(1), 0
    for _ in range(50):
        origins, before, after = simulated(rng, 40, 40, 0)
        improved = np.maximum(after, rng.random(TASKS) < 0.7)
        found += p_value((improved - before).tolist(), origins) < 0.05
    assert found >= 45


def test_tasks_that_share_nothing_keep_the_plain_intervals_and_mcnemars_test():
    origins = [Origin(f"file {n}", f"commit {n}") for n in range(20)]
    shares, means = [1.0] * 6 + [0.0] * 14, [n / 20 for n in range(20)]
    assert score_interval(shares, origins) == proportion_interval(0.3, 20)
    assert score_interval(means, origins) == mean_interval(means)
    assert p_value(shares, origins) == 2 / 2**6


def test_one_file_proves_nothing_and_no_success_in_few_files_proves_little():
    assert score_interval([1.0, 0.0] * 50, [Origin("a")] * 100) == (0, 1)
    assert p_value([1.0] * 100, [Origin("a")] * 100) == 1
    assert score_interval([0.0] * 100, [Origin(n % 5) for n in range(100)]) == proportion_interval(0, 5)


def test_students_t_matches_its_tables():
    table = {1: 12.706, 2: 4.303, 5: 2.571, 10: 2.228, 30: 2.042, 1000: 1.962}
    assert {degrees: round(t_quantile(degrees), 3) for degrees in table} == table
    assert t_tail(-3.25, 9) == pytest.approx(0.01, abs=1e-4)


@pytest.mark.parametrize(
    ("place", "is_beyond_noise"),
    [
        (lambda n: {}, True),
        (lambda n: {"path": f"f{n // 10}.py"}, False),
        (lambda n: {"path": f"f{n}.py", "commit": f"c{n // 10}"}, False),
        (lambda n: {"path": f"f{n}.py", "commit": "one snapshot"}, True),
        (lambda n: {"path": "main.py", "repository": f"r{n}"}, True),
        (lambda n: {"task_id": f"valid/{n // 10}/{n}"}, False),
        (lambda n: {"task_id": f"SingleLineInfilling/HumanEval/{n // 10}/L{n}"}, False),
    ],
)
def test_a_gain_that_is_all_in_one_file_or_commit_is_noise(evaluate, rows_file, place, is_beyond_noise):
    tasks = [row | place(n) for n, row in enumerate(infill_rows(100))]

    def completions(name, right):
        rows = completion_rows(["x + 1"] * right + ["y"] * (100 - right))
        return rows_file(name, [row | {"task_id": task["task_id"]} for row, task in zip(rows, tasks, strict=True)])

    files = ("--completions", completions("after.jsonl", 10), "--baseline", completions("before.jsonl", 0))
    assert evaluate(rows_file("t.jsonl", tasks), *files)["comparison"]["exact_match"]["beyond_noise"] == is_beyond_noise
