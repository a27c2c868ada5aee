"""The memory of one gradient transfer: the matrix that is sent, and the total in `.grad`."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from isoshard.layout import cuts
from isoshard.quant import wire
from isoshard.runtime import internals
from isoshard.sharding.slot import Slot
from isoshard.transport.pool import Pool, Usage, is_worth_keeping, usage

if TYPE_CHECKING:
    from isoshard.sharding.bucket import Context


class Segment:
    """A matrix with a row for each shard, which joins its slots' parts. A *total* is one row."""

    def __init__(self, slots: list[Slot], dtype: torch.dtype, context: "Context") -> None:
        route = slots[0].route
        self.slots = slots
        self.format = reduce_format(slots[0])
        self._dtype = dtype
        self._context = context
        self._rows = route.shards.size
        self._starts, self._used = cuts.offsets([slot.cut.part for slot in slots])
        self.length = cuts.round_up(max(self._used, 1), route.replicas.size)
        self._shapes = [slot.cut.shape_of(route.shards.index) for slot in slots]
        self._contiguous = all(
            slot.shape and slot.cut.numel and slot.cut.strides == cuts.contiguous(slot.shape)
            for slot in slots
        )
        self._last: _Published | None = None

    def pack(self, sent: Mapping[Slot, Tensor]) -> Tensor:
        """The matrix, flat, with zeros for the gradients that `sent` lacks."""
        dtype, device = self._dtype, self._context.device
        present = [sent[slot] for slot in self.slots if slot in sent]
        full = len(present) == len(self.slots) and self.length == self._used
        if full and len(present) == 1 and _is_matrix(self.slots[0], present[0], dtype):
            return present[0].as_strided((self._rows * self.length,), (1,))
        whole = self._context.pool.take(self._rows * self.length, dtype, device)
        alike = (each.dtype == present[0].dtype and each.is_contiguous() for each in present)
        if full and self._contiguous and all(alike):
            internals.join_chunks(present, 0, self._rows, out=whole.view(self._rows, -1))
            return whole
        blocks = [_by_shard(slot, sent.get(slot), dtype, device) for slot in self.slots]
        if self.length > self._used:
            blocks.append(blocks[0].new_zeros(self._rows, self.length - self._used))
        torch.cat(blocks, 1, out=whole.view(self._rows, -1))
        return whole

    def new_total(self) -> Tensor:
        """Memory that nothing else refers to."""
        if self._last is not None and self._last.is_abandoned():
            return self._last.total
        self._last = None
        return self.slots[0].local.new_empty(self.length)

    def total_behind(self, existing: Mapping[Slot, Tensor]) -> Tensor | None:
        """The total that an earlier pass published, if these gradients still show all of it."""
        first = existing.get(self.slots[0])
        base = None if first is None else internals.view_base(first)
        if base is None or base.shape != (self.length,):
            return None
        for slot, start in zip(self.slots, self._starts, strict=True):
            view = existing.get(slot)
            if view is None or internals.view_base(view) is not base:
                return None
            if view.storage_offset() != start:
                return None
        return base

    def views(self, total: Tensor) -> list[Tensor]:
        """Each slot's rows in `total`."""
        places = zip(self.slots, self._shapes, self._starts, strict=True)
        return [total.as_strided(shape, slot.cut.strides, start) for slot, shape, start in places]

    def gradients(self, total: Tensor) -> list[Tensor]:
        """The same as DTensors."""
        if self._last is not None and self._last.total is total:
            return self._last.gradients
        specs = (internals.dtensor_spec(slot.plain) for slot in self.slots)
        gradients = list(map(internals.wrap_local, self.views(total), specs))
        if len(self.slots) > 1 or is_worth_keeping(total.nbytes, total.device):
            self._last = _Published(total, gradients)
        return gradients


class _Published:
    """Gradients kept for the next step.

    Small tensors' DTensors cost more than their sums, and large ones on the host cost fresh pages.
    They are used again only if no tensor, and no variable of the user's, still refers to them.
    """

    def __init__(self, total: Tensor, gradients: list[Tensor]) -> None:
        self.total = total
        self.gradients = gradients
        self._storage = total.untyped_storage()
        self._tensors = [*gradients, *map(internals.local_tensor, gradients)]  # type: ignore[arg-type]
        self._own_references = self._references()

    def is_abandoned(self) -> bool:
        return self._references() == self._own_references

    def _references(self) -> tuple[int, int, Usage]:
        return (
            sum(map(sys.getrefcount, self._tensors)),
            sum(map(internals.tensor_users, self._tensors)),
            usage(self._storage),
        )


def encoded(rows: Tensor, compression: str, pool: Pool) -> Tensor:
    """A matrix's compressed bytes, flat."""
    width = wire.encoded_width(rows.shape[1], compression)
    flat = pool.take(len(rows) * width, torch.uint8, rows.device)
    wire.encode(rows, compression, out=flat.view(-1, width))
    return flat


def reduce_format(slot: Slot) -> str | None:
    return slot.precision.reduce_format if slot.compressible else None


def _is_matrix(slot: Slot, gradient: Tensor, dtype: torch.dtype) -> bool:
    """Whether a whole gradient's memory is already a matrix with a row for each shard."""
    return slot.cut.even and gradient.dtype == dtype and gradient.stride() == slot.cut.strides


def _by_shard(
    slot: Slot, gradient: Tensor | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    cut = slot.cut
    if gradient is None:
        return torch.zeros((), dtype=dtype, device=device).expand(cut.parts, cut.part)
    if _is_matrix(slot, gradient, dtype):
        return gradient.as_strided((cut.parts, cut.part), (cut.part, 1))
    padded = torch.empty(cut.parts * cut.part, dtype=dtype, device=device)
    padded.as_strided(cut.shape, cut.strides).copy_(gradient)
    padded[cut.numel :].zero_()
    return padded.view(cut.parts, cut.part)
