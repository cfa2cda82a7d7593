"""GPUs, by their makers' figures, and the memory of this node."""

import os
from collections.abc import Iterator
from pathlib import Path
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


def node_memory() -> int:
    """The bytes that this job may use here: the machine's, or fewer if Slurm or a container sets a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroup_limits(Path("/"))]
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE") or 0):
        limits.append(megabytes << 20)
    return min(limits)


def cgroup_limits(root: Path) -> Iterator[int]:
    """The memory limits of this process's control group and of those above it, in cgroup v1 and v2."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (group, *group.parents):
            file = root / "sys/fs/cgroup" / controllers / folder / name
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()) != "max":
                yield int(limit)
