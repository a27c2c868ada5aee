"""Whole tensors between ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from isoshard import sharding
from isoshard.runtime.absent import Absent, holder_of
from isoshard.runtime.device import init
from isoshard.transport import Group, open_transport


def from_first(
    ranks: Group, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype, index: int = 0
) -> Tensor:
    """A copy of the first rank's tensor, or of the one with this `index`, on the compute device."""
    device = init()
    result = torch.empty(tuple(shape), dtype=dtype, device=device)
    if ranks.index == index:
        assert tensor is not None
        result.copy_(tensor.detach())
    if result.numel():
        open_transport("auto", ranks.ranks, device, "whole").broadcast(result.view(-1), index)
    return result


def wholes(ranks: Group, asked: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """Whole copies of these tensors, in these dtypes. One that is not spread is rank 0's."""
    here = [(t, dtype) for t, dtype in asked if sharding.is_spread(t) and not isinstance(t, Absent)]
    joined = iter(sharding.wholes_of(here))

    def copy_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if sharding.is_spread(tensor):
            return from_stage(tensor, None if isinstance(tensor, Absent) else next(joined), dtype)
        if ranks.size > 1:
            return from_first(ranks, tensor, tensor.shape, dtype)
        return tensor.detach().to(dtype, copy=True).contiguous()

    return [copy_of(tensor, dtype) for tensor, dtype in asked]


def from_stage(param: Tensor, whole: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`whole`, as the pipeline stage that holds `param` has it. Other stages pass None."""
    if (holder := holder_of(param)) is None:
        assert whole is not None
        return whole
    line = Group.of(holder.line)
    return from_first(line, whole, param.shape, dtype, holder.place)
