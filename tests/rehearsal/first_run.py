"""What a user meets first on a machine that has a GPU, its libraries, or only one of the two."""

import json
import os
import subprocess
import sys

from nemo_fim.cli import demo
from tests.support.models import report
from tests.support.training import ROOT


def test_the_demo_takes_the_gpu_where_nothing_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "missing_for_recipes", list)
    monkeypatch.setattr(demo, "TRAINER", (sys.executable, "-m", "tests.rehearsal.rank"))
    result = report("demo", "--steps=30", "--out", tmp_path)
    assert result["device"] == "gpu"
    assert "+platform=cpu" not in result["train_command"]
    assert "name: mcore_distributed_optim" in (tmp_path / "train.log").read_text()
    assert result["last_loss"] < result["first_loss"] - 1
    assert result["infill"]["middle"].strip()


def test_the_demo_runs_on_the_cpu_where_transformer_engine_is_installed_but_cannot_load(tmp_path):
    """This is the wheel with no stand-ins, so to import it is fatal, in the demo and in its trainer."""
    path = os.pathsep.join([str(ROOT), os.environ["TRANSFORMER_ENGINE"]])
    command = [sys.executable, "-m", "nemo_fim", "demo", "--steps=2", "--json", "--out", tmp_path]
    variables = os.environ | {"PYTHONPATH": path, "OMP_DISPLAY_ENV": "verbose"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "For a GPU it lacks: a GPU that torch can use, Apex. " in done.stderr
    assert json.loads(done.stdout)["device"] == "cpu"
    for output in (done.stderr, (tmp_path / "train.log").read_text()):
        assert "GOMP_SPINCOUNT = '0'" in output  # OpenMP's own word that waiting threads sleep
