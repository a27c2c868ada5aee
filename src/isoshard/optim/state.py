"""Any optimizer's state, by parameter and in terms that don't depend on the layout."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from isoshard.optim import entries
from isoshard.optim.entries import Deferred, Held, Slot, Stored
from isoshard.optim.optimizer import ShardedOptimizer
from isoshard.runtime.absent import Absent

__all__ = ["Deferred", "Held", "Stored", "held_state", "restore_state"]


def held_state(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """This rank's state, with a `Held` for each tensor. Nothing is sent, copied or stepped."""
    return {slot.param: slot.held() for slot in _slots(optimizer) if slot.state}


def restore_state(optimizer: Optimizer, saved: Mapping[Tensor, Mapping[str, Any]]) -> None:
    """Replace the state of all parameters by `saved`, which has a `Stored` for each tensor.

    All ranks pass every entry, and each reads what it needs. If a read fails, nothing changes.
    """
    if isinstance(optimizer, ShardedOptimizer):
        optimizer._restore(saved)
    else:
        entries.restore(_slots(optimizer), saved, optimizer.param_groups)


def _slots(optimizer: Optimizer) -> Iterable[Slot]:
    if isinstance(optimizer, ShardedOptimizer):
        return optimizer._stepper.bindings.values()
    return [
        Slot(param, number, optimizer)
        for number, group in enumerate(optimizer.param_groups)
        for param in group["params"]
        if not isinstance(param, Absent)
    ]
