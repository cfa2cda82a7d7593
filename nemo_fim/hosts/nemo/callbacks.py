"""The Hydra callbacks behind `+fim=NAME` and `+platform=cpu`."""

import functools
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from nemo_fim.errors import stopping_on_user_error
from nemo_fim.hosts.cpu.environment import hide_gpu_stack, let_idle_threads_sleep
from nemo_fim.hosts.nemo.preflight import check_job, is_on_cpu, untried_versions

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "LOCAL_RANK", "NODE_RANK")  # of torchrun, srun and Lightning


class UseFIMDataset(Callback):
    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _ending_the_job_on_failure():
            install(config, dataset=True)


class UseCPU(Callback):
    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _ending_the_job_on_failure():
            install(config, dataset=False)
            from nemo_fim.hosts.cpu import nemo as standins

            standins.install()


def install(config: DictConfig, dataset: bool) -> None:
    """Check the job, which is quick, and only then import NeMo and patch it."""
    if is_on_cpu():
        hide_gpu_stack()
        let_idle_threads_sleep()
    check_job(config)
    _warn_about_versions()
    from nemo_fim.hosts.nemo import distributed_optimizer, host_memory, patches

    patches.mend_trainer()
    distributed_optimizer.install()
    if not is_on_cpu():
        host_memory.install()
    if dataset:
        patches.use_fim_dataset()


@functools.cache
def _warn_about_versions() -> None:
    """Before the import, which is where an untried version is likeliest to fail."""
    if any(os.environ.get(name, "0") != "0" for name in _RANK_VARIABLES):
        return
    for caution in untried_versions():
        print(f"nemo-fim: warning: {caution}", file=sys.stderr)


@contextmanager
def _ending_the_job_on_failure() -> Iterator[None]:
    """Hydra would turn the exception into a warning, and train on with NeMo's own dataset."""
    try:
        with stopping_on_user_error():
            yield
    except Exception:
        traceback.print_exc()
        raise SystemExit("nemo-fim: could not hook into NeMo, so the job stops.") from None
