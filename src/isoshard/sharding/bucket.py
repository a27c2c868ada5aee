"""Parameters that travel together, and the gathering of their whole weights."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from isoshard.layout import cuts
from isoshard.quant import wire
from isoshard.runtime import internals
from isoshard.sharding.gradients import Gradients
from isoshard.sharding.segment import encoded
from isoshard.sharding.settings import STAGES, Controls, Settings
from isoshard.sharding.slot import Slot, written_whole
from isoshard.transport import Buffer, Handle, Loan, Pool


@dataclass(frozen=True)
class Context:
    """What all buckets of one `shard` call have in common."""

    number: int
    settings: Settings
    controls: Controls
    device: torch.device
    pool: Pool
    context_size: int


class Arrival(NamedTuple):
    handle: Handle
    wholes: list[Loan]


class Bucket:
    """Slots of one dtype, route and precision: those of one unit, or of small neighbours.

    A bucket is *bound* while its leaves have their whole values.
    """

    def __init__(self, number: int, name: str, slots: list[Slot], context: Context) -> None:
        self.number = number
        self.name = name
        self.slots = slots
        self.context = context
        self.stage = STAGES[context.settings.stage]
        self.route = slots[0].route
        self.gradients = Gradients(slots, context)
        # Local weights need nothing from other ranks. Resident ones need no copy either.
        self.is_local = slots[0].home is not None
        self.is_resident = self.is_local and all(map(self._usable_as_is, slots))
        self.bound = False
        self.stamp = -1  # the forward pass for which the bound values were gathered
        self.trusted = False  # the bound values stay good until a write is noticed
        self.holds = 0  # running units and open `gathered` blocks
        self.pins = 0  # the latter alone
        self.kept = False  # stays bound from forward until backward has used it
        self.shown = False  # its leaves stay in their modules between passes, as in torch
        self.outermost = False  # holds the first and the last weights that a pass uses
        self.arrivals: deque[Arrival] = deque()  # gathers in flight, oldest first
        self.ordered: Arrival | None = None  # one that `unshard` took out of that queue
        self._segments = [
            _WeightSegment([slots[index] for index in indices], context)
            for indices in cuts.segments(
                [slot.cut.part * slot.compute_dtype.itemsize for slot in slots],
                [_format(slot) is not None for slot in slots],
            )
        ]
        self._shards = [slot.plain for slot in slots]
        self._leaves = [slot.leaf for slot in slots]
        self._shard_versions = list(map(internals.version, self._shards))
        self._leaf_versions = list(map(internals.version, self._leaves))
        for slot in slots:
            slot.bucket = weakref.ref(self)
            slot.settle()
        if self.is_resident:
            self.bind()

    def start_gather(self) -> None:
        with internals.profiled(f"gather {self.name}"):
            parts = [segment.pack() for segment in self._segments]
            wholes = [segment.landing.take() for segment in self._segments]
            handle = self.route.shards.gather([whole.flat for whole in wholes], parts)
        self.arrivals.append(Arrival(handle, wholes))

    def bind(self, arrival: Arrival | None = None) -> None:
        """Give the leaves their values: those of a gather, unless they are local."""
        with internals.profiled(f"unshard {self.name}"):
            if arrival is None:
                for slot in self.slots:
                    slot.bind(self._convert(slot))
            else:
                arrival.handle.wait()
                for segment, whole in zip(self._segments, arrival.wholes, strict=True):
                    segment.bind(whole)
        self.bound = True

    def unbind(self) -> None:
        for slot in self.slots:
            slot.unbind()
        for segment in self._segments:
            segment.release()
        self.bound = self.trusted = False

    def show(self, *, trusted: bool) -> None:
        """Leave the leaves in their modules. If `trusted`, the next pass need not gather."""
        self.trusted = trusted
        if not self.shown:
            self.shown = True
            self.holds += 1
            for slot in self.slots:
                slot.hold()

    def hide(self) -> None:
        self.kept = self.trusted = False
        if self.shown:
            self.shown = False
            self.holds -= 1
            for slot in self.slots:
                slot.release()

    def notice_updates(self) -> None:
        """Pass writes to the shards on to the leaves, so that autograd refuses a stale graph."""
        versions = list(map(internals.version, self._shards))
        if versions != self._shard_versions:
            self.refuse_writes()
            changes = zip(self._leaves, versions, self._shard_versions, strict=True)
            increment_version([leaf for leaf, new, old in changes if new != old])
            self._shard_versions = versions
            self._leaf_versions = list(map(internals.version, self._leaves))
            self.stamp, self.trusted = -1, False

    def refuse_writes(self) -> None:
        """Raise if a whole weight has been edited."""
        before, self._leaf_versions = (
            self._leaf_versions,
            list(map(internals.version, self._leaves)),
        )
        if before != self._leaf_versions:
            changes = zip(self.slots, before, self._leaf_versions, strict=True)
            raise written_whole(next(slot for slot, old, new in changes if old != new))

    def _usable_as_is(self, slot: Slot) -> bool:
        assert slot.home is not None
        same = slot.home.device == self.context.device and slot.dtype == slot.compute_dtype
        return same and slot.strides == slot.cut.strides and _format(slot) is None

    def _convert(self, slot: Slot) -> Tensor:
        assert slot.home is not None
        if self._usable_as_is(slot):
            return slot.home
        cut, device = slot.cut, self.context.device
        source = slot.home.as_strided((cut.rows, cut.width), (cut.width, 1))
        flat = self.context.pool.take(cut.numel, slot.compute_dtype, device)
        if compression := _format(slot):  # the values that a gather would have brought
            sent = wire.encode(source.to(device), compression)
            wire.decode(sent, compression, out=flat.view(source.shape))
        else:
            flat.view(source.shape).copy_(source)
        return flat.as_strided(cut.shape, cut.strides)


class _WeightSegment:
    """One transfer: a large or compressed tensor, which needs no unpacking, or many small ones."""

    def __init__(self, slots: list[Slot], context: Context) -> None:
        self._slots = slots
        self._context = context
        self._dtype = dtype = slots[0].compute_dtype
        self._format = _format(slots[0])
        self._parts = [slot.cut.part for slot in slots]
        self._bound: Loan | None = None
        pool, device, cut = context.pool, context.device, slots[0].cut
        size, row = cut.parts, sum(self._parts)
        starts, length = cuts.offsets(
            [part * size for part in self._parts], cuts.ALIGNMENT // dtype.itemsize
        )
        # The weights' views come first, and then those into which they are unpacked.
        views = [(s.shape, s.cut.strides, start) for s, start in zip(slots, starts, strict=True)]
        if self._format:
            rows, width = cut.part_rows * size, wire.encoded_width(cut.width, self._format)
            views.append(_matrix(rows, cut.width))
            self.landing = Buffer(pool, rows * width, torch.uint8, device, [_matrix(rows, width)])
            self._weights = Buffer(pool, length, dtype, device, views)
        elif len(slots) > 1:
            views += [_matrix(size, *place) for place in zip(self._parts, starts, strict=True)]
            self.landing = Buffer(pool, size * row, dtype, device, [_matrix(size, row)])
            self._weights = Buffer(pool, length, dtype, device, views)
        else:
            self.landing = self._weights = Buffer(pool, size * row, dtype, device, views)

    def pack(self) -> Tensor:
        pool, device = self._context.pool, self._context.device
        first = self._slots[0]
        part = first.flat
        if len(self._slots) > 1:
            part = pool.like(part, sum(self._parts))
            torch.cat([slot.flat for slot in self._slots], out=part)
        if self._format:
            rows = part.to(device, non_blocking=True).view(-1, first.cut.width)
            part = encoded(rows, self._format, pool)
        elif part.dtype != self._dtype or part.device != device:
            part = pool.take(part.numel(), self._dtype, device).copy_(part, non_blocking=True)
        return part

    def bind(self, received: Loan) -> None:
        weights = received
        if self.landing is not self._weights:
            weights = self._weights.take()
            (rows,), places = received.views, weights.views[len(self._slots) :]
            if self._format:
                wire.decode(rows, self._format, out=places[0])
            else:
                torch.split_with_sizes_copy(rows, self._parts, 1, out=places)
            self.landing.give_back(received)
        for slot, whole in zip(self._slots, weights.views, strict=False):
            slot.bind(whole)
        self._bound = weights

    def release(self) -> None:
        if self._bound is not None:
            self._weights.give_back(self._bound)
            self._bound = None


def _format(slot: Slot) -> str | None:
    return slot.precision.gather_format if slot.compressible else None


def _matrix(rows: int, width: int, start: int = 0) -> tuple[cuts.Shape, cuts.Shape, int]:
    return (rows, width), (width, 1), start
