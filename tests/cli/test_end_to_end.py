import json
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from nemo_fim.cli.train import path_override
from tests.support.forking import train_forked
from tests.support.preparing import call, content_rows, numbered, prepare, write_files
from tests.support.training import NEMO_FIM, NO_SAVING, ROOT, SMALL, STEPS, train


@pytest.mark.parametrize(
    "name", ["data", "123", "a/b", "with space/é", 'it\'s "q"', "a=b,[c]", "${HOME}", "back\\slash\\"]
)
def test_a_printed_path_stays_text(name):
    (override,) = OverridesParser.create().parse_overrides([path_override("data", Path(name))])
    assert OmegaConf.create({"data": override.value()}).data == name


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "format"), [("starcoder", "starcoder"), ("sentencepiece", "codellama")])
def test_five_files_train_by_the_printed_line_after_a_move(kits, tmp_path, kind, format):
    source = write_files(tmp_path / "queries", {f"q{n}.sql": f"SELECT {n} FROM t;\n" for n in range(5)})
    line = prepare(tmp_path / "my data", source, "--format", format, tokenizer=kits(kind).path).report["train_command"]
    (tmp_path / "my data").rename(tmp_path / "moved data")
    arguments = shlex.split(line.replace("my data", "moved data"))[1:]
    run = train(tmp_path / "job", *SMALL, NO_SAVING, "+platform=cpu", command=(NEMO_FIM, *arguments)).succeeded()
    middle = kits(kind).id("▁<MID>" if format == "codellama" else "<fim_middle>")
    assert len(run.losses()) == STEPS
    assert all(middle in tokens for tokens, *_ in run.batches()[0])


@pytest.mark.slow
def test_prepared_folders_blend_by_weight_and_need_the_models_tokenizer(kit, tmp_path):
    for name, texts in (("code", numbered(50)), ("prose", [f"Word {'z' * n} word.\n" for n in range(50)])):
        prepare(tmp_path / name, write_files(tmp_path / "raw", {"a.jsonl": content_rows(texts)}))
    members = f"model.data.fim.members=[{{path:{tmp_path / 'prose'},rate:0}}]"
    job = (*SMALL, NO_SAVING, "+platform=cpu", f"+data=[3,{tmp_path / 'code'},1,{tmp_path / 'prose'}]", members)
    run = train_forked(tmp_path / "job", *job, "model.data.fim.rate=1").succeeded()
    kinds = [(ord("z") in tokens, 258 in tokens) for batch in run.batches().values() for tokens, *_ in batch]
    assert (kinds.count((False, True)), kinds.count((True, False))) == (18, 6)
    other = train_forked(tmp_path / "other", *job, f"model.tokenizer.type={kit.path}")
    assert "made with another tokenizer" in other.refused()


def test_the_demo_leaves_a_foreign_folder_alone(tmp_path):
    status, _, errors = call("demo", "--out", write_files(tmp_path, {"run/mine.txt": "mine"}))
    assert (status, "the demo did not make it" in errors) == (2, True)
    assert (tmp_path / "run" / "mine.txt").exists()


def test_importing_the_package_and_its_plugin_is_light():
    program = "import sys, nemo_fim, hydra_plugins.nemo_fim_searchpath, nemo_fim.conf; print(sorted(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert not any(f"'{name}'" in modules for name in ("torch", "numpy", "tokenizers"))


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("checkout")
    names = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True).splitlines()
    write_files(folder, {name: (ROOT / name).read_bytes() for name in names if (ROOT / name).is_file()})
    for command in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-qm."],
    ):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def environment_beside_nemo(folder):
    """A new environment that sees this one's packages, but not its editable install of the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    ours = next(path for path in sys.path if path.endswith("site-packages"))
    (next(folder.glob("lib/*/site-packages")) / "nemo.pth").write_text(ours + "\n")
    return folder / "bin"


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_changes_no_package_and_runs_the_demo(checkout, tmp_path, origin):
    target = f"git+{checkout.as_uri()}"
    if origin == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, checkout], check=True, capture_output=True)
        target = next(tmp_path.glob("*.whl"))
        shipped = {name.removeprefix("nemo_fim/") for name in zipfile.ZipFile(target).namelist()}
        assert {str(path.relative_to(ROOT / "nemo_fim")) for path in ROOT.glob("nemo_fim/conf/**/*.yaml")} <= shipped
        assert {str(path.relative_to(ROOT / "nemo_fim")) for path in ROOT.glob("nemo_fim/**/*.py")} <= shipped
    scripts = environment_beside_nemo(tmp_path / "env")
    pip = [scripts / "python", "-m", "pip", "install", "-q"]
    plan = json.loads(subprocess.check_output([*pip, "--dry-run", "--report=-", target]))
    assert {item["metadata"]["name"] for item in plan["install"]} <= {"nemo-fim"}
    subprocess.run([*pip, "--no-deps", "--ignore-installed", target], check=True)
    where = subprocess.check_output(
        [scripts / "python", "-c", "import nemo_fim.conf as c; print(c.__file__)"], cwd=tmp_path
    )
    assert where.startswith(bytes(tmp_path / "env"))

    done = subprocess.run(
        [scripts / "nemo-fim", "demo", "--steps=30", "--json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["last_loss"] < report["first_loss"] - 1
    assert (Path(report["checkpoint"]) / "common.pt").is_file()
    assert report["infill"]["middle"].strip()
    assert report["device"] == "cpu"
    assert "For a GPU it lacks: a GPU that torch can use, Apex, Transformer Engine." in done.stderr
    assert "Fast path" in done.stderr
    assert "<fim_middle>" in done.stderr
    assert "[NeMo" not in done.stderr
