"""What stock optimizers need before a step on sharded parameters."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from isoshard.runtime import internals, marks
from isoshard.sharding.module.parameter import ShardedParameter
from isoshard.sharding.tensors import shard_like

_NEED_WHOLE_TENSORS = (torch.optim.Adafactor, torch.optim.Muon)


class OptimizerHook:
    """Watches every optimizer's step until it is closed with the job."""

    def __init__(self) -> None:
        self._states: weakref.WeakKeyDictionary[Optimizer, object] = weakref.WeakKeyDictionary()
        self.close = register_optimizer_step_pre_hook(self._before_step).remove

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # `load_state_dict` replaces `state`, and torch has no global hook for it.
        if self._states.get(optimizer) is optimizer.state:
            return
        params = (param for group in optimizer.param_groups for param in group["params"])
        if sharded := [param for param in params if isinstance(param, ShardedParameter)]:
            _advise(optimizer)
            for param in sharded if isinstance(optimizer.state, dict) else ():
                _shard_state(optimizer.state.get(param, {}), param)
        self._states[optimizer] = optimizer.state


def _shard_state(state: dict[str, Any], param: ShardedParameter) -> None:
    """Cut the state that was loaded from a one-process run, or from a file of plain DTensors."""
    split, whole_shape = marks.split_of(param), marks.global_shape(param)
    with internals.without_overrides():
        for key, value in state.items():
            if not isinstance(value, Tensor) or not value.ndim:
                continue
            if split is not None and value.shape == whole_shape:
                value = split.cut(value)
            if value.shape == param.shape:
                state[key] = shard_like(value, param, f"loading the optimizer's {key}")


def _advise(optimizer: Optimizer) -> None:
    if isinstance(optimizer, _NEED_WHOLE_TENSORS):
        name = type(optimizer).__name__
        warnings.warn(
            f"{name} needs whole tensors, so on shards every rank gathers each one and repeats "
            f"the work. Use isoshard.ShardedOptimizer(params, {name}, ...).",
            stacklevel=5,
        )
