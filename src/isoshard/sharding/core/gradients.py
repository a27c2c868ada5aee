"""A bucket's gradients, from autograd's unsharded tensors to the shards in `.grad`.

Note [Ordered reduction]: each element of a gradient has one owner. Under `exact` it receives every
rank's value and adds them one by one, in rank order, onto the gradient so far. That is the order
in which one process adds micro-batches r, r + W, ... Replicas split their common shard, own a piece
each, and then gather it, so they hold the same bits.
"""

from collections.abc import Callable, Generator, Iterator, Sequence

import torch
from torch import Tensor

from isoshard.layout import cuts
from isoshard.quant import wire
from isoshard.runtime import internals, marks
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.segment import Segment, encoded, reduce_format
from isoshard.sharding.core.settings import Config
from isoshard.transport import Consumer, Landing, Transport

# A reduction. It yields whenever it has started a transfer that compute can overlap.
Reduction = Generator[None, None, None]


class Gradients:
    def __init__(self, states: list[ParamState], config: Config) -> None:
        self._all = states
        self._config = config
        self._route = states[0].route
        first = states[0]
        reduce = first.precision.reduce if first.dtype.is_floating_point else None
        self._wire_dtype = reduce or first.compute_dtype
        self.awaited: set[ParamState] = set()  # that this backward pass has yet to reach
        self.pending: dict[ParamState, Tensor] = {}  # unsharded gradients that have not been sent
        self._trained: list[ParamState] = []  # by some rank
        self._segments: list[Segment] = []
        self._used: set[ParamState] = set()
        self._totals: list[Tensor] = []  # the sums that are being built, one for each segment
        self._blank = False  # nothing has been written to them
        self._published = False  # `.grad` is already made of views of them
        self._partial: list[Tensor] = []  # sums over this replica that other replicas lack

    @property
    def is_open(self) -> bool:
        """Whether a reduction of this pass has added to the totals."""
        return bool(self._totals)

    @property
    def has_partial(self) -> bool:
        return bool(self._partial)

    def wanted(self) -> list[bool]:
        """For each parameter, whether this rank needs a place for it in reductions."""
        return [state.trainable or state in self.pending for state in self._all]

    def plan(self, trained: Sequence[bool]) -> None:
        """Lay out the transfers for the parameters that some rank wants."""
        states = [state for state, flag in zip(self._all, trained, strict=True) if flag]
        if states == self._trained:
            return
        if self._partial:
            raise RuntimeError(
                f"Parameters near `{self._all[0].name}` were frozen or unfrozen while their "
                "gradients awaited an all-reduce. Finish the step first."
            )
        replicas, itemsize = self._route.replicas.size, self._wire_dtype.itemsize
        groups = cuts.segments(
            [state.cut.part * itemsize // replicas for state in states],
            [reduce_format(state) is not None for state in states],
        )
        self._trained = states
        self._segments = [
            Segment([states[index] for index in group], self._wire_dtype, self._config)
            for group in groups
        ]

    def expect(self, states: set[ParamState]) -> None:
        self.awaited = states

    def add(self, state: ParamState, gradient: Tensor) -> bool:
        """Keep a gradient for the next reduction, and say whether it was awaited."""
        if expected := state in self.awaited:
            self.awaited.remove(state)
        elif state not in self._trained:
            raise RuntimeError(
                f"`{state.name}` was unfrozen during a pass. Set requires_grad between passes."
            )
        if gradient.requires_grad or gradient.is_sparse:
            gradient = gradient.detach().to_dense().clone()
        self._keep(state, gradient)
        return expected

    def reduce(
        self, *, send: bool, scale: float, cross_replicas: bool, accepted: Callable[[], int] | None
    ) -> Reduction:
        """Add all ranks' pending gradients, times `scale`, onto their owners' totals.

        Under `exact` only the first `accepted()` ranks count, and the others keep their gradients.
        """
        route, exact = self._route, self._config.settings.exact
        sent: dict[ParamState, Tensor] = {}
        if send:
            sent, self.pending = self.pending, sent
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
            count = accepted() if accepted else route.everyone.size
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
                for state, gradient in sent.items():
                    self._keep(state, gradient)

        yield from self._scatter(carrier, wholes, add, blanks)
        sent.clear()
        if route.replicas.size > 1:
            yield from self._share(pieces)

    def open_rows(self, states: list[ParamState]) -> tuple[list[Tensor], bool]:
        """This rank's rows of these parameters' totals, to add onto. All ranks call this.

        Also whether they are uninitialized, in which case the caller must fill them.
        """
        self._open()
        views: dict[ParamState, Tensor] = {}
        for segment, total in zip(self._segments, self._totals, strict=True):
            views.update(zip(segment.states, segment.views(total), strict=True))
        rows = [views[state] for state in states]
        blank, self._blank = self._blank, False
        if blank and sum(map(Tensor.numel, rows)) < sum(map(Tensor.numel, self._totals)):
            for total in self._totals:
                total.zero_()
            blank = False
        self._used.update(states)
        return rows, blank

    def used(self) -> list[bool]:
        return [state in self._used for state in self._trained]

    def publish(self, used: Iterator[bool]) -> list[ParamState]:
        """Put the totals in `.grad`, and return the parameters that got a gradient.

        One that no rank used keeps `None`, so that the optimizer leaves it alone.
        """
        reached = [state for state in self._trained if next(used)]
        if not self._published:
            used_now = set(reached)
            with internals.without_overrides():
                for segment, total in zip(self._segments, self._totals, strict=True):
                    _publish(segment, total, used_now)
        self._totals = []
        self._used.clear()
        return reached

    def _keep(self, state: ParamState, gradient: Tensor) -> None:
        if (earlier := self.pending.get(state)) is not None:
            # In the parameter's dtype, as `.grad` accumulates in one process.
            gradient = earlier.to(state.dtype).add_(gradient)
        self.pending[state] = gradient

    def _scatter(
        self, carrier: Transport, wholes: list[Tensor], add: Consumer, blanks: Sequence[Tensor] = ()
    ) -> Reduction:
        pool, ordered = self._config.pool, self._config.settings.exact
        for index, segment in enumerate(self._segments):
            if segment.format:
                wholes[index] = encoded(wholes[index].view(carrier.size, -1), segment.format, pool)
                ordered = True  # the backend can't add compressed values
        handle = carrier.scatter(wholes.copy(), add, Landing(pool, ordered, blanks))
        wholes.clear()  # the caller's references too, so that only the handle keeps them
        yield
        handle.wait()

    def _add_to_partial(self, addends: list[list[Tensor]]) -> None:
        blank, take = not self._partial, self._config.pool.take
        if blank:
            dtype, device = self._all[0].dtype, self._config.device
            self._partial = [take(segment.length, dtype, device) for segment in self._segments]
        for segment, partial, terms in zip(self._segments, self._partial, addends, strict=True):
            _accumulate(partial, terms, 1.0, segment.format, blank)

    def _share(self, pieces: list[Tensor]) -> Reduction:
        """Give each replica the pieces that the others own, through the device if offloaded."""
        device, totals = self._config.device, self._totals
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
            existing = {
                state: state.param.grad for state in self._trained if state.param.grad is not None
            }
        existing = {state: internals.local_tensor(grad) for state, grad in existing.items()}
        found = [segment.total_behind(existing) for segment in self._segments]
        self._totals = [total for total in found if total is not None]
        self._published = len(self._totals) == len(found)
        self._blank = not existing
        if self._published:
            return
        self._totals = [segment.new_total() for segment in self._segments]
        if existing:
            for segment, total in zip(self._segments, self._totals, strict=True):
                for state, view in zip(segment.states, segment.views(total.zero_()), strict=True):
                    if state in existing:
                        view.copy_(existing[state])


def _publish(segment: Segment, total: Tensor, reached: set[ParamState]) -> None:
    """A gradient that exists is written in place, since the user may hold a reference to it."""
    for state, gradient in zip(segment.states, segment.gradients(total), strict=True):
        if (held := state.param.grad) is None and state in reached:
            state.param.grad = gradient
        elif held is not None and state in reached:
            with torch.no_grad():
                marks.local(held).copy_(marks.local(gradient))
            segment.forget()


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
