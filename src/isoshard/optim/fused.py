"""Fused Adam without `Adam.step`, whose Python costs more than the kernel on small tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.adam import adam

from isoshard.optim.bindings import Binding
from isoshard.runtime import internals

_OPTIONS = ("amsgrad", "lr", "weight_decay", "eps", "maximize", "decoupled_weight_decay")


class FusedAdam:
    """Passes shards and gradients straight to torch's functional Adam, as its `step` would."""

    def __init__(self, optimizer: Optimizer, bindings: Sequence[Binding]) -> None:
        self._optimizer = optimizer
        self._params: list[list[Tensor]] = [[] for _ in optimizer.param_groups]
        for binding in bindings:
            self._params[binding.group].append(binding.param)

    @staticmethod
    def serves(optimizer: Optimizer, bindings: Sequence[Binding]) -> bool:
        """Whether `bindings`, which are updated in place, are all that a fused Adam has."""
        groups = optimizer.param_groups
        return (
            type(optimizer) in (Adam, AdamW)
            and all(group["fused"] for group in groups)
            and sum(len(group["params"]) for group in groups) == len(bindings)
        )

    def step(self) -> bool:
        """Do nothing, and return False, if a parameter has a gradient but no state yet."""
        calls, table = [], self._optimizer.state
        for group, params in zip(self._optimizer.param_groups, self._params, strict=True):
            with internals.without_overrides():
                gradients: list[Any] = [param.grad for param in params]
            used = [index for index, gradient in enumerate(gradients) if gradient is not None]
            shards = [group["params"][index] for index in used]
            states: list[Any] = list(map(table.get, shards))
            if not all(states):
                return False
            local = [internals.local_tensor(gradients[index]) for index in used]
            calls.append((group, [params[index] for index in used], shards, local, states))
        for group, params, shards, local, states in calls:
            adam(
                shards,
                local,
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
                [state["step"] for state in states],
                fused=True,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{key: group[key] for key in _OPTIONS},
            )
            increment_version(params)
        return True
