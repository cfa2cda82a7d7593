import re
import shlex
import subprocess

import pytest

from nemo_fim.tokenizer.saving import save_tokenizer
from nemo_fim.tokenizer.training import train_tokenizer
from tests.support.code import short_files
from tests.support.models import load_model, save_model
from tests.support.preparing import json_lines, write_files
from tests.support.requests import commit
from tests.support.training import NEMO_FIM, ROOT, environment

SMALLER = {
    "train": ["+platform=cpu", "model.data.num_workers=0"],
    "--editor": ["--max-tokens=64"],
    "eval": ["--limit=4", "--max-new-tokens=8"],
    "lora": ["--steps=2", "--accumulate=1", "--sequence-length=64"],
}


@pytest.mark.slow
def test_the_tutorials_commands_run_on_a_tiny_model(tmp_path):
    tokenizer = save_tokenizer(train_tokenizer(short_files(), 600), tmp_path / "tokenizer").parent
    save_model(tmp_path / "bigcode" / "starcoderbase-1b", "bigcode", tokenizer, 600)
    files = [(f"f{number}.py", text) for number, text in enumerate(short_files(44))]
    commit(tmp_path / "my-repo", dict(files[:40]))
    commit(tmp_path / "my-repo", dict(files[40:]), date="2026-07-01T12:00:00Z")
    rows = json_lines({"instruction": f"Say {number}", "output": str(number)} for number in range(20))
    write_files(tmp_path, {"instructions.jsonl": rows})

    blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.S))
    lines = [line for line in blocks.replace("\\\n", " ").splitlines() if line.startswith("nemo-fim ")]
    commands = [shlex.split(line, comments=True)[1:] for line in lines]
    assert [command[0] for command in commands[:6]] == ["import", "prepare", "plan", "train", "export", "eval"]
    output = ""
    for command in commands:
        variables = environment(tmp_path, HF_HUB_OFFLINE="1")
        done = subprocess.run(
            [NEMO_FIM, *command, *SMALLER.get("--editor" if "--editor" in command else command[0], ())],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, (command, done.stderr[-3000:])
        output += done.stdout
    assert re.search(r"nemo-fim: 2\.\d\d epochs of .*data/train", output)
    assert output.count("Baseline") == 3
    assert "baseline" in (tmp_path / "report.html").read_text()
    before = load_model(tmp_path / "bigcode" / "starcoderbase-1b").transformer.h[0].mlp.c_fc.weight
    for name in ("tuned", "merged"):
        assert 0 < (load_model(tmp_path / name).transformer.h[0].mlp.c_fc.weight - before).abs().max() < 0.01
