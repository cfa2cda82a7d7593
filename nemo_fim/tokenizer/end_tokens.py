"""A chat model's tokenizer names the end of a turn as its EOS. Code still ends as it did for the base model."""

from nemo_fim.tokenizer.adapter import Tokenizer, settings_of

DOCUMENT_ENDS = ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>", "<｜end▁of▁sentence｜>")
_TURN_ENDS = ("<|im_end|>", "<|EOT|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")


def base_eod(tokenizer: Tokenizer) -> int:
    """The token with which the base model ended documents and middles."""
    if tokenizer.eod not in map(tokenizer.token_id, _TURN_ENDS):
        return tokenizer.eod
    # Qwen's vocabulary can have "</s>" as an ordinary word, so the order of these matters.
    return next((token for token in map(tokenizer.token_id, DOCUMENT_ENDS) if token is not None), tokenizer.eod)


def original_eos(tokenizer: Tokenizer) -> int:
    """The EOS that the tokenizer came with. A chat template means this one by `eos_token`."""
    token = tokenizer.token_id(settings_of(tokenizer).get("eos_token") or "")
    return tokenizer.eod if token is None else token
