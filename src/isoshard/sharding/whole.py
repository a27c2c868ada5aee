"""Whole tensors from their pieces, outside any pass. Callers first make sure that ranks meet."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.layout import cuts
from isoshard.layout.placement import Part
from isoshard.runtime import marks
from isoshard.runtime.device import init
from isoshard.sharding.slot import Slot, slot_of
from isoshard.transport import Transport, open_transport


def whole_of(param: Tensor, values: Tensor | None = None) -> Tensor:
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


def wholes_of(asked: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """Contiguous whole copies of these tensors, in these dtypes. Small shards share a message."""
    results: dict[int, Tensor] = {}
    small: dict[Transport, dict[int, tuple[Slot, torch.dtype]]] = defaultdict(dict)
    for index, (tensor, dtype) in enumerate(asked):
        if (slot := slot_of(tensor)) is None:
            results[index] = whole_of(tensor).to(dtype)
        elif slot.cut.parts > 1 and slot.cut.part * dtype.itemsize < cuts.ALONE_BYTES:
            small[slot.route.shards][index] = slot, dtype
        else:
            results[index] = gather_rows(slot, slot.local.to(dtype))
    for transport, group in small.items():
        results.update(zip(group, _gather_packed(transport, list(group.values())), strict=True))
    for index, (tensor, _) in enumerate(asked):
        if slot_of(tensor) is not None and (split := marks.split_of(tensor)) is not None:
            results[index] = join(results[index], split)
    return [results.pop(index).contiguous() for index in range(len(asked))]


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
    """Join tensor-parallel ranks' slices, on the compute device."""
    device = init()
    lengths = [sum(stop - start for start, stop in spans) for spans in split.spans]
    mine = mine.movedim(split.dim, 0)
    part = torch.zeros(max(lengths), *mine.shape[1:], dtype=mine.dtype, device=device)
    part[: len(mine)] = mine
    parts = part.new_empty(len(split.ranks), *part.shape)
    transport = open_transport("auto", split.ranks, device, "whole")
    transport.gather([parts.view(-1)], [part.view(-1)]).wait()
    joined = part.new_empty(split.size, *mine.shape[1:])
    for received, spans in zip(parts, split.spans, strict=True):
        for box, view in marks.views_of(received, Part.whole(joined.shape).select(0, spans)):
            joined[box.slices] = view
    return joined.movedim(0, split.dim).contiguous()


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
