"""Readies a process for training on the CPU. This must come before torch and megatron-core are imported."""

import os
import sys

from nemo_fim.errors import FIMError

_CUDA_LIBRARIES = ("apex", "amp_C", "transformer_engine")


def hide_gpu_stack() -> None:
    """megatron-core takes its norms from Apex or Transformer Engine if they import, and theirs run only on a GPU."""
    if imported := next((name for name in _CUDA_LIBRARIES if sys.modules.get(name)), None):
        raise FIMError(
            f"+platform=cpu must hide {imported} from NeMo, but this script has imported it already. "
            "Give the same arguments to `nemo-fim train`."
        )
    sys.modules.update(dict.fromkeys(_CUDA_LIBRARIES))  # type: ignore[arg-type]  # None makes an import fail
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def let_idle_threads_sleep() -> None:
    """OpenMP's threads spin while they wait for one another. On a busy machine that starves the one they wait for."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
