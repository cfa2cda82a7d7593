"""Holds a rehearsed job's losses to those of transformers."""

import torch
from transformers import AutoModelForCausalLM


def assert_losses_match(run, step, model_folder, last_rank=0):
    """Token by token, the job is at most twice as far from transformers in fp32 as transformers in bf16 is."""
    tokens, labels, _ = map(torch.tensor, zip(*run.batches(last_rank)[step], strict=True))
    rows = (row for row in run.rows("token_losses", last_rank) if row["step"] == step)
    ours = torch.tensor([losses for row in rows for losses in row["token_losses"]])
    exact, rounded = (_token_losses(model_folder, dtype, tokens, labels) for dtype in (torch.float32, torch.bfloat16))
    our_error, their_error = ((losses - exact).abs().mean().item() for losses in (ours, rounded))
    print(f"{run.folder.name}: off by {our_error:.4f}, transformers in bf16 by {their_error:.4f}")
    assert our_error <= 2 * their_error, "the losses are not those of transformers"


@torch.no_grad()
def _token_losses(model_folder, dtype, tokens, labels):
    model = AutoModelForCausalLM.from_pretrained(model_folder, torch_dtype=dtype, attn_implementation="eager")
    return torch.nn.functional.cross_entropy(model(tokens).logits.float().mT, labels, reduction="none")
