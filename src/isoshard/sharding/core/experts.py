"""Expert parallelism: sending tokens to the ranks that compute their experts.

A dispatch is a turn, so every rank serves its experts, whether or not it has tokens of its own.

Note [Stateless owners]: an owner keeps nothing between turns. In backward, a source sends its
tokens again with their outputs' gradients, and the owner recomputes. So no rank holds activations
for another's graph, which that rank may drop, retain or recompute at any time.

Under `exact` an owner runs each source's tokens as a product of their own, and the weights'
gradients are added in the order of the sources, as one process adds micro-batches.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.runtime import internals
from isoshard.sharding.core.gradients import Gradients
from isoshard.sharding.core.ownership import Delivery, Ownership
from isoshard.sharding.core.param import ExpertLayer, ParamState
from isoshard.sharding.core.settings import Config

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ABSENT = -(1 << 62)
# On the host, backward runs a few experts at a time, since large tensors get fresh, slow pages.
_HOST_GRADIENT_BYTES = 16 << 20
# A product that overlaps a transfer reads the weights once more. That pays only if the transfer is
# long: we take a link to be this many times slower than memory.
_LINK_SLOWNESS = 16


class Kind(NamedTuple):
    """What requests must have in common to be served together. Dtypes are indices in `DTYPES`."""

    width: int
    dtype: int
    autocast: int  # -1 if it is off
    differentiating: int
    # Only in backward:
    output_width: int = 0
    output_dtype: int = 0
    needs: int = 0  # a bit for each weight that gets a gradient
    ranks_per_item: int = 0  # 0 if the gradient is not an item's


@dataclass
class Request:
    kind: Kind
    rows: Tensor  # the tokens, sorted by expert
    counts: list[int]  # of each expert's rows
    gradient: Tensor | None = None  # of the output
    result: Tensor | Exception | None = None  # the output, or the gradient of `rows`


class Dispatcher:
    """One layer of experts on this rank."""

    def __init__(
        self, layer: ExpertLayer, states: list[ParamState], gradients: Gradients, config: Config
    ) -> None:
        self.request: Request | None = None  # for the next turn
        self._layer, self._states, self._gradients = layer, states, gradients
        self._config = config
        self._transport = states[0].route.everyone
        self._group, self._index = self._transport.group, self._transport.index
        self._ownership = Ownership(layer, states, config)

    def take_turn(self) -> tuple[bool, bool]:
        """Serve all ranks. Say whether this one asked, and whether any weight got a gradient."""
        request, self.request = self.request, None
        kinds = self._agree(None if request is None else request.kind)
        for kind in kinds:
            self._serve(kind, request if request is not None and request.kind == kind else None)
        return request is not None, any(kind.needs for kind in kinds)

    def _agree(self, mine: Kind | None) -> list[Kind]:
        fields = len(Kind._fields)
        record = self._group.highest(
            [*mine, *(-n for n in mine)] if mine else [_ABSENT] * 2 * fields
        )
        if record[0] == _ABSENT:
            return []
        if record[:fields] == [-n for n in record[fields:]]:
            return [Kind(*record[:fields])]
        return sorted(set(filter(None, self._group.gather(mine))))

    def _serve(self, kind: Kind, request: Request | None) -> None:
        members, me = self._ownership.members, self._index
        asked = request or self._empty_request(kind)
        counts = self._exchange_counts(asked.counts)
        lengths = [sum(asked.counts[slice(*self._ownership.experts(m))]) for m in members]
        sent = [asked.rows] if asked.gradient is None else [asked.rows, asked.gradient]
        outgoing = dict(
            zip(members, zip(*(t.split(lengths) for t in sent), strict=True), strict=True)
        )
        weights = self._ownership.fetch_weights()
        inputs = {m: [t.new_empty(sum(counts[m]), t.shape[1]) for t in sent] for m in members}
        del inputs[me]
        own = list(outgoing.pop(me))
        arriving = self._transport.exchange(outgoing, inputs)

        trained = [bool(kind.needs >> index & 1) for index in range(len(weights))]
        states = list(itertools.compress(self._states, trained))
        scale = 1 / (kind.ranks_per_item or self._config.divisor)
        delivery = self._ownership.delivery(states, self._gradients, scale)
        awaited = sum(tensors[0].nbytes for tensors in inputs.values())
        worthwhile = awaited * _LINK_SLOWNESS > sum(weight.nbytes for weight in weights)
        overlap = asked.gradient is None and (worthwhile or self._ownership.apart)
        results: dict[int, Tensor] = {}
        error = None
        try:
            with self._computing(kind):
                for sources in self._batches(overlap=overlap):
                    if sources != [me]:
                        arriving.wait()
                    batch = {m: own if m == me else inputs[m] for m in sources}
                    results |= self._compute(batch, counts, weights, trained, delivery)
        except Exception as raised:  # the sources must hear of it, or they would wait for ever
            error = raised
        delivery.zero_the_rest()
        arriving.wait()

        known = [(t.shape[1], DTYPES.index(t.dtype)) for t in results.values()] or [(0, 0)]
        failed, width, dtype = self._group.highest([error is not None, *known[0]])
        if failed:
            asked.result = self._group.share_error(error)
            return
        asked.result = asked.rows.new_empty(len(asked.rows), width, dtype=DTYPES[dtype])
        places = {m: [t] for m, t in zip(members, asked.result.split(lengths), strict=True)}
        returned = {m: [results.get(m, asked.result[:0])] for m in members}
        self._transport.exchange(returned, places).wait()
        delivery.finish()

    def _empty_request(self, kind: Kind) -> Request:
        def empty(width: int, dtype: int) -> Tensor:
            return torch.empty(0, width, dtype=DTYPES[dtype], device=self._config.device)

        gradient = empty(kind.output_width, kind.output_dtype) if kind.output_width else None
        return Request(kind, empty(kind.width, kind.dtype), [0] * self._layer.count, gradient)

    def _exchange_counts(self, counts: list[int]) -> dict[int, list[int]]:
        """For each source, its numbers of rows for the experts that this rank computes."""
        spans = {m: slice(*self._ownership.experts(m)) for m in self._ownership.members}
        mine = torch.tensor(counts, device="cpu")
        theirs = mine.new_empty(len(spans), len(mine[spans[self._index]]))
        incoming = {m: [row] for m, row in zip(spans, theirs, strict=True)}
        self._transport.exchange({m: [mine[span]] for m, span in spans.items()}, incoming).wait()
        return dict(zip(spans, theirs.tolist(), strict=True))

    def _batches(self, *, overlap: bool) -> list[list[int]]:
        """The sources of each product. To `overlap`, start with our own, while the rest arrive."""
        members, me = list(self._ownership.members), self._index
        start, stop = self._ownership.experts(me)
        apart = self._ownership.apart
        if start == stop:
            return []
        if not overlap:
            return [[m] for m in members] if apart else [members]
        others = [m for m in members if m != me]
        return [[me], *([[m] for m in others] if apart else [others] * bool(others))]

    def _compute(
        self,
        batch: dict[int, list[Tensor]],
        counts: dict[int, list[int]],
        weights: list[Tensor],
        trained: list[bool],
        delivery: Delivery,
    ) -> dict[int, Tensor]:
        """Each source's output or, if its gradient is given, the gradient of its rows."""
        count = step = len(counts[self._index])
        if any(trained) and delivery.is_local and weights[0].is_cpu:
            step = max(_HOST_GRADIENT_BYTES // sum(w[0].nbytes for w in weights), 1)
        if step >= count:
            return self._product(batch, counts, weights, trained, delivery.add)
        edges = {source: [0, *itertools.accumulate(counts[source])] for source in batch}
        results = []
        for start in range(0, count, step):
            stop = min(start + step, count)
            rows = {m: [t[edges[m][start] : edges[m][stop]] for t in batch[m]] for m in batch}
            few = {m: counts[m][start:stop] for m in batch}
            add = functools.partial(delivery.add, experts=slice(start, stop))
            results.append(self._product(rows, few, [w[start:stop] for w in weights], trained, add))
        return {source: torch.cat([each[source] for each in results]) for source in batch}

    def _product(
        self,
        batch: dict[int, list[Tensor]],
        counts: dict[int, list[int]],
        weights: list[Tensor],
        trained: list[bool],
        add: Callable[[list[Tensor | None]], None],
    ) -> dict[int, Tensor]:
        """`_compute`, in one call of the module."""
        rows, *gradient = (torch.cat(parts) for parts in zip(*batch.values(), strict=True))
        rows.requires_grad_(torch.is_grad_enabled())
        weights = [weight.detach().requires_grad_(rows.requires_grad) for weight in weights]
        runs = [counts[source] for source in batch]
        result = self._layer.run(weights, rows, runs, exact=self._config.settings.exact)
        if gradient:
            wanted = [rows, *itertools.compress(weights, trained)]
            with torch.autocast(rows.device.type, enabled=False):
                found, *gradients = torch.autograd.grad(result, wanted, gradient, allow_unused=True)
            result = torch.zeros_like(rows) if found is None else found
            with torch.no_grad():
                add(list(gradients))
        lengths = [sum(counts[source]) for source in batch]
        return dict(zip(batch, result.detach().split(lengths), strict=True))

    @contextlib.contextmanager
    def _computing(self, kind: Kind) -> Iterator[None]:
        """The sources' modes, in place of those that this rank happens to be in."""
        casting = kind.autocast >= 0
        dtype = DTYPES[kind.autocast] if casting else None
        with (
            torch.autocast(self._config.device.type, dtype, casting, cache_enabled=False),
            torch.set_grad_enabled(bool(kind.differentiating)),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
            internals.profiled("experts"),
        ):
            yield
