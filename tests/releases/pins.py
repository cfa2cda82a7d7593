"""Digests of samples, streams and prepared bytes, made through the public interface alone.

So any release can run this file: `PYTHONPATH=RELEASE python pins.py` prints what `digests.json` holds.
"""

import hashlib
import json
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder

from nemo_fim import GPTFIMDataset, GPTFIMDatasetConfig, NumpyFIMStream, build_prompt, load_tokenizer
from nemo_fim.cli.main import main

TOKENIZERS = Path(__file__).parent / "tokenizers"
KINDS = ("bpe", "sentencepiece")
FORMATS = (
    "starcoder", "starcoder2", "santacoder", "codellama", "deepseek", "qwen", "codegemma", "codestral", "seed-coder",
)  # fmt: skip
SPANS = ("character", "line", "cursor", "syntax")
STATEMENTS = (
    "    total = items[{n}] + count\n",
    "    if name is None:\n        name = 'naïve café {n}'\n",
    "    for row in range({n}):\r\n        total += row\r\n",
    "    # 日本語のコメント {n} 🙂\n",
    "    text = '<fim_prefix> is only text'\n\n",
    "    while len(items) > {n}:\n        items.pop()\n",
)


def source_file(number):
    choices = hashlib.shake_128(str(number).encode()).digest(2 + number % 23)
    body = "".join(STATEMENTS[choice % len(STATEMENTS)].format(n=choice) for choice in choices)
    return f"def step_{number}(items, count, name):\n{body}    return total" + "\n" * (number % 4 > 0)


def write_source(path):
    rows = ({"content": source_file(n), "path": f"src/f{n}.py", "repo_name": f"repo{n // 4}"} for n in range(120))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(*arguments):
    with redirect_stdout(StringIO()):
        assert main(list(map(str, arguments))) == 0


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def dataset_samples(folder, block, count=150):
    tokenizer = load_tokenizer(folder / "tokenizer")
    fields = {"blend": ([str(folder / "train")], None), "split": "1,0,0", "create_attention_mask": False}
    config = GPTFIMDatasetConfig(block, tokenizer=tokenizer, random_seed=1, sequence_length=160, **fields)
    dataset = BlendedMegatronDatasetBuilder(GPTFIMDataset, [count, 0, 0], lambda: True, config).build()[0]
    return [[tensor.tolist() for tensor in dataset[index].values()] for index in range(count)]


def stream_samples(stream):
    return [[array.tolist() for array in item.values()] for item in stream]


def digests(kind, format, scratch):
    source, out = write_source(scratch / "code.jsonl"), scratch / "data"
    run("prepare", source, "--tokenizer", TOKENIZERS / kind, "--format", format, "--out", out, "--workers=1")
    stored = [(out / f"{split}.{ending}").read_bytes() for split in ("train", "valid") for ending in ("bin", "idx")]
    found = {"prepare": digest(stored)}
    for span in SPANS:
        block = {"format": format, "rate": 0.9, "spans": {"character": 0.1, span: 1}}
        found[span] = digest(dataset_samples(out, block))
    capped = {"format": format, "spans": dict.fromkeys(SPANS, 1), "max_middle_chars": 40, "loss": "middle"}
    found["capped"] = digest(dataset_samples(out, capped))

    tokenizer, options = load_tokenizer(out / "tokenizer"), {"sequence_length": 160, "buffer_bytes": 9000}
    found["stream of a folder"] = digest(stream_samples(NumpyFIMStream(out, **options)))
    found["stream of rows"] = digest(stream_samples(NumpyFIMStream(source, tokenizer=tokenizer, fim=capped, **options)))
    headers = ({}, {"path": "b.py"}, {"path": "b.py", "repository": "r", "files": {"a.py": " x = 1\n"}})
    prompts = [build_prompt(tokenizer, prefix, " z", fim=format, **each) for each in headers for prefix in ("", " a")]
    found["prompts"] = digest([prompt.ids for prompt in prompts])
    return found


if __name__ == "__main__":
    table = {}
    for kind in KINDS:
        for format in FORMATS:
            with tempfile.TemporaryDirectory() as scratch:
                table[f"{kind} {format}"] = digests(kind, format, Path(scratch))
    print(json.dumps(table, indent=2))
