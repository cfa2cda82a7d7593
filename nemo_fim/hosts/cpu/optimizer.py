"""torch's AdamW in the shape that NeMo expects of Apex's."""

import inspect
from typing import Any

import torch

_ADAMW_OPTIONS = frozenset(inspect.signature(torch.optim.AdamW).parameters)


class CheckpointableAdamW(torch.optim.AdamW):
    """A sharded checkpoint takes only per-parameter state that has the parameter's shape, so steps go in the group."""

    def __init__(self, params: Any, **options: Any) -> None:
        # A GPU recipe also has options for the distributed optimizer's buckets.
        super().__init__(params, **{name: value for name, value in options.items() if name in _ADAMW_OPTIONS})

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        moments = {index: dict(state) for index, state in saved["state"].items()}
        for group in saved["param_groups"]:
            steps = [moments[index].pop("step", 0) for index in group["params"] if index in moments]
            group["step"] = int(max(steps, default=0))
        return saved | {"state": moments}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        moments = {
            index: state_dict["state"][index] | {"step": torch.tensor(float(group["step"]))}
            for group in state_dict["param_groups"]
            for index in group["params"]
        }
        super().load_state_dict(state_dict | {"state": moments})
