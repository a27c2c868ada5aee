"""Whole tensors from their pieces, outside any pass. Callers first make sure that ranks meet."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.layout import cuts
from isoshard.runtime import marks
from isoshard.runtime.device import init
from isoshard.sharding.slot import Slot, slot_of
from isoshard.transport import open_transport


def whole(param: Tensor, values: Tensor | None = None) -> Tensor:
    """A copy of `param` as one process has it, or of `values` (a gradient, say) cut like it."""
    values = (param if values is None else values).detach()
    if (slot := slot_of(param)) is not None and isinstance(values, DTensor):
        values = gather_rows(slot, marks.local(values))
    elif isinstance(values, DTensor):
        values = values.full_tensor().clone()
    elif marks.split_of(param) is None:
        return values.clone()
    split = marks.split_of(param)
    return values if split is None else join(values, split)


def gather_rows(slot: Slot, rows: Tensor) -> Tensor:
    """Join data-parallel ranks' `rows` of the slot, on the compute device."""
    cut, device = slot.cut, slot.leaf.device
    part = torch.zeros(cut.part, dtype=rows.dtype, device=device)
    part.as_strided(rows.shape, cut.strides).copy_(rows)
    joined = part
    if cut.parts > 1:
        joined = part.new_empty(cut.part * cut.parts)
        slot.route.shards.gather([joined], [part]).wait()
    result = joined.as_strided(cut.shape, cut.strides)
    if cut.even and slot.strides == cut.strides:
        return result.detach()
    return result.new_empty_strided(cut.shape, slot.strides).copy_(result)


def broadcast(slot: Slot, values: Tensor, device: torch.device) -> Tensor:
    """The first data-parallel rank's `values`. This rank's own may be overwritten."""
    strides = tuple(values.stride())
    values = values.detach().to(device)
    if not cuts.is_dense(tuple(values.shape), strides) or strides != slot.strides:
        values = values.new_empty_strided(slot.shape, slot.strides).copy_(values)
    if values.numel():
        slot.route.everyone.broadcast(values.as_strided((values.numel(),), (1,)))
    return values


def join(mine: Tensor, split: marks.Split) -> Tensor:
    device = init()
    lengths = [sum(stop - start for start, stop in spans) for spans in split.spans]
    mine = mine.movedim(split.dim, 0)
    part = torch.zeros(max(lengths), *mine.shape[1:], dtype=mine.dtype, device=device)
    part[: len(mine)] = mine
    parts = part.new_empty(len(split.ranks), *part.shape)
    transport = open_transport("auto", split.ranks, device, "whole")
    transport.gather([parts.view(-1)], [part.view(-1)]).wait()
    joined = part.new_empty(split.size, *mine.shape[1:])
    for piece, spans in zip(parts, split.spans, strict=True):
        for start, stop in spans:
            joined[start:stop], piece = piece[: stop - start], piece[stop - start :]
    return joined.movedim(0, split.dim).contiguous()
