"""Where shards live."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from isoshard.layout import cuts
from isoshard.runtime import internals
from isoshard.sharding.parameter import ShardedParameter, refuse_outside_gradient
from isoshard.sharding.slot import Slot

# This rank's rows of a slot, or None to leave them zero.
Source = Callable[[Slot], Tensor | None]


def house(slots: Sequence[Slot], source: Source, mesh: DeviceMesh, device: torch.device) -> None:
    """Give each slot new memory and values, and its DTensor. Collective.

    Where the transport has common memory, each parameter lives in it once and a shard is a view of
    its rows, so a gather is free.
    """
    for slot in slots:
        if not cuts.is_dense(slot.shape, slot.strides):
            slot.strides = cuts.row_major(slot.shape, slot.strides)
        strides = cuts.row_major(slot.shape, slot.strides)
        slot.cut = cuts.Cut(slot.shape, strides, slot.route.shards.size)
    cut_up = [slot for slot in slots if slot.cut.parts > 1]
    starts, nbytes = cuts.offsets([slot.nbytes for slot in cut_up], cuts.ALIGNMENT)
    common = None
    if cut_up and not any(slot.is_meta for slot in slots):
        common = cut_up[0].route.shards.common_memory(nbytes)
    places = dict(zip(cut_up, starts, strict=True))
    for slot in slots:
        values = source(slot)
        if common is not None and slot in places:
            _in_common(slot, common[places[slot] : places[slot] + slot.nbytes])
        else:
            _in_private(slot, torch.device("meta") if slot.is_meta else device)
        if values is not None and not values.is_meta:
            slot.local.copy_(values)
        _wrap(slot, mesh)


def restore_addresses(slots: Sequence[Slot]) -> None:
    """Move back shards that `share_memory_` took out of common memory, as a queue would."""
    for slot in slots:
        if slot.local.data_ptr() != slot.address:
            assert slot.home is not None
            values = slot.local.clone()
            storage = _own_storage(slot, slot.home.untyped_storage())
            for tensor in slot.local, internals.local_tensor(slot.param):
                tensor.set_(storage, 0, values.shape, slot.cut.strides)
            slot.local.copy_(values)


def _in_common(slot: Slot, storage: torch.UntypedStorage) -> None:
    cut, empty = slot.cut, functools.partial(torch.empty, 0, dtype=slot.dtype, device="cpu")
    slot.home = empty().set_(storage, 0, cut.shape, cut.strides)
    shape = cut.shape_of(slot.route.shards.index)
    slot.flat = slot.local = empty().set_(_own_storage(slot, storage), 0, shape, cut.strides)


def _own_storage(slot: Slot, whole: torch.UntypedStorage) -> torch.UntypedStorage:
    """A storage of just this rank's rows, or `torch.save` and `deepcopy` would take everyone's."""
    start, stop = slot.cut.span(slot.route.shards.index)
    row = slot.cut.width * slot.dtype.itemsize
    return whole[start * row : stop * row] if stop > start else torch.UntypedStorage(0)


def _in_private(slot: Slot, device: torch.device) -> None:
    cut = slot.cut
    pinned = device.type == "cpu" and slot.offloaded and not internals.faking()
    slot.flat = torch.zeros(cut.part, dtype=slot.dtype, device=device, pin_memory=pinned)
    shape = cut.shape_of(slot.route.shards.index)
    slot.local = slot.flat.as_strided(shape, cut.strides).detach()
    slot.home = slot.local if cut.parts == 1 else None


def _wrap(slot: Slot, mesh: DeviceMesh) -> None:
    shape = torch.Size(slot.shape)
    spec = internals.new_spec(mesh, slot.route.placements, shape, slot.cut.strides, slot.dtype)
    param = ShardedParameter.around(internals.wrap_local(slot.local, spec), slot.attributes)
    with internals.without_overrides():
        if slot.param is None:
            slot.param = param
        else:  # optimizers hold the old object
            slot.param.grad = None
            torch.utils.swap_tensors(slot.param, param)
        # Detached, it shares the version counter that tells of writes.
        slot.plain = slot.param.plain = DTensor.detach(slot.param)
        slot.local = internals.local_tensor(slot.plain)
        if slot.dtype.is_floating_point or slot.dtype.is_complex:
            slot.param.requires_grad_(True)
            slot.param.register_hook(functools.partial(refuse_outside_gradient, slot.name))
        slot.param.requires_grad_(slot.trainable)
    slot.address = slot.local.data_ptr() if slot.home is not None and slot.cut.parts > 1 else 0
