"""Tiny random Hugging Face models of each kind that can be imported."""

import json
import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.preparing import call
from tests.support.published import published

_ROTARY = {"intermediate_size": 48, "num_key_value_heads": 2, "rope_theta": 500.0}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.125,
    "logits_scaling": 1.5,
}
KINDS = {
    "bigcode": {"model_type": "gpt_bigcode"},
    "bigcode_heads": {"model_type": "gpt_bigcode", "multi_query": False, "activation_function": "gelu"},
    "gpt2": {"model_type": "gpt2", "n_inner": 48},
    "starcoder2": {"model_type": "starcoder2", "sliding_window": 128, **_ROTARY},
    "starcoder2_bare": {"model_type": "starcoder2", "use_bias": False, "tie_word_embeddings": False, **_ROTARY},
    "deepseek": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4.0}, **_ROTARY},
    "llama3": {"model_type": "llama", "rope_scaling": {"rope_type": "llama3", **_LLAMA3}, "head_dim": 16, **_ROTARY},
    "llama_biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, **_ROTARY},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, **_ROTARY},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, **_ROTARY},
    "mistral": {"model_type": "mistral", "sliding_window": 128, "head_dim": 16, **_ROTARY},
    "granite": {"model_type": "granite", "tie_word_embeddings": True, **_GRANITE, **_ROTARY},
}


def save_model(folder, kind, tokenizer_folder, vocab_size=2048, dtype=torch.float32, saving=None, **changes):
    """Every tensor is random, biases and norms too, so that none can be misplaced unseen."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 128}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**sizes | KINDS[kind] | changes, vocab_size=vocab_size)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, **saving or {})
    shutil.copytree(tokenizer_folder, folder, dirs_exist_ok=True)
    return folder


def load_model(folder):
    model, problems = AutoModelForCausalLM.from_pretrained(folder, torch_dtype="auto", output_loading_info=True)
    assert not any(problems.values()), problems
    return model.eval()


def report(*arguments):
    status, output, errors = call(*arguments, "--json")
    assert status == 0, errors
    return json.loads(output)


def refused(*arguments):
    status, output, errors = call(*arguments)
    assert (status, output) == (2, ""), errors
    return errors


def save_shrunk(folder, name, config_of=None, **changes):
    """A published model's own tokenizer and config, with few and narrow layers of random weights."""
    shutil.copytree(published(name), folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    config = json.loads((published(config_of or name) / "config.json").read_text())
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    small |= {"n_embd": 64, "n_inner": 64, "n_layer": 1, "n_head": 2, "num_key_value_heads": 2}
    config |= {key: value for key, value in small.items() if key in config} | {"torch_dtype": "float32"} | changes
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    model.save_pretrained(folder / "saved")
    (folder / "saved" / "model.safetensors").replace(folder / "model.safetensors")
    shutil.rmtree(folder / "saved")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_json(path, *removed, **changes):
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(values | changes))
