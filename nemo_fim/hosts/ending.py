"""The end of a job whose trainer leaves its process group open."""

import torch.distributed


def end_together() -> None:
    """Call on every rank, once all is saved.

    A rank that exits straight after a collective can abort, as Gloo's threads still hold its tensors.
    torchrun then kills the other ranks, even one that is saving.
    """
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
