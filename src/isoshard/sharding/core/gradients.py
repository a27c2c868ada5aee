"""A bucket's gradients, from autograd's unsharded tensors to the shards in `.grad`.

Note [Ordered reduction]: each element of a gradient has one owner. Under `exact` it receives every
rank's value and adds them one by one, in rank order, onto the gradient so far. That is the order
in which one process adds micro-batches r, r + W, ... Replicas split their common shard, own a piece
each, and then gather it, so they hold the same bits.

Note [Narrow gradients]: under bf16 compute a gradient is a bf16 value, so widening it before it
travels adds bytes and no precision. It is sent as it is, and its owner adds it in fp32. Only a sum
of several gradients needs the wide dtype, and a rank that has one asks for a turn of that kind.

Note [Flat gradients]: an all-to-all takes one tensor, and so does the sum of what it brings. Both
cost the host more than a place in a reduce-scatter's list does. So where owners do the adding,
gradients of middling size are copied into the small ones' matrix too. Large ones are never copied.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from isoshard.layout import cuts
from isoshard.runtime import internals, marks, streams
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.scatter import Load, Reduction, Scatter
from isoshard.sharding.core.segment import Segment, reduce_format
from isoshard.sharding.core.settings import Config
from isoshard.transport import Transport


class Gradients:
    def __init__(self, states: list[ParamState], config: Config) -> None:
        self._all = states
        self._config = config
        self._route = route = states[0].route
        first, exact = states[0], config.settings.exact
        # Adding within each replica first sends less between them, and so between hosts.
        self._has_two_hops = route.shards.size > 1 and route.replicas.size > 1 and not exact
        # Adding equal gradients' shares one by one would round otherwise than one rank does.
        slices = {state.attributes.get(marks.CONTEXT_SLICES) for state in states}
        self._peers = each.ranks if exact and (each := slices.pop()) and not slices else 1
        reduce = first.precision.reduce if first.dtype.is_floating_point else None
        self._narrow_dtype = self._wide_dtype = reduce or first.compute_dtype
        widens = first.compute_dtype.itemsize < self._wide_dtype.itemsize <= first.dtype.itemsize
        first_hop = route.shards if self._has_two_hops else route.everyone
        if widens and (exact or not first_hop.prefers_sums):
            self._narrow_dtype = first.compute_dtype
        owner_adds = exact or self._narrow_dtype != self._wide_dtype
        self._is_flat = owner_adds and first_hop.receives_sums  # see Note [Flat gradients]
        self.needs_wide = False  # a pending gradient is a sum: see Note [Narrow gradients]
        self._side = route.everyone.side_stream("reduce")
        self._unsettled = False  # sums may still be running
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
        replicas, itemsize = self._route.replicas.size, self._wide_dtype.itemsize
        sizes = [state.cut.part * itemsize // replicas for state in states]
        if self._is_flat:
            sent = [(s.cut.part * self._narrow_dtype.itemsize, s.cut.parts) for s in states]
            sizes = [0 if cuts.is_flat(*each) else n for each, n in zip(sent, sizes, strict=True)]
        groups = cuts.segments(sizes, [reduce_format(state) is not None for state in states])
        self._trained = states
        self._segments = [Segment([states[i] for i in group], self._config) for group in groups]

    def add(self, state: ParamState, gradient: Tensor | None) -> bool:
        """Keep a gradient for the next reduction, if any, and say whether it was awaited."""
        if expected := state in self.awaited:
            self.awaited.remove(state)
        elif state not in self._trained:
            raise RuntimeError(
                f"`{state.name}` was unfrozen during a pass. Set requires_grad between passes."
            )
        if gradient is None:
            return expected
        if gradient.requires_grad or gradient.is_sparse:
            gradient = gradient.detach().to_dense().clone()
        self._keep(state, gradient)
        return expected

    def reduce(
        self,
        *,
        send: bool,
        wide: bool,
        scale: float,
        cross_replicas: bool,
        accepted: Callable[[], int] | None,
    ) -> Reduction:
        """Add all ranks' pending gradients, times `scale`, onto their owners' totals.

        With `accepted`, only that many ranks count, and the later ones keep their gradients.
        """
        route, exact = self._route, self._config.settings.exact
        sent: dict[ParamState, Tensor] = {}
        if send:
            sent, self.pending, self.needs_wide = self.pending, sent, False
        dtype = self._wide_dtype if wide else self._narrow_dtype
        with self._side.fork():
            wholes = [segment.pack(sent, dtype) for segment in self._segments]
        if accepted is None:
            self._used.update(sent)
            if not (self._side.is_separate or self._is_flat):  # or see Note [Side streams]
                sent.clear()
        carrier = route.everyone
        if self._has_two_hops:
            yield from self._reduce_in_replica(wholes, dtype)
            sent.clear()
            if not cross_replicas:
                return
            carrier, dtype = route.replicas, self._wide_dtype
            wholes, self._partial = self._partial, []
        self._open()
        pieces, replicas = self._totals, route.replicas
        if replicas.size > 1:
            pieces = [total.view(replicas.size, -1)[replicas.index] for total in pieces]
        blank, self._blank = self._blank, False
        scatter = self._scatter(carrier, dtype, blank=blank)
        scatter.scale, scatter.accepted = scale, accepted and functools.cache(accepted)
        scatter.peers = self._peers
        if exact and route.shards.size > 1:
            scatter.replicas = replicas.size
        yield from scatter.run(self._loads(scatter, wholes, pieces))
        if scatter.accepted and route.everyone.index >= scatter.accepted():
            for state, gradient in sent.items():
                self._keep(state, gradient)
        else:
            self._used.update(sent)
        sent.clear()
        if replicas.size > 1:
            yield from self._share(pieces)

    def open_rows(self, states: list[ParamState]) -> tuple[list[Tensor], bool]:
        """This rank's rows of these parameters' totals, to add onto. All ranks call this.

        Also whether they are uninitialized, in which case the caller must fill them.
        """
        self._settle()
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

        One that no rank used keeps `None`, so that the optimizer leaves it alone. The caller turns
        overrides off.
        """
        self._settle()
        reached = [state for state in self._trained if next(used)]
        if not self._published:
            used_now = set(reached)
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
        if gradient.dtype != self._narrow_dtype != self._wide_dtype:
            self.needs_wide = True

    def _scatter(self, carrier: Transport, dtype: torch.dtype, *, blank: bool) -> Scatter:
        ordered = self._config.settings.exact or dtype != self._wide_dtype
        self._unsettled = True
        return Scatter(carrier, self._config.pool, self._side, dtype, ordered, blank)

    def _loads(self, scatter: Scatter, wholes: list[Tensor], totals: list[Tensor]) -> list[Load]:
        """It empties `wholes`, so that only the transfer keeps them alive."""
        # A reduce-scatter of autograd's own tensor needs no buffer, and packing has made one.
        summed = scatter.carrier.receives_sums and not scatter.ordered
        buffered = not summed or scatter.dtype != self._all[0].compute_dtype
        loads = [
            Load(whole, total, each.format, buffered and len(each.states) == 1 and not each.format)
            for whole, total, each in zip(wholes, totals, self._segments, strict=True)
        ]
        wholes.clear()
        return loads

    def _reduce_in_replica(self, wholes: list[Tensor], dtype: torch.dtype) -> Reduction:
        if blank := not self._partial:
            kind, take = (self._all[0].dtype, self._config.device), self._config.pool.take
            with self._side.fork():
                self._partial = [take(segment.length, *kind) for segment in self._segments]
        scatter = self._scatter(self._route.shards, dtype, blank=blank)
        return scatter.run(self._loads(scatter, wholes, self._partial))

    def _share(self, pieces: list[Tensor]) -> Reduction:
        """Give each replica the pieces that the others own, through the device if offloaded."""
        device, wholes = self._config.device, self._totals
        with self._side.fork():
            if self._config.offloads:
                wholes = [torch.empty_like(total, device=device) for total in wholes]
                pieces = [piece.to(device, non_blocking=True) for piece in pieces]
            handle = self._route.replicas.gather(wholes, pieces)
        yield
        handle.wait()
        if self._config.offloads:
            with self._side.fork():
                for total, whole in zip(self._totals, wholes, strict=True):
                    total.copy_(whole, non_blocking=True)

    def _settle(self) -> None:
        """Wait for the sums, before anything but a reduction touches the totals."""
        if self._unsettled:
            self._unsettled = False
            self._side.join()
            if self._config.offloads:
                streams.synchronize(self._config.device)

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
