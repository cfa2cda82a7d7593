import sys
import time

import numpy as np
import psutil
import pytest

from nemo_fim import load_tokenizer
from tests.support.code import short_files
from tests.support.corpora import all_tokens, build
from tests.support.forking import train_forked
from tests.support.preparing import prepare, write_files
from tests.support.published import published
from tests.support.training import NEMO_FIM, NO_SAVING, SCRIPT, SMALL, STEPS, finish, free_port, start, train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fine_tune(job, unbroken):
    """From one checkpoint, with loss on the middle alone, so that the masks matter too."""
    return (*job, NO_SAVING, f"model.restore_from_path={unbroken.checkpoint('*.nemo')}", "model.data.fim.loss=middle")


@pytest.fixture(scope="module")
def single(fine_tune, tmp_path_factory):
    return train_forked(tmp_path_factory.mktemp("single"), *fine_tune).succeeded()


def under_lightning(folder, ranks, overrides):
    return train(folder, *overrides, command=(NEMO_FIM, "train"))


def forked(folder, ranks, overrides):
    return train_forked(folder, *overrides, ranks=ranks)


def under_torchrun(folder, ranks, overrides):
    torchrun = (sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1")
    return train(folder, *overrides, command=(*torchrun, f"--master-port={free_port()}", SCRIPT[1]))


def under_slurm(folder, ranks, overrides):
    """The variables that srun gives the tasks of two one-task nodes."""
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "fim", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1"}
    job |= {"SLURM_NNODES": "2", "SLURM_NODELIST": "localhost", "SLURM_LOCALID": "0", "MASTER_PORT": str(free_port())}
    overrides = (*overrides, "trainer.devices=1", "trainer.num_nodes=2")
    return finish(folder, *(start(folder, *overrides, **job, SLURM_PROCID=rank, SLURM_NODEID=rank) for rank in "01"))


def test_restore_from_path_loads_the_weights_and_starts_the_data_again(single, unbroken):
    assert [sample[0] for sample in single.batches()[0]] == [sample[0] for sample in unbroken.batches()[0]]
    before, after = (np.mean(run.rows("token_losses")[0]["token_losses"]) for run in (unbroken, single))
    assert after < before - 0.1


@pytest.mark.parametrize(
    ("tensor", "pipeline", "data", "launch"),
    [(2, 1, 1, under_lightning), (1, 2, 1, under_slurm), (1, 1, 2, under_torchrun), (2, 2, 1, forked)],
)
def test_every_layout_trains_as_one_rank_does(kit, fine_tune, single, tmp_path, tensor, pipeline, data, launch):
    ranks = tensor * pipeline * data
    layout = (f"model.tensor_model_parallel_size={tensor}", f"model.pipeline_model_parallel_size={pipeline}")
    run = launch(tmp_path, ranks, (*fine_tune, f"trainer.devices={ranks}", *layout)).succeeded()

    by_copy = {}
    for rank in range(ranks):
        assert by_copy.setdefault(run.rows("loss", rank)[0]["dp"], run.batches(rank)) == run.batches(rank)
    assert len(by_copy) == data
    for step, batch in single.batches().items():
        assert [sample for copy in range(data) for sample in by_copy[copy][step]] == batch
        assert len({tuple(tokens) for tokens, _labels, _mask in batch}) == 4
    assert len(run.losses()) == STEPS
    assert run.losses() == pytest.approx(single.losses(), abs=1e-5)
    assert run.output.count("nemo-fim: example: ") == 1
    assert "averages per micro-batch" in run.output

    if data == 1:  # NeMo's loss is the mean over the tokens that our mask keeps, on the last stage
        masks = np.array([[mask for *_, mask in row["samples"]] for row in run.rows("samples", ranks - 1)])
        losses = np.array([row["token_losses"] for row in run.rows("token_losses", ranks - 1)])
        means = (losses * masks).sum(axis=(1, 2)) / masks.sum(axis=(1, 2))
        assert list(run.losses().values()) == pytest.approx(means.reshape(STEPS, 2).mean(axis=1), abs=1e-5)
        labels = np.array([[labels for _, labels, _ in row["samples"]] for row in run.rows("samples", ranks - 1)])
        assert (labels == kit.id("<fim_middle>")).any()
        assert not masks[labels == kit.id("<fim_middle>")].any()


@pytest.mark.parametrize(("killed", "waiting"), [("0", "1"), ("1", "0")])
def test_a_failure_on_one_rank_ends_the_others(job, tmp_path, killed, waiting):
    run = train(tmp_path, *job, NO_SAVING, "trainer.devices=2", PROBE_KILL=killed, PROBE_HANG=waiting)
    assert run.status != 0
    survivor = run.rows("loss", int(waiting))[0]["pid"]

    def is_running():
        try:
            return psutil.Process(survivor).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.5)
    assert not is_running()


@pytest.mark.real_tokenizers
def test_starcoders_own_tokenizer_trains_at_tp_2_and_pp_2(tmp_path):
    source = write_files(tmp_path / "source", {f"{number}.py": text for number, text in enumerate(short_files())})
    data = prepare(tmp_path / "data", source, "--valid-fraction=0.1", tokenizer=published("starcoder")).out
    layout = ("model.tensor_model_parallel_size=2", "model.pipeline_model_parallel_size=2")
    run = train_forked(tmp_path, "+platform=cpu", *SMALL, f"+data={data}", *layout, ranks=4).succeeded()
    expected = build(
        str(data / "train"), load_tokenizer(data / "tokenizer"), {}, (24, 0, 0), random_seed=1234, sequence_length=96
    )[0]
    for rank in range(4):
        assert [tokens for batch in run.batches(rank).values() for tokens, *_ in batch] == all_tokens(expected, 24)
    assert run.losses()[STEPS - 1] < run.losses()[0]
    assert "nemo-fim: fast path" in run.output
    assert run.checkpoint("*step=6-*-last").is_dir()
