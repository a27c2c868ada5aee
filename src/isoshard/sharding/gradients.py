"""A bucket's gradients, from autograd's whole tensors to the shards in `.grad`.

Note [Ordered reduction]: each element of a gradient has one owner. Under `exact` it receives every
rank's value and adds them one by one, in rank order, onto the gradient so far. That is the order
in which one process adds micro-batches r, r + W, ... Replicas split their common shard, own a piece
each, and then gather it, so they hold the same bits.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from isoshard.layout import cuts
from isoshard.quant import wire
from isoshard.runtime import internals
from isoshard.sharding.segment import Segment, encoded, reduce_format
from isoshard.sharding.slot import Slot
from isoshard.transport import Consumer, Landing, Transport

if TYPE_CHECKING:
    from isoshard.sharding.bucket import Context

# A reduction. It yields whenever it has started a transfer that compute can overlap.
Reduction = Generator[None, None, None]


class Gradients:
    def __init__(self, slots: list[Slot], context: "Context") -> None:
        self._all = slots
        self._context = context
        self._route = slots[0].route
        first = slots[0]
        reduce = first.precision.reduce if first.dtype.is_floating_point else None
        self._wire_dtype = reduce or first.compute_dtype
        self.slots: list[Slot] = []  # those that some rank trains
        self.awaited: set[Slot] = set()  # those that this backward pass has yet to reach
        self.has_pending = False
        self._segments: list[Segment] = []
        self._used: set[Slot] = set()
        self._totals: list[Tensor] = []  # the sums that are being built, one for each segment
        self._blank = False  # nothing has been written to them
        self._published = False  # `.grad` already shows them
        self._partial: list[Tensor] = []  # sums over this replica that other replicas lack

    @property
    def is_open(self) -> bool:
        """Whether a reduction of this pass has added to the totals."""
        return bool(self._totals)

    @property
    def has_partial(self) -> bool:
        return bool(self._partial)

    def plan(self, trained: Sequence[bool]) -> None:
        slots = [slot for slot, flag in zip(self._all, trained, strict=True) if flag]
        if slots == self.slots:
            return
        if self._partial:
            raise RuntimeError(
                f"Parameters near `{self._all[0].name}` were frozen or unfrozen while their "
                "gradients awaited an all-reduce. Finish the step first."
            )
        replicas, itemsize = self._route.replicas.size, self._wire_dtype.itemsize
        groups = cuts.segments(
            [slot.cut.part * itemsize // replicas for slot in slots],
            [reduce_format(slot) is not None for slot in slots],
        )
        self.slots = slots
        self._segments = [
            Segment([slots[index] for index in group], self._wire_dtype, self._context)
            for group in groups
        ]

    def keep(self, slot: Slot, gradient: Tensor) -> None:
        """Take a whole gradient, to be sent with the next reduction."""
        if gradient.requires_grad or gradient.is_sparse:
            gradient = gradient.detach().to_dense().clone()
        if slot.pending is not None:
            gradient = slot.pending.to(slot.dtype).add_(gradient)
        slot.pending = gradient
        self.has_pending = True

    def reduce(
        self, *, send: bool, scale: float, cross_replicas: bool, accepted: Callable[[], int]
    ) -> Reduction:
        """Add all ranks' pending gradients, times `scale`, onto their owners' totals.

        Only the first `accepted()` ranks count; the others get their gradients back.
        """
        route, exact = self._route, self._context.settings.exact
        sent = self._take() if send else {}
        wholes = [segment.pack(sent) for segment in self._segments]
        if not exact:
            self._used.update(sent)
            sent.clear()
        carrier = route.everyone
        if route.shards.size > 1 and route.replicas.size > 1:
            if exact:
                shape = route.shards.size, route.replicas.size, -1
                wholes = [whole.view(shape).transpose(0, 1).flatten() for whole in wholes]
            else:  # less traffic between replicas, which are usually different hosts
                yield from self._scatter(route.shards, wholes, self._add_to_partial)
                if not cross_replicas:
                    return
                wholes = [partial.to(self._wire_dtype) for partial in self._partial]
                carrier, self._partial = route.replicas, []
        self._open()
        pieces = self._totals
        if route.replicas.size > 1:
            pieces = [total.view(route.replicas.size, -1)[route.replicas.index] for total in pieces]

        same = pieces[0].dtype == self._wire_dtype and pieces[0].device == wholes[0].device
        blanks = pieces if self._blank and same else []

        def add(addends: list[list[Tensor]]) -> None:
            count = accepted()
            if addends[0][0] is pieces[0]:  # the first addends landed in the totals
                addends, self._blank = [terms[1:] for terms in addends], False
                if scale != 1:
                    internals.multiply_each_(pieces, scale)
            for segment, piece, terms in zip(self._segments, pieces, addends, strict=True):
                _accumulate(piece, terms[:count], scale, segment.format, self._blank)
            self._blank = False
            if route.everyone.index < count:
                self._used.update(sent)
            else:
                for slot, gradient in sent.items():
                    self.keep(slot, gradient)

        yield from self._scatter(carrier, wholes, add, blanks)
        sent.clear()
        if route.replicas.size > 1:
            yield from self._share(pieces)

    def used(self) -> list[bool]:
        return [slot in self._used for slot in self.slots]

    def publish(self, used: Iterator[bool]) -> list[Slot]:
        """Show the totals in `.grad`, and return the slots that got a gradient.

        One that no rank used keeps `None`, so that the optimizer leaves it alone.
        """
        reached = [slot for slot in self.slots if next(used)]
        if not self._published:
            shown = set(reached)
            for segment, total in zip(self._segments, self._totals, strict=True):
                for slot, gradient in zip(segment.slots, segment.gradients(total), strict=True):
                    if slot in shown or slot.param.grad is not None:
                        slot.param.grad = gradient
        self._totals = []
        self._used.clear()
        return reached

    def _take(self) -> dict[Slot, Tensor]:
        taken = {}
        for slot in self.slots:
            if slot.pending is not None:
                taken[slot], slot.pending = slot.pending, None
        self.has_pending = False
        return taken

    def _scatter(
        self, carrier: Transport, wholes: list[Tensor], add: Consumer, blanks: Sequence[Tensor] = ()
    ) -> Reduction:
        pool, ordered = self._context.pool, self._context.settings.exact
        for index, segment in enumerate(self._segments):
            if segment.format:
                wholes[index] = encoded(wholes[index].view(carrier.size, -1), segment.format, pool)
                ordered = True  # the backend can't add compressed values
        handle = carrier.scatter(wholes.copy(), add, Landing(pool, ordered, blanks))
        wholes.clear()  # the caller's references too, so that only the handle keeps them
        yield
        handle.wait()

    def _add_to_partial(self, addends: list[list[Tensor]]) -> None:
        blank, take = not self._partial, self._context.pool.take
        if blank:
            dtype, device = self._all[0].dtype, self._context.device
            self._partial = [take(segment.length, dtype, device) for segment in self._segments]
        for segment, partial, terms in zip(self._segments, self._partial, addends, strict=True):
            _accumulate(partial, terms, 1.0, segment.format, blank)

    def _share(self, pieces: list[Tensor]) -> Reduction:
        """Give each replica the pieces that the others own, through the device if offloaded."""
        device, totals = self._context.device, self._totals
        offloaded = totals[0].device != device
        wholes = (
            [torch.empty_like(total, device=device) for total in totals] if offloaded else totals
        )
        pieces = [piece.to(device) for piece in pieces]
        handle = self._route.replicas.gather(wholes, pieces)
        yield
        handle.wait()
        if offloaded:
            for total, whole in zip(totals, wholes, strict=True):
                total.copy_(whole)

    def _open(self) -> None:
        """Find or make totals that hold what `.grad` does."""
        if self._totals:
            return
        with internals.without_overrides():
            existing = {slot: slot.param.grad for slot in self.slots if slot.param.grad is not None}
        existing = {slot: internals.local_tensor(grad) for slot, grad in existing.items()}
        found = [segment.total_behind(existing) for segment in self._segments]
        self._totals = [total for total in found if total is not None]
        self._published = len(self._totals) == len(found)
        self._blank = not existing
        if self._published:
            return
        self._totals = [segment.new_total() for segment in self._segments]
        if existing:
            for segment, total in zip(self._segments, self._totals, strict=True):
                for slot, view in zip(segment.slots, segment.views(total.zero_()), strict=True):
                    if slot in existing:
                        view.copy_(existing[slot])


def _accumulate(
    total: Tensor, terms: list[Tensor], scale: float, compression: str | None, blank: bool
) -> None:
    if blank and (compression or not terms):
        total.zero_()
        blank = False
    for term in terms:
        term = term.to(total.device)
        if compression:
            wire.decode(term.view(1, -1), compression, out=total.view(1, -1), add=scale)
        elif not blank:
            total.add_(term, alpha=scale)
        elif term.dtype == total.dtype:
            torch.mul(term, scale, out=total)
        else:
            total.copy_(term).mul_(scale)
        blank = False
