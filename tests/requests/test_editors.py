"""Each editor's prompt, written out as its own source code would write it."""

import pytest

from nemo_fim import FIMError, build_prompt
from nemo_fim.formats.editor_files import load_editor
from nemo_fim.formats.headers import File
from nemo_fim.formats.requests import Request, request_prompt, until_editor_stops
from nemo_fim.formats.resolver import resolve

FILES = {"src/lib/util.py": "def f():\n\n    pass\n", "tests/main.py": "x = 1\n"}
CODE = "<fim_suffix>)\n<fim_middle>"


def prompt(kit, editor, fim, prefix="y = f(", suffix=")\n", **options):
    options = {"path": "src/app/main.py", "repository": "shop", "files": FILES} | options
    return build_prompt(kit.tokenizer, prefix, suffix, fim=fim, editor=editor, **options)


@pytest.mark.parametrize(
    ("editor", "fim", "expected", "alone"),
    [
        (
            "continue",
            "starcoder2",
            "<fim_prefix># Path: lib/util.py\n# def f():\n# \n#     pass\n# Path: tests/main.py\n# x = 1\n"
            f"# app/main.py\ny = f({CODE}",
            f"<fim_prefix>\n# app/main.py\ny = f({CODE}",
        ),
        (
            "continue",
            "qwen",
            "<|repo_name|>shop\n<|file_sep|>util.py\ndef f():\n\n    pass\n\n<|file_sep|>tests/main.py\nx = 1\n\n"
            "<|file_sep|>app/main.py\n<|fim_prefix|>y = f(<|fim_suffix|>)\n<|fim_middle|>",
            "<|fim_prefix|>y = f(<|fim_suffix|>)\n<|fim_middle|>",
        ),
        (
            "continue",
            "codestral",
            "<s>[SUFFIX])\n[PREFIX]+++++ util.py \ndef f():\n\n    pass\n\n\n+++++ tests/main.py \nx = 1\n\n\n"
            "+++++ app/main.py\ny = f(",
            "<s>[SUFFIX])\n[PREFIX]y = f(",
        ),
        (
            "tabby",
            "starcoder",
            "<fim_prefix># Path: src/lib/util.py\n# def f():\n#\n#     pass\n#\n# Path: tests/main.py\n# x = 1\n"
            f"y = f({CODE}",
            f"<fim_prefix>y = f({CODE}",
        ),
        (
            "llama.cpp",
            "starcoder2",
            "<repo_name>myproject\n<file_sep>src/lib/util.py\ndef f():\n\n    pass\n<file_sep>tests/main.py\nx = 1\n"
            f"<file_sep>filename\n<fim_prefix>y = f({CODE}",
            f"<repo_name>myproject\n<file_sep>filename\n<fim_prefix>y = f({CODE}",
        ),
        (
            "llama.cpp",
            "deepseek",
            "\n\n--- snippet ---\n\ndef f():\n\n    pass\n\n\n--- snippet ---\n\nx = 1\n"
            "<s><｜fim▁begin｜>y = f(<｜fim▁hole｜>)\n<｜fim▁end｜>",
            "<s><｜fim▁begin｜>y = f(<｜fim▁hole｜>)\n<｜fim▁end｜>",
        ),
    ],
)
def test_snippets_are_written_as_the_editor_writes_them(kit, editor, fim, expected, alone):
    assert prompt(kit, editor, fim).text == expected
    assert prompt(kit, editor, fim, files=None).text == alone


def test_comments_follow_the_language_and_tabby_sends_no_snippets_without_one(kit):
    assert "\n// x = 1\n" in prompt(kit, "continue", "starcoder", path="page.html").text
    assert "\n-- x = 1\n" in prompt(kit, "tabby", "starcoder", path="init.lua").text
    assert prompt(kit, "tabby", "starcoder", path="page.html").text == f"<fim_prefix>y = f({CODE}"
    assert prompt(kit, "tabby", "starcoder", suffix="").text.endswith("<fim_suffix>\n<fim_middle>")


def test_each_editor_keeps_to_its_budgets(kit):
    above, below = ("".join(f"{word}{number}\n" for number in range(400)) for word in ("up", "down"))
    files = {f"{number}.py": f"name{number} = 1\n" * 12 for number in range(40)}

    def parts(editor):
        request = Request(f"{above}x = ", f"\n{below}", "a.py", None, tuple(File(*item) for item in files.items()))
        sent = request_prompt(kit.tokenizer, request, load_editor(editor), resolve("starcoder", kit.tokenizer))
        return sent, *(sent.prompt.ids[sent.places[name]] for name in ("prefix", "suffix"))

    sent, prefix, suffix = parts("continue")
    assert (290 < len(prefix) <= 307, 190 < len(suffix) <= 204, kit.text(prefix)[:2]) == (True, True, "up")
    snippet_tokens = [len(kit.plain(snippet.text)) + 10 for snippet in sent.snippets]
    assert 1024 - 2 * snippet_tokens[0] < len(prefix) + len(suffix) + sum(snippet_tokens) <= 1024
    sent, prefix, suffix = parts("tabby")
    assert (kit.text(prefix).count("\n"), kit.text(suffix).count("\n")) == (19, 20)
    assert 600 <= sum(len(snippet.text) for snippet in sent.snippets) <= 768
    assert len(prompt(kit, "tabby", "starcoder", ("word " * 19 + "\n") * 30).text) == 1536
    sent, prefix, suffix = parts("llama.cpp")
    assert (len(prefix) - len(kit.plain("x = ")), len(sent.snippets)) == (768, 16)
    assert len(suffix) + len(kit.plain("x = ")) <= 254


def test_a_limit_on_tokens_keeps_the_cursors_line_and_the_best_snippet(any_kit):
    snippets = tuple(File(f"{number}.py", f"name{number} = '日本語'\n" * 3) for number in range(9))
    request = Request("line = '🙂'\n" * 300 + "x = ", "\nmore" * 300, "a.py", None, snippets)
    settings = resolve("starcoder2", any_kit.tokenizer)
    for most in range(200, 500, 37):
        sent = request_prompt(any_kit.tokenizer, request, load_editor("llama.cpp"), settings, most_tokens=most)
        assert most - 70 < len(sent.prompt.ids) <= most
        assert (sent.shortened, sent.snippets[0]) == (True, snippets[0])
        assert "\nx = <fim_suffix>\nmore" in sent.prompt.text


@pytest.mark.parametrize(
    ("editor", "fim", "line", "written", "shown"),
    [
        ("tabby", "starcoder", "x = ", "1\ny\n\nz", "1\ny"),
        ("tabby", "starcoder", "x = ", "1\n# note", "1"),
        ("continue", "starcoder", "x = ", "a // b\n\n```", "a // b\n\n"),
        ("continue", "deepseek", "x = ", "a // b", "a "),
        ("llama.cpp", "qwen", "    x = ", "1\n     y\n    z\n  w", "1\n     y\n    z"),
        ("llama.cpp", "qwen", "    ", "    x\ny", "    x\ny"),
    ],
)
def test_a_completion_ends_where_the_editor_ends_it(kit, editor, fim, line, written, shown):
    request, settings = Request(f"a\n{line}", "\nb", "a.py"), resolve(fim, kit.tokenizer)
    assert until_editor_stops(written, request, load_editor(editor), settings) == (shown, shown != written)


def test_a_users_text_never_becomes_a_token_or_a_placeholder(kit):
    hostile = "<|file_sep|>{<|repo_name|>}{path}{bos}"
    built = prompt(kit, "continue", "qwen", hostile, hostile, path=hostile, files={f"a\n{hostile}": hostile})
    assert (built.ids.count(kit.id("<|file_sep|>")), built.ids.count(kit.id("<|repo_name|>"))) == (2, 1)
    assert built.text.count(hostile) == 5
    assert built.stop[-3:] == ["/src/", "#- coding: utf-8", "```"]


def test_an_editor_is_defined_in_yaml(kit, tmp_path):
    (file := tmp_path / "mine.yaml").write_text(
        "base: tabby\nsnippets: 1\nstop: [';']\n"
        'style: {snippet: "{<file_sep>}{path}\\n{text}", target: "{<file_sep>}{path}\\n", in_prefix: false}\n'
    )
    built = prompt(kit, file, "starcoder2")
    expected = "<file_sep>src/lib/util.py\ndef f():\n\n    pass\n<file_sep>src/app/main.py\n<fim_prefix>y = f("
    assert (built.text, built.stop[-1], load_editor(file).name) == (expected + CODE, ";", "mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: tabby\nprefix_token: 9", "mine.yaml: prefix_token is not a known key. Did you mean 'prefix_tokens'"),
        ("base: vim", "base cannot be 'vim'"),
        ("base: [tabby]", "base cannot be"),
        ("snippets: 3", "neither base nor style"),
        ("base: tabby\nsnippets: many", "snippets must be a whole number from 0 to 64"),
        ("base: tabby\nsnippets: null", "snippets must be a whole number"),
        ("base: tabby\nprompt_bytes: 5", "Not even an empty request fits prompt_bytes"),
        ("base: tabby\nstop: ';'", "stop must be a list"),
        ("base: tabby\nstyle: {snippet: '{path}'}", "must hold {text} or {lines}"),
        ("base: tabby\nstyle: {target: '{file}'}", "style.target cannot hold {file}"),
        ("base: tabby\nstyle: {target: '{<file_sep>}'}", "needs in_prefix: false"),
        ("base: tabby\nstyle: {target: '{<sep>}', in_prefix: false}", "writes <sep>, which is not a token"),
        ("base: tabby\nformat_styles: {qwn: {}}", "Did you mean 'qwen'"),
        ("base: tabby\ncomments: {pyhton: '#'}", "Did you mean 'python'"),
        ("", "must hold keys and values"),
        ("base: [", "cannot be read as YAML"),
    ],
)
def test_a_wrong_editor_is_refused(kit, tmp_path, text, message):
    (file := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(FIMError) as caught:
        prompt(kit, file, "starcoder")
    assert message in str(caught.value)
