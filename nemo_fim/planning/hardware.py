"""GPUs, by their makers' figures."""

from typing import NamedTuple


class GPU(NamedTuple):
    gigabytes: int
    teraflops: float
    """Dense bf16."""


GPUS = {
    "a100-40gb": GPU(40, 312),
    "a100-80gb": GPU(80, 312),
    "h100-80gb": GPU(80, 989),
    "h200-141gb": GPU(141, 989),
    "l40s-48gb": GPU(48, 362),
    "a10-24gb": GPU(24, 125),
    "rtx4090-24gb": GPU(24, 165),
}
GPUS_PER_NODE = 8
