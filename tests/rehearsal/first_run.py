"""What a user meets first on a machine that has a GPU, its libraries, or only one of the two."""

import os
import sys

from nemo_fim.cli import demo
from tests.support.models import report
from tests.support.training import NO_SAVING, ROOT, STEPS, train


def test_the_demo_takes_the_gpu_where_nothing_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "missing_for_recipes", list)
    monkeypatch.setattr(demo, "TRAINER", (sys.executable, "-m", "tests.rehearsal.rank"))
    result = report("demo", "--steps=30", "--out", tmp_path)
    assert result["device"] == "gpu"
    assert "+platform=cpu" not in result["train_command"]
    assert "name: mcore_distributed_optim" in (tmp_path / "train.log").read_text()
    assert result["last_loss"] < result["first_loss"] - 1
    assert result["infill"]["middle"].strip()


def test_the_cpu_platform_runs_where_transformer_engine_is_installed(job, tmp_path):
    """This one is the wheel with no stand-ins, so even to import it is fatal."""
    path = os.pathsep.join([str(ROOT), os.environ["TRANSFORMER_ENGINE"]])
    assert len(train(tmp_path, *job, NO_SAVING, PYTHONPATH=path).succeeded().losses()) == STEPS
