"""Cutting the state that a stock optimizer has loaded, whole or from a file of plain DTensors."""

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from isoshard.runtime import internals
from isoshard.runtime.compiling import never_compiled
from isoshard.tensor.dispatch import ShardedTensor, shard_like


class StateCutter:
    """`load_state_dict` replaces `state`, and torch has no global hook for it. Steps have one."""

    def __init__(self) -> None:
        self._states: weakref.WeakKeyDictionary[Optimizer, object] = weakref.WeakKeyDictionary()
        self.close = register_optimizer_step_pre_hook(self._before_step).remove

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._states.get(optimizer) is optimizer.state or not isinstance(optimizer.state, dict):
            return
        with internals.without_overrides():
            for param, state in optimizer.state.items():
                if isinstance(param, ShardedTensor):
                    _cut(state, param)
        self._states[optimizer] = optimizer.state


def _cut(state: dict[str, Any], param: ShardedTensor) -> None:
    for key, value in state.items():
        if isinstance(value, Tensor) and value.ndim and value.shape == param.shape:
            state[key] = shard_like(value, param, f"loading the optimizer's {key}")
