"""Which rank computes which experts, and how their weights and gradients get there and back.

By default a rank computes the experts that its shard holds, and nothing moves. With a smaller
`size`, or for an expert that is a module of its own, the owner fetches the rows that it lacks.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from isoshard.sharding.core.gradients import Gradients
from isoshard.sharding.core.param import ExpertLayer, ParamState
from isoshard.sharding.core.settings import Config
from isoshard.sharding.core.sums import add_each
from isoshard.transport import open_transport

Span = tuple[int, int]


class Ownership:
    """Ranks are indices in the session. Runs of `size` neighbours each divide all the experts."""

    def __init__(self, layer: ExpertLayer, states: list[ParamState], config: Config) -> None:
        self.route, self.config = states[0].route, config
        self._layer, self._states, self.peers = layer, states, layer.peers
        self.index, self._shards = self.route.everyone.index, self.route.shards.size
        self.size = layer.size or self._shards
        self.members = _run_around(self.index, self.size)
        self.replica = _run_around(self.index, self._shards)
        self.in_place = layer.fused and self.size == self._shards
        # Whether an owner adds its weights' gradients straight onto its own shards.
        self.is_local = self.in_place and not (
            self.route.replicas.size > 1 and config.settings.exact
        )
        # Whether each source's rows are a product of their own. A user's module may mix its rows.
        self.apart = config.settings.exact or not layer.fused

    def experts(self, rank: int) -> Span:
        """The experts that `rank` computes."""
        layer, member = self._layer, rank % self.size
        if not layer.fused:
            return 0, int(member == layer.number % self.size)
        if self.in_place:
            return self._states[0].cut.span(member)
        return layer.count * member // self.size, layer.count * (member + 1) // self.size

    def computed(self, rank: int, state: ParamState) -> Span:
        """The rows of a parameter that `rank` computes with."""
        start, stop = self.experts(rank)
        return (start, stop) if self._layer.fused else (0, stop * state.shape[0])

    def overlap(self, owner: int, holder: int, state: ParamState) -> tuple[slice, slice]:
        """The rows that both ranks have, as a slice of the owner's and of the holder's."""
        (a, b), (c, d) = self.computed(owner, state), state.cut.span(holder % self._shards)
        start = max(a, c)
        stop = max(min(b, d), start)
        return slice(start - a, stop - a), slice(start - c, stop - c)

    def empty(self, state: ParamState, rows: int) -> Tensor:
        shape = rows, *state.shape[1:]
        return torch.empty(shape, dtype=state.compute_dtype, device=self.config.device)

    def fetch_weights(self) -> list[Tensor]:
        """The rows that this rank computes with, outside autograd. Collective."""
        me, states = self.index, self._states
        held = []
        for state in states:
            cast = functools.partial(
                state.local.detach().to, self.config.device, state.compute_dtype
            )
            held.append(state.cast_once("rows", cast))
        if self.in_place:
            return held
        weights = [self.empty(state, _length(self.computed(me, state))) for state in states]
        outgoing, incoming = {}, {}
        for peer in self.replica:
            outgoing[peer] = [
                t[self.overlap(peer, me, s)[1]] for t, s in zip(held, states, strict=True)
            ]
            incoming[peer] = [
                t[self.overlap(me, peer, s)[0]] for t, s in zip(weights, states, strict=True)
            ]
        self.route.everyone.exchange(outgoing, incoming).wait()
        return weights

    def delivery(self, states: list[ParamState], gradients: Gradients, scale: float) -> "Delivery":
        totals, blank = gradients.open_rows(states) if states else ([], False)
        return Delivery(self, states, totals, scale, blank=blank)


class Delivery:
    """Adds the gradients of one turn's products onto the totals of the ranks that hold the rows."""

    def __init__(
        self,
        ownership: Ownership,
        states: list[ParamState],
        totals: list[Tensor],
        scale: float,
        *,
        blank: bool,
    ) -> None:
        self._ownership, self._states, self._totals, self._scale = ownership, states, totals, scale
        self._exact, replicas = ownership.config.settings.exact, ownership.route.replicas
        # Under `exact` every replica adds every source's gradient itself, to keep their order.
        self._sums = totals
        self._among = [replicas] if replicas.size > 1 and not self._exact else []
        if ownership.peers[1:]:
            device = ownership.config.device
            self._among.append(open_transport("auto", ownership.peers, device, "parallel"))
        if self._among:
            device = ownership.config.device
            self._sums = [torch.zeros(t.shape, dtype=t.dtype, device=device) for t in totals]
        self.is_local = ownership.is_local
        self._products: list[list[Tensor]] = []
        # The totals' rows from here on are uninitialized. Writing them saves a pass over memory.
        self._blank_from = 0 if blank else None
        if not self.is_local or self._sums is not totals:
            self.zero_the_rest()

    def zero_the_rest(self) -> None:
        """Initialize the rows that no product has reached."""
        if self._blank_from is not None:
            for total in self._totals:
                total[self._blank_from :].zero_()
        self._blank_from = None

    def add(self, gradients: list[Tensor | None], experts: slice = slice(0, None)) -> None:
        """Take one product's gradients. None stands for zeros.

        If `is_local`, they may be those of only a few `experts`, which come in order.
        """
        if self.is_local:
            blank = self._blank_from == experts.start
            for total, gradient in zip(self._sums, gradients, strict=True):
                _add(total[experts], gradient, self._scale, blank=blank)
            if blank:
                self._blank_from = experts.stop
            return
        own, product = self._ownership, []
        for state, gradient in zip(self._states, gradients, strict=True):
            rows = _length(own.computed(own.index, state))
            product.append(own.empty(state, rows).zero_() if gradient is None else gradient)
        self._products.append(product)

    def finish(self, products: int) -> None:
        """Collective. Each owner has called `add` `products` times."""
        if self._states and not self.is_local:
            for total, term in self._exchange(products):
                total.add_(term.to(total.device), alpha=self._scale)
        if self._sums is not self._totals:
            for total, partial in zip(self._totals, self._sums, strict=True):
                for transport in self._among:
                    transport.all_reduce(partial.view(-1)).wait()
                total.add_(partial.to(total.device))

    def _exchange(self, products: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each received gradient, with the rows that it is for, in the order of the sources."""
        own, me = self._ownership, self._ownership.index
        peers = range(own.route.everyone.size) if self._exact else own.replica
        outgoing, places = {}, {}
        for peer in peers:
            outgoing[peer] = [
                gradient[rows]
                for product in self._products
                for gradient, state in zip(product, self._states, strict=True)
                if (rows := own.overlap(me, peer, state)[0]).stop > rows.start
            ]
            places[peer] = [
                (total[rows], own.empty(state, rows.stop - rows.start))
                for _ in range(products)
                for total, state in zip(self._sums, self._states, strict=True)
                if (rows := own.overlap(peer, me, state)[1]).stop > rows.start
            ]
        incoming = {peer: [term for _, term in pairs] for peer, pairs in places.items()}
        own.route.everyone.exchange(outgoing, incoming).wait()
        return (pair for pairs in places.values() for pair in pairs)


def _add(total: Tensor, term: Tensor | None, scale: float, *, blank: bool) -> None:
    if term is not None:
        add_each(total, [term.to(total.device)], scale, blank)
    elif blank:
        total.zero_()


def _run_around(index: int, length: int) -> range:
    return range(index - index % length, index - index % length + length)


def _length(span: Span) -> int:
    return span[1] - span[0]
