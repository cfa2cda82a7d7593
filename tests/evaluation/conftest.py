import json

import pytest

from tests.support.preparing import call, json_lines, write_files


@pytest.fixture
def rows_file(tmp_path):
    return lambda name, rows: write_files(tmp_path, {name: json_lines(rows)}) / name


@pytest.fixture
def evaluate(tmp_path):
    def run(tasks, *arguments, status=0):
        found, output, errors = call("eval", "--tasks", tasks, *arguments, "--out", tmp_path / "saved", "--json")
        assert found == status, errors
        return errors if status else json.loads(output)

    return run


def infill_rows(count):
    return [
        {
            "task_id": f"t{n}",
            "entry_point": "f",
            "prompt": f"def f(x):  # {n}\n    return ",
            "suffix": "\n",
            "canonical_solution": "x + 1",
            "test": "def check(candidate):\n    assert candidate(1) == 2\n",
        }
        for n in range(count)
    ]


def completion_rows(texts):
    return [{"task_id": f"t{n}", "completion": text} for n, text in enumerate(texts)]
