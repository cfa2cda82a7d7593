import json
import math
import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from nemo_fim.hosts.nemo.composing import compose_job
from nemo_fim.planning.estimates import Estimator, Layout
from nemo_fim.planning.hardware import GPUS, cgroup_limits, node_memory
from tests.hosts.test_recipes import PARAMETERS
from tests.support.forking import train_forked
from tests.support.models import KINDS, load_model, refused, report, save_model
from tests.support.preparing import call, content_rows, numbered, prepare, write_files
from tests.support.training import NO_SAVING, SMALL


@pytest.mark.parametrize("name", PARAMETERS)
def test_each_recipe_has_its_parameters_and_fits_as_it_is_laid_out(name):
    plan = report("plan", name, "--gpu", "a100-80gb", "--gpus", 8, "--tokens", "2B")
    assert plan["parameters"] == PARAMETERS[name]
    assert plan["configured"]["fits"]
    assert (plan["steps"], round(plan["epochs"], 2)) == (477, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_an_imported_model_has_transformers_count(kit, tmp_path, kind):
    report(
        "import", source := save_model(tmp_path / "a", kind, kit.path), "--out", tmp_path / "b", "--format=starcoder"
    )
    plan = report("plan", tmp_path / "b", "model.encoder_seq_length=64", "--tokens=1e6")
    assert plan["parameters"] == load_model(source).num_parameters()


@pytest.mark.parametrize(("steps", "gpu_hours"), [(250_000, 320_256), (8_500, 11_208)])
def test_the_published_starcoder_runs_lie_within_the_range(steps, gpu_hours):
    """They ran at TP 4 × PP 4 on 512 A100s, which NeMo's megatron-core cannot do with one KV group."""
    model = OmegaConf.to_container(compose_job("starcoder_15b", []).model, resolve=True)
    low, high = Estimator(model, 49152, True).seconds(Layout(4, 4, 32, 1), GPUS["a100-80gb"], steps * 512 * 8192)
    assert low < gpu_hours / 512 * 3600 < high <= 2 * low


def test_each_layout_that_is_offered_can_be_pasted():
    job = ("plan", "starcoder2_15b", "--tokens=100M", "--gpus=16")
    layouts = report(*job)["layouts"]
    assert {layout["tensor"] for layout in layouts} == {1, 2, 4}  # it has four KV groups
    for layout in layouts[::5]:
        assert report(*job, *layout["overrides"])["configured"] == layout
        assert layout["memory"]["total"] < 80e9


def test_host_memory_counts_what_the_ranks_of_a_node_save():
    job, parameters = ("plan", "starcoder_7b", "model.pipeline_model_parallel_size=1"), PARAMETERS["starcoder_7b"]

    def bytes_per_parameter(*changes):
        return report(*job, *changes)["host_memory"]["checkpoint"] / parameters

    assert bytes_per_parameter() == 2 + 12
    assert bytes_per_parameter("--gpus=32") == 2 + 12 / 4
    assert bytes_per_parameter("--gpus=32", "+model.dist_ckpt_parallel_dist_opt=false") == 2 + 12
    assert bytes_per_parameter("--gpus=32", "model.optim.name=distributed_fused_adam") == 2 + 12 * 8
    text = call(*job)[1]
    assert "on the fullest node during a save:\n  checkpoint    102.6 GB\n  processes      32.0 GB" in text


def test_apexs_padding_of_each_layer_to_whole_buckets_is_counted():
    """Each of these 30 layers has 3 million parameters, in a bucket for 33.5 million."""
    small = ("plan", "starcoder2_3b", "model.hidden_size=576", "--gpus=1", "model.optim.name=distributed_fused_adam")
    assert 30 * 2**27 < report(*small)["configured"]["memory"]["gradients"] < 31 * 2**27


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/task", {"memory.max": "9", "job/memory.max": "5", "job/task/memory.max": "max"}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/job/task",
            {"memory/memory.limit_in_bytes": "9", "memory/job/memory.limit_in_bytes": "5"},
        ),
    ],
)
def test_the_limits_of_a_control_group_and_its_parents_are_read(tmp_path, membership, limits):
    files = {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in limits.items()}
    assert list(cgroup_limits(write_files(tmp_path, files | {"proc/self/cgroup": membership}))) == [5, 9]


def test_slurms_limit_counts_unless_it_is_the_whole_node(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert node_memory() > 100 << 20
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert node_memory() == 100 << 20


def test_a_model_that_cannot_fit_is_told_so():
    status, output, _ = call("plan", "starcoder_15b", "--tokens=1e8", "--gpus=1")
    assert status == 0
    assert "one model needs 4 ranks" in output
    assert "No layout fits 1 × a100-80gb" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("starcodr_15b",), "Did you mean 'starcoder_15b'"),
        (("starcoder_1b", "epochs=2"), "Epochs need a corpus"),
        (("starcoder_1b", "epochs=-1", "--tokens=5"), "epochs must be a number above 0"),
        (("starcoder_1b", "--gpus=12"), "Give a multiple of 8"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    assert cause in refused("plan", *arguments)


def test_a_plan_imports_no_trainer():
    program = "import sys; from nemo_fim.cli.main import main; assert main(['plan', 'starcoder_1b']) == 0"
    program += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


@pytest.mark.slow
def test_steps_epochs_weights_and_optimizer_state_are_those_of_a_real_run(tmp_path):
    data = prepare(tmp_path / "data", write_files(tmp_path / "raw", {"a.jsonl": content_rows(numbered(40))}))
    layout = ("trainer.devices=4", "model.tensor_model_parallel_size=2", "model.pipeline_model_parallel_size=2")
    job = (*SMALL, *layout, "+platform=cpu", f"+data={data.out}", "epochs=5")
    plan = report("plan", "starcoder_tiny", *job, "--gpus=4")
    run = train_forked(tmp_path / "job", *job, NO_SAVING, ranks=4).succeeded()
    tokens = data.report["splits"]["train"]["tokens"]
    assert len(run.losses()) == plan["steps"] == math.ceil(5 * tokens / (4 * 96))
    assert f"training on {plan['tokens']:,} tokens" in run.output
    assert f"{plan['epochs']:.2f} epochs of {data.out / 'train'}, which has {tokens} tokens. Past 4" in run.output
    held = [json.loads((run.folder / f"memory{rank}.json").read_text()) for rank in range(4)]
    assert {kind: plan["configured"]["memory"][kind] for kind in held[0]} in held
