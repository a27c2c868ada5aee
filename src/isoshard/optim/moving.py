"""Giving the device to something else, such as a rollout engine, between training steps."""

import functools

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from isoshard import sharding
from isoshard.optim.optimizer import ShardedOptimizer
from isoshard.runtime import marks, subclasses, trees
from isoshard.runtime.absent import Absent
from isoshard.runtime.device import init

# For each buffer and ignored parameter that `to_host` has moved, where it was.
_homes = WeakTensorKeyDictionary()


def to_host(model: nn.Module, *optimizers: Optimizer) -> None:
    """Move a sharded model, its gradients and optimizers' state to the host, and free the device.

    All ranks call this. Until `to_device` the model can be saved, loaded and streamed, but it
    refuses to run or to be stepped.
    """
    _move(model, optimizers, parked=True)
    if init().type != "cpu":
        torch.accelerator.empty_cache()


def to_device(model: nn.Module, *optimizers: Optimizer) -> None:
    """Undo `to_host`. Training goes on with the same bits."""
    _move(model, optimizers, parked=False)


@torch.inference_mode(False)
@torch.no_grad()
def _move(model: nn.Module, optimizers: tuple[Optimizer, ...], *, parked: bool) -> None:
    if not isinstance(model, nn.Module) or not all(isinstance(o, Optimizer) for o in optimizers):
        raise TypeError("Pass one model, and then its optimizers.")
    if not any(map(sharding.is_sharded, model.parameters())):
        raise ValueError("This model is not sharded. Call isoshard.shard first, or use model.to.")
    sharding.park(model, parked=parked)
    for tensor in (*model.parameters(), *model.buffers()):
        if sharding.is_sharded(tensor) or isinstance(tensor, Absent) or tensor.is_meta:
            continue
        local = marks.local(tensor)
        home = _homes.pop(local, local.device)
        if parked:
            _homes[local] = home
        for each in local, local.grad:
            if each is not None:
                each.data = each.data.to("cpu" if parked else home)
    for optimizer in optimizers:
        if isinstance(optimizer, ShardedOptimizer):
            optimizer._refresh()  # its state follows the parameters
            continue
        for param, state in optimizer.state.items():
            if isinstance(param, Tensor):
                follow = functools.partial(_moved, marks.local(param).device)
                state.update(trees.map_tensors(follow, state))


def _moved(device: torch.device, tensor: Tensor) -> Tensor:
    if not tensor.ndim:  # a step count, whose place the optimizer chose
        return tensor
    local = subclasses.map_inner(lambda each: each.to(device), marks.local(tensor))
    return sharding.from_local_values(local, tensor) if isinstance(tensor, DTensor) else local
