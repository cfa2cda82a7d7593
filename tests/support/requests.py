"""Small repositories, and the requests that `prepare` cuts from them."""

import os
import subprocess
from typing import NamedTuple

from nemo_fim import load_tokenizer
from tests.support.code import library_files
from tests.support.preparing import prepare, write_files


def module_files(count=12):
    """The first 120 lines of some modules of the standard library."""
    texts = [text for text in library_files() if text.count("\n    def ") > 15][:count]
    starts = [text.index("\nclass ") + 1 for text in texts]
    return {
        f"package{number % 3}/module{number}.py": "".join(text[start:].splitlines(keepends=True)[:120])
        for number, (text, start) in enumerate(zip(texts, starts, strict=True))
    }


def prepare_requests(out, kit, *flags):
    source = write_files(out.with_name(f"{out.name}-project"), module_files())
    shared = ("--editor=continue,llama.cpp", "--format=starcoder2", "--requests=200", "--valid-fraction=0.2")
    return prepare(out, source, *shared, *flags, tokenizer=kit.path).out


class Row(NamedTuple):
    path: str
    about: dict
    context: str
    prefix: str
    suffix: str
    middle: str
    ids: list


def rows_of(prepared, split="train"):
    tokenizer = load_tokenizer(prepared.out / "tokenizer")
    ranges = memoryview((prepared.out / f"{split}.trained").read_bytes()).cast("i").tolist()
    stored = zip(prepared.lines(f"{split}.files.jsonl"), prepared.ids(split), ranges[::3], ranges[1::3], strict=True)
    for entry, ids, start, stop in stored:
        places = [*(entry["request"]["places"][name] for name in ("context", "prefix", "suffix")), (start, stop - 1)]
        texts = (tokenizer.detokenize(ids[first:last]) for first, last in places)
        yield Row(entry["files"][0]["path"], entry["request"], *texts, ids)


def git(folder, *arguments, date="2024-01-01T12:00:00Z"):
    dates = {"GIT_AUTHOR_DATE": date, "GIT_COMMITTER_DATE": date, "GIT_CONFIG_GLOBAL": os.devnull}
    command = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, env=os.environ | dates, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, files, date="2024-06-01T12:00:00Z"):
    """A text of None deletes the file."""
    for name in [name for name, text in files.items() if text is None]:
        (folder / name).unlink()
    write_files(folder, {name: text for name, text in files.items() if text is not None})
    if not (folder / ".git").exists():
        git(folder, "init", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--message=change", date=date)
    return git(folder, "rev-parse", "HEAD")
