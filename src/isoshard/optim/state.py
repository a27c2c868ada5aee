"""Any optimizer's state, by parameter and in terms that don't depend on the layout."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from isoshard import sharding
from isoshard.optim import entries
from isoshard.optim.entries import Deferred, Held, Stored
from isoshard.optim.optimizer import ShardedOptimizer
from isoshard.runtime import marks
from isoshard.runtime.absent import Absent

__all__ = ["Deferred", "Held", "Stored", "held_state", "restore_state"]


def held_state(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """This rank's state, with a `Held` for each tensor. Nothing is sent, copied or stepped."""
    if isinstance(optimizer, ShardedOptimizer):
        return optimizer._held()
    return {
        param: {key: _held(param, key, value) for key, value in state.items()}
        for group in optimizer.param_groups
        for param in group["params"]
        if not isinstance(param, Absent) and (state := optimizer.state.get(param))
    }


@torch.no_grad()
def restore_state(optimizer: Optimizer, saved: Mapping[Tensor, Mapping[str, Any]]) -> None:
    """Replace the state of all parameters by `saved`, which has a `Stored` for each tensor.

    All ranks pass every entry, and each reads what it needs. If a read fails, nothing changes.
    """
    if isinstance(optimizer, ShardedOptimizer):
        optimizer._restore(saved)
        return
    restored = {
        param: {key: _read(optimizer, group, param, key, entry) for key, entry in state.items()}
        for group in optimizer.param_groups
        for param in group["params"]
        if not isinstance(param, Absent) and (state := saved.get(param))
    }
    for param in [key for key in optimizer.state if isinstance(key, Tensor)]:
        del optimizer.state[param]
    optimizer.state.update(restored)


def _held(param: Tensor, key: str, value: object) -> object:
    if isinstance(value, DTensor) and not entries.is_ordinary(marks.local(value)):
        raise ValueError(
            f"The optimizer's `{key}` is quantized shard by shard, so it has no form that another "
            "layout could load. Run this optimizer through isoshard.ShardedOptimizer."
        )
    if entries.is_ordinary(value) and entries.follows_param(key, value.shape, param.shape):
        alike = getattr(value, "placements", None) == getattr(param, "placements", None)
        if alike:
            shape = tuple(param.shape)
            return Held(marks.local(value).detach(), shape, cut_like_param=True)
    if isinstance(value, DTensor):
        if not all(each.is_replicate() for each in value.placements):
            raise ValueError(
                f"The optimizer's `{key}` is not cut as its parameter is, so it has no form that "
                "another layout could load. Run this optimizer through isoshard.ShardedOptimizer."
            )
        value = marks.local(value)
    return entries.held_whole(value)


def _read(
    optimizer: Optimizer, group: Mapping[str, Any], param: Tensor, key: str, entry: object
) -> Any:
    like, shape = marks.local(param), param.shape
    if not (isinstance(entry, Stored) and entries.follows_param(key, entry.shape, shape)):
        return entries.read_whole(optimizer, group, key, entry, like)
    dtype = entries.dtype_for(optimizer, entry, like)
    values = torch.empty_like(like, dtype=dtype).copy_(entry.read_like_param())
    if not isinstance(param, DTensor):
        return values
    return sharding.from_local_values(values, param)
