"""Pointing users of optimizers that need whole tensors to `ShardedOptimizer`."""

import warnings
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from isoshard.sharding.module.parameter import ShardedParameter

_NEED_WHOLE_TENSORS = (torch.optim.Adafactor, torch.optim.Muon)


class OptimizerAdvice:
    """Watches every optimizer's step until it is closed with the job."""

    def __init__(self) -> None:
        self.close = register_optimizer_step_pre_hook(_advise).remove


def _advise(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not isinstance(optimizer, _NEED_WHOLE_TENSORS):
        return
    params = (param for group in optimizer.param_groups for param in group["params"])
    if any(isinstance(param, ShardedParameter) for param in params):
        name = type(optimizer).__name__
        warnings.warn(
            f"{name} needs whole tensors: on shards it fails, or drifts from the one-process "
            f"result. Use isoshard.ShardedOptimizer(params, {name}, ...).",
            stacklevel=3,
        )
