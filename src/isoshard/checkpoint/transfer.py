"""Whole tensors between ranks."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from isoshard.checkpoint.agreement import Ranks
from isoshard.checkpoint.pieces import is_spread
from isoshard.layout import cuts
from isoshard.runtime import marks
from isoshard.runtime.device import init
from isoshard.sharding import whole
from isoshard.sharding.slot import Slot, slot_of
from isoshard.transport import Transport, open_transport


def from_first(
    ranks: Ranks, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """A copy of the first rank's tensor, on the compute device."""
    assert ranks.channel is not None
    device = init()
    result = torch.empty(tuple(shape), dtype=dtype, device=device)
    if ranks.index == 0:
        assert tensor is not None
        result.copy_(tensor.detach())
    if result.numel():
        open_transport("auto", ranks.channel.ranks, device, "whole").broadcast(result.view(-1))
    return result


def wholes(ranks: Ranks, asked: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """Private, contiguous, whole copies of these tensors, in these dtypes.

    Small shards travel in one message. A tensor that is not spread is the first rank's.
    """
    results: dict[int, Tensor] = {}
    small: dict[Transport, dict[int, tuple[Slot, torch.dtype]]] = defaultdict(dict)
    for index, (tensor, dtype) in enumerate(asked):
        if (slot := slot_of(tensor)) is not None:
            if slot.cut.parts > 1 and slot.cut.part * dtype.itemsize < cuts.ALONE_BYTES:
                small[slot.route.shards][index] = slot, dtype
            else:
                results[index] = whole.gather_rows(slot, slot.local.to(dtype))
        elif is_spread(tensor):
            results[index] = whole.whole(tensor).to(dtype)
        elif ranks.channel is not None:
            results[index] = from_first(ranks, tensor, tensor.shape, dtype)
        else:
            results[index] = tensor.detach().to(dtype, copy=True)
    for transport, group in small.items():
        results.update(zip(group, _gather_packed(transport, list(group.values())), strict=True))
    for index, (tensor, _) in enumerate(asked):
        if slot_of(tensor) is not None and (split := marks.split_of(tensor)) is not None:
            results[index] = whole.join(results[index], split)
    return [results.pop(index).contiguous() for index in range(len(asked))]


def _gather_packed(transport: Transport, slots: list[tuple[Slot, torch.dtype]]) -> list[Tensor]:
    sizes = [slot.cut.part * dtype.itemsize for slot, dtype in slots]
    starts, nbytes = cuts.offsets(sizes, cuts.ALIGNMENT)
    parts = torch.zeros(transport.size, nbytes, dtype=torch.uint8, device=slots[0][0].leaf.device)
    fields = [
        parts[:, start : start + size].view(dtype)
        for start, size, (_, dtype) in zip(starts, sizes, slots, strict=True)
    ]
    for field, (slot, _) in zip(fields, slots, strict=True):
        field[transport.index, : slot.local.numel()].view(slot.local.shape).copy_(slot.local)
    transport.gather([parts.view(-1)], [parts[transport.index]]).wait()
    return [
        field.reshape(-1)[: slot.cut.numel].view(slot.shape).clone()
        for field, (slot, _) in zip(fields, slots, strict=True)
    ]
