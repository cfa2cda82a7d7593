"""One adapter over the tokenizers of Hugging Face, NeMo and Megatron."""
