"""Whole tensors from their pieces, outside any pass. Callers first make sure that ranks meet."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.layout import cuts
from isoshard.runtime import marks
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.module.managed import state_of
from isoshard.tensor.slices import join
from isoshard.transport import Transport


def whole_of(param: Tensor, values: Tensor | None = None) -> Tensor:
    """A copy of `param` as one process has it, or of `values` (a gradient, say) cut like it."""
    if (state := state_of(param)) is not None and param is state.unsharded:
        param = state.param  # inside `gathered`, modules hold weights that may have been rounded
    values = param if values is None else values
    if not isinstance(values, DTensor):
        return values.detach().clone()
    mine, split = marks.local(values).detach(), marks.split_of(values)
    if state is not None:
        mine = gather_rows(state, mine)
    elif split is None or values.device_mesh.size() > 1:
        return values.full_tensor().detach().clone()
    return mine if split is None else join(mine, split)


def wholes_of(asked: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """Contiguous whole copies of these tensors, in these dtypes. Small shards share a message."""
    results: dict[int, Tensor] = {}
    small: dict[Transport, dict[int, tuple[ParamState, torch.dtype]]] = defaultdict(dict)
    for index, (tensor, dtype) in enumerate(asked):
        if (state := state_of(tensor)) is None:
            results[index] = whole_of(tensor).to(dtype)
        elif state.cut.parts > 1 and state.cut.part * dtype.itemsize < cuts.ALONE_BYTES:
            small[state.route.shards][index] = state, dtype
        else:
            results[index] = gather_rows(state, state.local.to(dtype))
    for transport, group in small.items():
        results.update(zip(group, _gather_packed(transport, list(group.values())), strict=True))
    for index, (tensor, _) in enumerate(asked):
        if state_of(tensor) is not None and (split := marks.split_of(tensor)) is not None:
            results[index] = join(results[index], split)
    return [results.pop(index).contiguous() for index in range(len(asked))]


def gather_rows(state: ParamState, rows: Tensor) -> Tensor:
    """Join data-parallel ranks' `rows` of the parameter, on the compute device."""
    cut, device = state.cut, state.unsharded.device
    part = torch.zeros(cut.part, dtype=rows.dtype, device=device)
    part.as_strided(rows.shape, cut.strides).copy_(rows)
    joined = part
    if cut.parts > 1:
        joined = part.new_empty(cut.part * cut.parts)
        state.route.shards.gather([joined], [part]).wait()
    result = joined.as_strided(cut.shape, cut.strides)
    if cut.even and state.strides == cut.strides:
        return result.detach()
    return result.new_empty_strided(cut.shape, state.strides).copy_(result)


def broadcast(state: ParamState, values: Tensor) -> Tensor:
    """The first data-parallel rank's `values`. This rank's own may be overwritten."""
    strides = tuple(marks.local(values).stride())
    values, device = marks.local(values).detach(), state.unsharded.device
    values = torch.empty_like(values, device=device) if values.is_meta else values.to(device)
    if not cuts.is_dense(tuple(values.shape), strides) or strides != state.strides:
        values = values.new_empty_strided(state.shape, state.strides).copy_(values)
    if values.numel():
        state.route.everyone.broadcast(values.as_strided((values.numel(),), (1,)))
    return values


def _gather_packed(
    transport: Transport, states: list[tuple[ParamState, torch.dtype]]
) -> list[Tensor]:
    sizes = [state.cut.part * dtype.itemsize for state, dtype in states]
    starts, nbytes = cuts.offsets(sizes, cuts.ALIGNMENT)
    parts = torch.zeros(
        transport.size, nbytes, dtype=torch.uint8, device=states[0][0].unsharded.device
    )
    fields = [
        parts[:, start : start + size].view(dtype)
        for start, size, (_, dtype) in zip(starts, sizes, states, strict=True)
    ]
    for field, (state, _) in zip(fields, states, strict=True):
        field[transport.index, : state.local.numel()].view(state.local.shape).copy_(state.local)
    transport.gather([parts.view(-1)], [parts[transport.index]]).wait()
    return [
        field.reshape(-1)[: state.cut.numel].view(state.shape).clone()
        for field, (state, _) in zip(fields, states, strict=True)
    ]
