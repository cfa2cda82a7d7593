"""The end of a job whose trainer leaves its process group open."""

import torch.distributed


def end_together() -> None:
    """Waits for all ranks, then closes the process group. Call it on every rank, once all is saved.

    Without this, a rank can abort as it exits: a thread of Gloo, torch's backend on the CPU, may still be freeing
    tensors while Python shuts down. torchrun then kills the other ranks, even one that is saving.
    """
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
