import shutil

import pytest
import torch
import transformers

from nemo_fim.evaluation.held_out import cut_tasks
from tests.evaluation.conftest import infill_rows, saved
from tests.support.code import library_files, short_files
from tests.support.preparing import call, prepare, write_files

CHOICES = [
    {"ctx": "The cat", "endings": ["sat.", "sat down on the mat.", "x", "ran"], "label": "1"},
    {"ctx": "Then it", "endings": ["go", "slept for the day.", "ate", "left"], "label": 0},
]


def test_a_trained_model_beats_its_baseline(evaluate, rows_file, models):
    arguments = ("--model", models[1], "--baseline", models[0], "--max-new-tokens=12", "--execute")
    report = evaluate(rows_file("t.jsonl", infill_rows(12)), *arguments)
    assert [report[key] for key in ("exact_match", "edit_similarity", "stop_rate", "pass_at_1")] == [1, 1, 1, 1]
    assert report["baseline"]["exact_match"] == 0
    assert report["comparison"]["exact_match"]["beyond_noise"]


def test_batches_do_not_change_completions_and_long_prompts_are_shortened(evaluate, rows_file, models, tmp_path):
    tasks = rows_file(
        "t.jsonl", [row | {"prompt": row["prompt"][n:] * (1 + n // 6 * 9)} for n, row in enumerate(infill_rows(8))]
    )
    arguments = ("--model", models[1], "--max-new-tokens=12")
    together = evaluate(tasks, *arguments, "--batch-size=8")
    rows = saved(together)
    shutil.rmtree(tmp_path / "saved")
    assert saved(evaluate(tasks, *arguments, "--batch-size=1")) == rows
    assert together["shortened"] == 2


def test_a_model_saved_again_in_place_is_run_again(evaluate, rows_file, models, tmp_path):
    tasks, arguments = rows_file("t.jsonl", infill_rows(2)), ("--model", tmp_path / "model", "--max-new-tokens=12")
    for expected, model in enumerate(models):
        shutil.copytree(model, tmp_path / "model", dirs_exist_ok=True)
        assert evaluate(tasks, *arguments)["exact_match"] == expected


def test_hellaswag_scores_the_endings_tokens_alone(evaluate, rows_file, models):
    report = evaluate(rows_file("t.jsonl", CHOICES), "--model", models[1])
    model = transformers.AutoModelForCausalLM.from_pretrained(models[1])
    for number, task in enumerate(CHOICES):
        for ending, score in zip(task["endings"], saved(report)[str(number)]["log_likelihoods"], strict=True):
            ids = torch.tensor([[*f"{task['ctx']} {ending}".encode()]])
            labels = ids.clone()
            labels[0, : len(task["ctx"])] = -100
            assert score == pytest.approx(-model(ids, labels=labels).loss.item() * (len(ending) + 1), rel=1e-4)


def test_models_that_cannot_be_scored(evaluate, rows_file, models, kit, tmp_path):
    tasks = rows_file("t.jsonl", infill_rows(1))
    assert "does not load as a Hugging Face" in evaluate(tasks, "--model", tmp_path, status=2)
    assert "Lower --max-new-tokens" in evaluate(tasks, "--model", models[0], status=2)
    assert "Name its own with --format" in evaluate(tasks, "--model", models[0], "--tokenizer", kit.path, status=2)


def test_an_endpoint_is_retried_and_resumed(evaluate, rows_file, endpoint, tmp_path):
    arguments = (rows_file("t.jsonl", infill_rows(8)), "--model", endpoint.url, "--batch-size=2", "--served-name=mine")
    endpoint.statuses = [200, 503, 200, 401]
    assert "Set OPENAI_API_KEY" in evaluate(*arguments, status=2)
    with next((tmp_path / "saved").iterdir()).open("a") as partial:
        partial.write('{"task_id": "t7", "compl')
    report = evaluate(*arguments)
    assert (report["exact_match"], report["stop_rate"], saved(report)["t0"]["stopped"]) == (7 / 8, 7 / 8, False)
    path, key, request = endpoint.seen[0]
    assert (len(endpoint.seen), path, key, request["model"]) == (
        4,
        "/v1/completions",
        "Bearer key-for-this-test",
        "mine",
    )
    assert request["prompt"][0] == "<fim_prefix>def f(x):  # 0\n    return <fim_suffix>\n<fim_middle>"
    evaluate(*arguments)  # another model may be behind the address by now
    assert len(endpoint.seen) == 8


def test_an_endpoint_takes_other_formats_and_ids(evaluate, rows_file, endpoint, kit):
    tasks = rows_file("t.jsonl", infill_rows(2))
    evaluate(tasks, "--model", endpoint.url, "--format=codestral")
    evaluate(tasks, "--model", endpoint.url, "--format=codestral", "--tokenizer", kit.path)
    text, ids = (request["prompt"][0] for *_, request in endpoint.seen)
    assert (text, kit.text(ids)) == ("[SUFFIX]\n[PREFIX]def f(x):  # 0\n    return ", f"<s>{text}")


def test_an_endpoint_is_asked_in_the_format_of_the_tasks_folder(evaluate, endpoint, kit, tmp_path):
    code = write_files(tmp_path / "code", {f"f{n}.py": text for n, text in enumerate(short_files(20))})
    folder = prepare(tmp_path / "data", code, "--format=qwen", "--valid-path=f1*", tokenizer=kit.path).out
    assert evaluate(folder, "--model", endpoint.url, "--limit=2")["format"] == "qwen"
    assert endpoint.seen[0][2]["prompt"][0].startswith("<|fim_prefix|>")
    assert evaluate(folder, "--model", endpoint.url, "--limit=2", "--tokenizer", kit.path)["format"] == "qwen"
    _, output, _ = call("eval", "--tasks", folder, "--model", endpoint.url, "--limit=2", "--out", tmp_path / "text")
    assert "Prompts were in the qwen format." in output


def test_an_endpoint_gets_the_formats_own_stops_and_keeps_special_tokens(evaluate, rows_file, endpoint, kit):
    tasks = rows_file("t.jsonl", infill_rows(2))
    evaluate(tasks, "--model", endpoint.url, "--format=deepseek")
    evaluate(tasks, "--model", endpoint.url, "--format=starcoder2", "--tokenizer", kit.path)
    text, ids = (request for *_, request in endpoint.seen)
    assert text["stop"] == ["<｜end▁of▁sentence｜>", "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]
    assert (text["preserved_tokens"], text["skip_special_tokens"]) == (text["stop"], False)
    assert ids["stop_token_ids"][:2] == [kit.tokenizer.eod, kit.id("<file_sep>")]


def test_a_server_that_refuses_further_options_is_asked_without_them(evaluate, rows_file, endpoint):
    endpoint.known_keys = {"model", "prompt", "temperature", "max_tokens", "stop"}
    assert evaluate(rows_file("t.jsonl", infill_rows(4)), "--model", endpoint.url)["exact_match"] == 3 / 4


def test_tgi_gets_text_in_batches_of_its_own_size(evaluate, rows_file, endpoint, kit):
    endpoint.is_tgi, tasks = True, rows_file("t.jsonl", infill_rows(8))
    report = evaluate(tasks, "--model", endpoint.url, "--format=starcoder2", "--tokenizer", kit.path)
    assert (report["exact_match"], report["stop_rate"]) == (1, 1)
    assert [len(request["prompt"]) for *_, request in endpoint.seen] == [4, 4]


def test_hellaswag_at_an_endpoint(evaluate, rows_file, endpoint):
    report = evaluate(rows_file("t.jsonl", CHOICES), "--model", endpoint.url)
    assert saved(report)["0"]["log_likelihoods"] == [-1, -5, -1, -1]
    assert (report["accuracy"], report["normalized_accuracy"]) == (0.5, 0)


@pytest.mark.parametrize(("kind", "format"), [("starcoder", "starcoder"), ("qwen", "qwen"), ("llama2", "codellama")])
def test_tasks_are_cut_from_validation_files_alone(kits, evaluate, rows_file, tmp_path, kind, format):
    texts = [text for text in library_files() if len(text) < 9000 and text.isascii()][:30]
    source = write_files(
        tmp_path / "project", {f"{'held' if n < 9 else 'seen'}/f{n}.py": text for n, text in enumerate(texts)}
    )
    folder = prepare(tmp_path / "data", source, "--valid-path=held/", "--format", format, tokenizer=kits(kind).path).out
    for spans in ("character", "cursor", "syntax", "line"):
        tasks = cut_tasks(folder, spans, 60, seed=0)
        assert len(set(tasks)) == 60
        for task in tasks:
            assert any((task.prompt + task.canonical_solution + task.suffix).lstrip("\n") in text for text in texts[:9])
    assert all(task.canonical_solution.endswith("\n") for task in tasks)
    completions = rows_file(
        "c.jsonl", [{"task_id": task.task_id, "completion": task.canonical_solution} for task in tasks]
    )
    assert evaluate(folder, "--completions", completions, "--limit=60")["exact_match"] == 1
    assert evaluate(tmp_path / "saved" / "held-out-tasks.jsonl", "--completions", completions)["exact_match"] == 1
