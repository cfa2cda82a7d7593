"""The checks that every host makes. They lie here because every version of megatron-core runs this folder."""

import json

import pytest

from nemo_fim import FIMError
from nemo_fim.hosts import checks
from tests.support.code import short_files
from tests.support.corpora import build, write_corpus


def start(train, folder, resumes=False, allows_changes=False, samples=40):
    run = checks.FolderRun(str(folder) if resumes else None, str(folder), allows_changes)
    checks.check_folder_run(train, samples, run, "--allow")


def test_the_report_has_the_epochs_the_settings_and_a_decoded_example(kit, corpus, tmp_path, capsys):
    start(build(corpus, kit.tokenizer, {"rate": 1, "spm_rate": 0})[0], tmp_path, samples=2000)
    output = capsys.readouterr().out
    tokens = sum(len(kit.document(text)) for text in short_files())
    assert f"{2000 * 128 / tokens:.2f} epochs of {corpus}, which has {tokens:,} tokens. Past 4" in output
    assert '"spm_rate": 0.0' in output
    assert "made with another" not in output
    example = json.loads(output.split("nemo-fim: example: ")[1])
    assert example.index("<fim_prefix>") == 0 < example.index("<fim_suffix>") < example.index("<fim_middle>")
    assert example.endswith("<|endoftext|>")


def test_a_corpus_of_another_tokenizer_is_warned_about(kits, kit, tmp_path, capsys):
    prefix = write_corpus(tmp_path / "code", map(kits("qwen").document, short_files()))
    start(build(prefix, kit.tokenizer, {})[0], tmp_path)
    assert "seems to have been made with another" in capsys.readouterr().out


def test_a_sentinel_past_the_embedding_is_refused(kit, corpus):
    train = build(corpus, kit.tokenizer, {})[0]
    checks.check_embedding(train, kit.id("<fim_suffix>") + 1, "--rows")
    with pytest.raises(FIMError, match=r"'<fim_suffix>' has id 2003, but the embedding has 2003 rows\. Raise --rows"):
        checks.check_embedding(train, kit.id("<fim_suffix>"), "--rows")


def test_a_changed_resume_is_refused_unless_it_is_allowed(kit, corpus, tmp_path, capsys):
    first, changed = (build(corpus, kit.tokenizer, {"rate": rate})[0] for rate in (0.5, 0.9))
    start(first, tmp_path, resumes=True)
    assert "has no record of its data" in capsys.readouterr().out
    start(first, tmp_path, resumes=True)
    with pytest.raises(FIMError, match=r"fim.rate was 0.5 and is now 0.9; sample count was 40 and is now 50.*--allow"):
        start(changed, tmp_path, resumes=True, samples=50)
    start(changed, tmp_path, resumes=True, allows_changes=True)
    start(changed, tmp_path, resumes=True)
    (tmp_path / checks.RECORD_FILE).write_text("{")
    with pytest.raises(FIMError, match=r"nemo_fim_data\.json is damaged"):
        start(changed, tmp_path, resumes=True)
