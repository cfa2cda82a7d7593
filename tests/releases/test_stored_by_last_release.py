"""The last release, taken from git, stores one of everything. Today's code opens each."""

import json
import shutil
import subprocess
import sys

import pytest

from nemo_fim import NumpyFIMStream
from tests.releases.pins import stream_samples
from tests.support.code import short_files
from tests.support.forking import train_forked
from tests.support.models import load_model, report, save_model
from tests.support.preparing import content_rows, json_lines, write_files
from tests.support.training import NO_SAVING, ROOT, environment, train

pytestmark = [pytest.mark.slow, pytest.mark.last_release]

LAST_RELEASE = "202471d"
STREAM = """
import itertools, json, nemo_fim
stream = nemo_fim.NumpyFIMStream("code", sequence_length=96, buffer_bytes=9000)
samples = iter(stream)
list(itertools.islice(samples, 40))
state = stream.state_dict()
print(json.dumps([nemo_fim.__file__, state, [[array.tolist() for array in item.values()] for item in samples]]))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", LAST_RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    if not (folder / "nemo_fim" / "conf").exists():  # where an install puts the recipes
        (folder / "nemo_fim" / "conf").symlink_to(folder / "conf")
    return folder


@pytest.fixture(scope="module")
def stored(release, kit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    save_model(folder / "source", "qwen2", kit.path)
    rows = [{"instruction": f"Say {number}.", "output": f"It is {number}."} for number in range(60)]
    write_files(folder, {"code.jsonl": content_rows(short_files()), "rows.jsonl": json_lines(rows)})
    for command in (
        "import source --out model --format=starcoder --add-token=<|EOT|>",
        "prepare code.jsonl --tokenizer model --out code --workers=1",
        "prepare rows.jsonl --tokenizer model --out rows --workers=1",
    ):
        run_release(release, folder, "-m", "nemo_fim", *command.split())
    return folder


def run_release(release, folder, *arguments):
    variables = environment(folder, PYTHONPATH=str(release))
    return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=variables)


@pytest.fixture(scope="module")
def fine_tune(stored):
    sizes = ("model.global_batch_size=4", "model.encoder_seq_length=96", "model.data.num_workers=0")
    steps = ("trainer.max_steps=6", "trainer.val_check_interval=3", "trainer.enable_progress_bar=false")
    blend = f"+data=[2,{stored / 'code'},1,{stored / 'rows'}]"
    return (f"--config-path={stored / 'model'}", "--config-name=finetune", "+platform=cpu", blend, *sizes, *steps)


@pytest.fixture(scope="module")
def old_run(release, stored, fine_tune):
    command = (sys.executable, release / "scripts" / "megatron_gpt_pretraining.py")
    run = train(stored / "old", *fine_tune, command=command, PYTHONPATH=str(release)).succeeded()
    assert b'"format_version": 1' in (run.checkpoint("*-last") / "common.pt").read_bytes()
    return run


def test_its_corpora_and_imported_folder_train_as_they_did(fine_tune, old_run, tmp_path):
    run = train_forked(tmp_path, *fine_tune, NO_SAVING).succeeded()
    assert run.batches() == old_run.batches()
    assert run.losses() == pytest.approx(old_run.losses(), abs=1e-5)


def test_its_checkpoint_resumes(fine_tune, old_run, tmp_path):
    shutil.copytree(old_run.checkpoint("*step=3-*"), tmp_path / "run" / "checkpoints" / "third")
    run = train_forked(tmp_path, *fine_tune).succeeded()
    assert run.batches() == {step: batch for step, batch in old_run.batches().items() if step >= 3}
    assert run.losses() == pytest.approx({step: loss for step, loss in old_run.losses().items() if step >= 3}, abs=1e-5)


def test_its_finished_run_grows(fine_tune, old_run, tmp_path):
    shutil.copytree(old_run.folder / "run", tmp_path / "run")
    run = train_forked(tmp_path, *fine_tune, "trainer.max_steps=12").succeeded()
    assert list(run.batches()) == list(range(6, 12))
    samples = [tuple(tokens) for each in (old_run, run) for batch in each.batches().values() for tokens, *_ in batch]
    assert len(set(samples)) == len(samples) == 48


def test_its_checkpoint_exports(old_run, tmp_path):
    report("export", old_run.folder / "run", "--out", tmp_path / "exported")
    assert load_model(tmp_path / "exported").config.model_type == "qwen2"


def test_its_stream_state_resumes(release, stored):
    origin, state, rest = json.loads(run_release(release, stored, "-c", STREAM))
    assert origin.startswith(str(release))
    stream = NumpyFIMStream(stored / "code", sequence_length=96, buffer_bytes=9000)
    stream.load_state_dict(state)
    assert len(rest) > 100
    assert stream_samples(stream) == rest
