"""Starts the ranks, and ends them together."""

import os
import sys
import threading
import time
from typing import Any

from megatron.core import parallel_state

_LEADER = "NEMO_FIM_LEADER_PID"
_GRACE_SECONDS = 10


def connect(trainer: Any) -> None:
    """megatron-core's layers take their process groups when built, and NeMo would make those only in `fit`."""
    if parallel_state.is_initialized():
        return
    strategy = trainer.strategy
    if not strategy.cluster_environment.creates_processes_externally:
        os.environ[_LEADER] = str(os.getpid())
    elif _LEADER in os.environ:
        threading.Thread(target=_follow_leader, args=(int(os.environ.pop(_LEADER)),), daemon=True).start()
    if strategy.launcher is not None:
        strategy.launcher.launch(lambda: None, trainer=trainer)
    strategy.setup_environment()


def _follow_leader(leader: int) -> None:
    """Lightning's first rank watches the ones it starts. Nothing watches it, so they would wait out their time-out."""
    while os.getppid() == leader:
        time.sleep(1)
    time.sleep(_GRACE_SECONDS)  # at the end of a good run this rank is about to exit by itself
    print("nemo-fim: the first rank has ended, so this one stops.", file=sys.stderr, flush=True)
    os._exit(1)
