"""Translates a Hugging Face config into NeMo's `model` keys and back, and refuses what the other side cannot run."""

from collections.abc import Mapping
from typing import Any

from nemo_fim.errors import FIMError

MODEL_TYPES = ("gpt_bigcode", "starcoder2", "gpt2", "llama", "qwen2")
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_LLAMA3_SCALING = {
    "factor": ("scale_factor", 8),
    "low_freq_factor": ("low_freq_factor", 1),
    "high_freq_factor": ("high_freq_factor", 4),
    "original_max_position_embeddings": ("old_context_len", 8192),
}
"""By the name in transformers: NeMo's name and its default."""

_ONLY_IN_NEMO = (
    "apply_embedding_scaling", "layernorm_zero_centered_gamma", "mcore_customization_config", "multi_latent_attention",
    "no_rope_freq", "num_moe_experts", "qk_layernorm", "rotary_interleaved", "softmax_scale",
)  # fmt: skip


def to_nemo(config: Any, name: str) -> dict[str, Any]:
    """`config` is a transformers config of one of MODEL_TYPES."""

    def refuse(key: str, advice: str = "") -> FIMError:
        return FIMError(
            f"{name} has {key}: {getattr(config, key)!r} in its config.json, which NeMo cannot reproduce.{advice} "
            "`nemo-fim lora` fine-tunes a model without converting it."
        )

    kind, heads = config.model_type, config.num_attention_heads
    is_gated, has_table = kind in ("llama", "qwen2"), kind in ("gpt2", "gpt_bigcode")
    needed: dict[str, Any] = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    needed |= {"partial_rotary_factor": 1, "rope_interleaved": False}
    for key, value in (needed | {"quantization_config": None}).items():
        if getattr(config, key, value) != value:
            raise refuse(key)
    activation_key = "activation_function" if has_table else "hidden_act"
    known = ("silu", "swish") if is_gated else ("gelu", *_TANH_GELUS)
    if (activation := getattr(config, activation_key)) not in known:
        raise refuse(activation_key, f" It has {', '.join(known)}.")
    if kind == "llama" and config.attention_bias != config.mlp_bias:
        raise refuse("attention_bias", " It has biases in both attention and MLP, or in neither.")
    if kind == "qwen2" and config.use_sliding_window and config.max_window_layers < config.num_hidden_layers:
        raise refuse("use_sliding_window", " It has one window for all layers.")

    def first(*keys: str, default: Any = None) -> Any:
        return next((value for key in keys if (value := getattr(config, key, None)) is not None), default)

    bias, is_tanh = has_table or first("use_bias", "attention_bias", default=False), activation in _TANH_GELUS
    window = config.sliding_window if kind == "starcoder2" else None
    groups = (1 if first("multi_query") else heads) if has_table else config.num_key_value_heads
    keys = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": first("intermediate_size", "n_inner", default=4 * config.hidden_size),
        "num_attention_heads": heads,
        "num_query_groups": groups,
        "kv_channels": first("head_dim", default=config.hidden_size // heads),
        "max_position_embeddings": config.max_position_embeddings,
        "position_embedding_type": "learned_absolute" if has_table else "rope",
        "window_size": [window - 1, 0] if window else None,
        "normalization": "rmsnorm" if is_gated else "layernorm",
        "layernorm_epsilon": first("rms_norm_eps", "norm_epsilon", "layer_norm_epsilon"),
        "bias": bias,
        "qkv_bias": kind == "qwen2",
        "activation": "swiglu" if is_gated else "gelu",
        # The fused GELU is the tanh form, and needs a bias.
        "bias_activation_fusion": is_gated or (is_tanh and bias),
        "openai_gelu": is_tanh and not bias,
        "bias_dropout_add_fusion": bias,
        "share_embeddings_and_output_weights": config.tie_word_embeddings,
        "hidden_dropout": first("resid_pdrop", "residual_dropout", default=0.0),
        "attention_dropout": first("attn_pdrop", "attention_dropout", default=0.0),
        "init_method_std": config.initializer_range,
    }
    if has_table:
        return keys
    scaling = config.rope_scaling or {}
    keys["rotary_base"] = first("rope_theta", default=scaling.get("rope_theta"))
    match scaling.get("rope_type") or scaling.get("type") or "default":
        case "default":
            return keys
        case "linear":
            return keys | {"seq_len_interpolation_factor": scaling["factor"]}
        case "llama3":
            factors = {key: scaling[theirs] for theirs, (key, _default) in _LLAMA3_SCALING.items()}
            return keys | {"scale_positional_embedding": True, **factors}
    raise refuse("rope_scaling", " It has linear and llama3 scaling.")


def head_size(model: Mapping[str, Any]) -> int:
    return model.get("kv_channels") or model["hidden_size"] // model["num_attention_heads"]


def query_groups(model: Mapping[str, Any]) -> int:
    return model.get("num_query_groups") or model["num_attention_heads"]


def to_huggingface(model: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The arguments of transformers' `AutoConfig.for_model`, less the vocabulary. Absent keys have NeMo's defaults."""
    kind = _model_type(model, name)
    heads = model["num_attention_heads"]
    is_tanh = model.get("bias_activation_fusion", True) or model.get("openai_gelu")
    gelu = ("gelu_new" if kind == "gpt2" else "gelu_pytorch_tanh") if is_tanh else "gelu"
    dropout, epsilon = model.get("hidden_dropout", 0.1), model.get("layernorm_epsilon", 1e-5)
    keys = {
        "model_type": kind,
        "num_hidden_layers": model["num_layers"],
        "hidden_size": model["hidden_size"],
        "num_attention_heads": heads,
        "tie_word_embeddings": model.get("share_embeddings_and_output_weights", True),
        "initializer_range": model.get("init_method_std", 0.02),
    }
    if kind in ("gpt2", "gpt_bigcode"):
        keys |= {"n_inner": model["ffn_hidden_size"], "n_positions": model["encoder_seq_length"]}
        keys |= {"activation_function": gelu, "layer_norm_epsilon": epsilon}
        keys |= {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": model.get("attention_dropout", 0.1)}
        return keys | ({"multi_query": query_groups(model) == 1} if kind == "gpt_bigcode" else {})

    keys |= {
        "intermediate_size": model["ffn_hidden_size"],
        "num_key_value_heads": query_groups(model),
        "head_dim": head_size(model),
        "max_position_embeddings": max(model.get("max_position_embeddings", 0), model["encoder_seq_length"]),
        "attention_dropout": model.get("attention_dropout", 0.1),
        "rope_theta": model.get("rotary_base", 10000),
    }
    if factor := model.get("seq_len_interpolation_factor"):
        keys["rope_scaling"] = {"rope_type": "linear", "factor": float(factor)}
    elif model.get("scale_positional_embedding"):
        factors = {theirs: model.get(key, default) for theirs, (key, default) in _LLAMA3_SCALING.items()}
        keys["rope_scaling"] = {"rope_type": "llama3", **factors}
    bias = model.get("bias", True)
    if kind != "starcoder2":
        biases = {"attention_bias": bias, "mlp_bias": bias} if kind == "llama" else {}
        return keys | {"hidden_act": "silu", "rms_norm_eps": epsilon, **biases}
    window = model.get("window_size") or model.get("unreached_window_size")
    keys |= {"hidden_act": gelu, "norm_epsilon": epsilon, "use_bias": bias, "residual_dropout": dropout}
    return keys | {"embedding_dropout": dropout, "sliding_window": window[0] + 1 if window else None}


def _model_type(model: Mapping[str, Any], name: str) -> str:
    unusual = [key for key in _ONLY_IN_NEMO if model.get(key)]
    unusual += [key for key in ("rotary_percentage", "mcore_gpt") if model.get(key, 1) != 1]
    positions, norm = model.get("position_embedding_type", "learned_absolute"), model.get("normalization", "layernorm")
    activation, bias = model.get("activation", "gelu").removeprefix("fast-"), model.get("bias", True)
    only_qkv_bias = model.get("qkv_bias") and not bias
    is_square = head_size(model) * model["num_attention_heads"] == model["hidden_size"]
    match (positions, norm.lower(), activation):
        case _ if unusual or (model.get("scale_positional_embedding") and model.get("seq_len_interpolation_factor")):
            pass
        case ("learned_absolute", "layernorm", "gelu") if bias and is_square and not model.get("window_size"):
            return "gpt2" if (model.get("imported") or {}).get("model_type") == "gpt2" else "gpt_bigcode"
        case ("rope", "layernorm", "gelu") if not only_qkv_bias:
            return "starcoder2"
        case ("rope", "rmsnorm", "swiglu") if not model.get("window_size"):
            return "qwen2" if only_qkv_bias else "llama"
    shown = unusual or ["position_embedding_type", "normalization", "activation", "bias", "qkv_bias", "window_size"]
    raise FIMError(
        f"{name} has {', '.join(f'{key}: {model[key]}' for key in shown if key in model)}. No model that can be "
        f"exported has that: they are {', '.join(MODEL_TYPES)}. Use this checkpoint in NeMo itself."
    )
