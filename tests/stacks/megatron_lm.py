"""StarCoder's architecture through Megatron-LM's own pretrain()."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.corpora import build
from tests.support.requests import prepare_requests
from tests.support.training import ROOT, environment, free_port

STARCODER = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --group-query-attention --num-query-groups 1
    --seq-length 96 --max-position-embeddings 96 --hidden-dropout 0 --attention-dropout 0
    --micro-batch-size 2 --global-batch-size 4 --train-iters 6 --lr 3e-3 --seed 1 --split 8,2,0 --num-workers 0
    --eval-iters 1 --eval-interval 6 --log-interval 1 --tokenizer-type HuggingFaceTokenizer --cpu-stand-ins
"""
PARALLEL = ("--tensor-model-parallel-size=2", "--pipeline-model-parallel-size=2")
RECORDING = f"""
import json, os, runpy, torch
from nemo_fim import GPTFIMDataset
read = GPTFIMDataset.__getitem__
def recording(dataset, index):
    item = read(dataset, index)
    if dataset.index_split.name == "train":
        print(json.dumps(item["tokens"].tolist()), file=open(f"rank{{os.environ['RANK']}}", "a"))
    return item
GPTFIMDataset.__getitem__ = recording
if __name__ == "__main__":
    runpy.run_path({str(ROOT / "scripts" / "pretrain_gpt.py")!r}, run_name="__main__")
    assert not torch.distributed.is_initialized()
"""


def pretrain(folder, kit, ranks, *arguments):
    folder.mkdir()
    (folder / "recording.py").write_text(RECORDING)
    torchrun = (
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    command = [
        sys.executable,
        *torchrun,
        "recording.py",
        *STARCODER.split(),
        f"--tokenizer-model={kit.path}",
        *arguments,
    ]
    variables = environment(folder, CUDA_DEVICE_MAX_CONNECTIONS="1")
    done = subprocess.run(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300
    )
    print(done.stdout[-4000:])  # for pytest to show on a failure
    losses = {int(step): float(loss) for step, loss in re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", done.stdout)}
    return done, losses, [list(map(json.loads, path.read_text().splitlines())) for path in sorted(folder.glob("rank*"))]


def test_one_kv_group_resumes_at_tp_2_and_pp_2_with_the_losses_of_one_rank(kit, corpus, tmp_path):
    fim = (
        "--fim-data",
        "--fim-rate=0.9",
        "--fim-spm-rate=0",
        "--fim-loss=middle",
        "--fim-spans={line: 1, character: 1}",
    )
    data, saved = (f"--data-path={corpus}", *fim), tmp_path / "saved"
    done, single, (read,) = pretrain(tmp_path / "single", kit, 1, *data, f"--save={saved}", "--save-interval=2")
    assert done.returncode == 0, done.stdout[-4000:]
    block = {"rate": 0.9, "spm_rate": 0, "loss": "middle", "spans": {"line": 1, "character": 1}}
    expected = build(corpus, kit.tokenizer, block, (24, 8, 0), sequence_length=96, split="8,2,0")[0]
    assert read == [expected[index]["tokens"].tolist() for index in range(24)]
    assert single[6] < single[1] - 0.05
    assert "nemo-fim: example: " in done.stdout

    done, losses, _ = pretrain(
        tmp_path / "changed", kit, 1, *data, "--fim-rate=0.5", f"--load={saved}", "--ckpt-step=2"
    )
    assert (done.returncode != 0, losses) == (True, {})
    assert "fim.rate was 0.9 and is now 0.5" in done.stdout
    assert "--fim-allow-changed-resume" in done.stdout

    done, parallel, by_rank = pretrain(
        tmp_path / "parallel", kit, 4, *data, *PARALLEL, f"--load={saved}", "--ckpt-step=2"
    )
    assert done.returncode == 0, done.stdout[-4000:]
    assert by_rank == [read[8:]] * 4
    assert parallel == pytest.approx({step: single[step] for step in range(3, 7)}, abs=1e-5)


def test_requests_train_with_every_token_weighing_the_same(kit, tmp_path):
    data = f"--data-path={prepare_requests(tmp_path / 'requests', kit, '--max-tokens=96') / 'train'}"
    done, losses, _ = pretrain(tmp_path / "job", kit, 1, data)
    assert (done.returncode, len(losses)) == (0, 6), done.stdout[-4000:]
    _, in_one_batch, _ = pretrain(tmp_path / "whole", kit, 1, data, "--micro-batch-size=4")
    assert losses == pytest.approx(in_one_batch, abs=2e-5)


def test_a_named_format_trains_on_mock_data(kit, tmp_path):
    done, losses, (read,) = pretrain(tmp_path / "mock", kit, 1, "--mock-data", "--fim-format=qwen", "--fim-rate=1")
    assert (done.returncode, len(losses)) == (0, 6), done.stdout[-4000:]
    assert any(kit.id("<|fim_middle|>") in tokens for tokens in read)


def test_a_misspelt_sentinel_stops_the_job(kit, tmp_path):
    done, losses, _ = pretrain(tmp_path / "wrong", kit, 1, "--mock-data", "--fim-prefix-token=<fim_prefx>")
    assert (done.returncode != 0, losses) == (True, {})
    assert "Did you mean '<fim_prefix>'" in done.stdout
