"""Whole tensors between ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from isoshard import sharding
from isoshard.runtime.device import init
from isoshard.transport import Group, open_transport


def from_first(
    ranks: Group, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """A copy of the first rank's tensor, on the compute device."""
    device = init()
    result = torch.empty(tuple(shape), dtype=dtype, device=device)
    if ranks.index == 0:
        assert tensor is not None
        result.copy_(tensor.detach())
    if result.numel():
        open_transport("auto", ranks.ranks, device, "whole").broadcast(result.view(-1))
    return result


def wholes(ranks: Group, asked: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """Whole copies of these tensors, in these dtypes. One that is not spread is rank 0's."""
    spread = iter(sharding.wholes_of([pair for pair in asked if sharding.is_spread(pair[0])]))

    def copy_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if ranks.size > 1:
            return from_first(ranks, tensor, tensor.shape, dtype)
        return tensor.detach().to(dtype, copy=True).contiguous()

    return [next(spread) if sharding.is_spread(t) else copy_of(t, dtype) for t, dtype in asked]
