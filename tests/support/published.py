"""The tokenizers and configs of published models, for tests marked `real_tokenizers`."""

import os
from pathlib import Path

FORMAT_OF = {
    "starcoder": "starcoder",
    "starcoder2": "starcoder2",
    "santacoder": "santacoder",
    "deepseek-coder-base": "deepseek",
    "deepseek-coder-instruct": "deepseek",
    "codellama": "codellama",
    "codestral": "codestral",
    "qwen-base": "qwen",
    "qwen3": "qwen",
}


def published(name):
    return Path(os.environ["REAL_TOKENIZERS"]).absolute() / name
