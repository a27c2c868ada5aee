"""Expert parallelism: sending tokens to the ranks that compute their experts.

A dispatch is a turn, so every rank serves its experts, whether or not it has tokens of its own.

Note [Owners' graphs]: an owner's graph of a forward turn serves several sources, each of which may
drop, retain or recompute its own at any time. So the owner keeps it no longer than its own graph of
that call, or until the layer's next turn if it made no call. Backward uses the graphs if all ranks
have those of one turn. Otherwise the sources send their tokens again, and the owners recompute.

Under `exact` an owner runs each source's tokens as a product of their own, and the weights'
gradients are added in the order of the sources, as one process adds micro-batches.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.runtime import internals
from isoshard.runtime.errors import ConversionError
from isoshard.sharding.core.expert_graph import ExpertGraph
from isoshard.sharding.core.expert_strips import WHOLE, ExpertStrips
from isoshard.sharding.core.gradients import Gradients
from isoshard.sharding.core.ownership import Ownership
from isoshard.sharding.core.param import ExpertLayer, ParamState
from isoshard.sharding.core.settings import Config
from isoshard.transport import Handle
from isoshard.transport.group import BUILTIN_ERRORS

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ABSENT = -(1 << 62)
# On the host, a few experts run at a time, since large gradients get fresh, slow pages.
_HOST_GRADIENT_BYTES = 16 << 20
# A product that overlaps a transfer goes over the weights once more. That pays only if the transfer
# is long: we take a link to be this many times slower than memory.
_LINK_SLOWNESS = 16
_SIGNATURE_UNIT, _SIGNATURE_TOLERANCE = 1e-6, 1e-3


class Kind(NamedTuple):
    """What requests must have in common to be served together. Dtypes are indices in `DTYPES`."""

    width: int
    dtype: int
    autocast: int  # -1 if it is off
    training: int
    differentiating: int
    needs: int = 0  # a bit for each weight that gets a gradient
    keeps: int = 0  # owners keep their graphs: the call is not a checkpoint's first
    strip: int = WHOLE  # which of its source's the tokens are, under context slices
    adapters: int = 0  # which LoRA factors are among the rows: see `parallel/expert_lora.py`
    # Only in backward:
    output_width: int = 0
    output_dtype: int = 0
    ranks_per_item: int = 0  # 0 if the gradient is not an item's


@dataclass
class Served:
    """What an owner computed in a forward turn. See Note [Owners' graphs]."""

    turn: int
    counts: dict[int, list[int]]  # for each source, its numbers of rows for this owner's experts
    graphs: list[ExpertGraph] = field(default_factory=list)


@dataclass
class Request:
    kind: Kind
    counts: list[int]  # of each expert's rows
    tokens: int  # at least as many as one process would give an expert in this call
    rows: Callable[[], Tensor]  # sorted by expert
    gradient: Tensor | None = None  # of the output
    served: Served | None = None  # this rank's: forward sets it, and backward uses it up
    result: Tensor | Exception | None = None  # the output, or the gradient of the rows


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
        self._strips = ExpertStrips(states[0], self._ownership)
        self._turns = itertools.count(1)
        self._unclaimed: Served | None = None  # of the last turn, if this rank made no call in it
        self._signature = 0.0  # of what the module computes here
        self._error: Exception | None = None  # this rank's, in the turn that is being served

    def take_turn(self) -> tuple[bool, bool]:
        """Serve all ranks. Say whether this one asked, and whether any weight got a gradient."""
        request, self.request = self.request, None
        kinds, tokens = self._agree(request)
        for kind in kinds:
            mine = request if request is not None and request.kind == kind else None
            asked = mine or self._empty_request(kind)
            self._unclaimed = None
            weights = self._ownership.fetch_weights()
            if kind.output_width:
                self._backward(asked, weights, tokens)
                continue
            served, outputs = self._forward(asked, weights, tokens)
            self._reply(asked, outputs).wait()
            if kind.keeps and mine is None:
                self._unclaimed = served
            elif kind.keeps:
                asked.served = served
        return request is not None, any(k.needs and k.output_width and k.strip <= 0 for k in kinds)

    def _agree(self, request: Request | None) -> tuple[list[Kind], int]:
        """The kinds of all ranks' requests, and the most tokens in any."""
        fields, mine = len(Kind._fields), request.kind if request else None
        record = [*mine, *(-n for n in mine)] if mine else [_ABSENT] * 2 * fields
        *record, tokens = self._group.highest([*record, request.tokens if request else 0])
        if record[0] == _ABSENT:
            return [], 0
        if record[:fields] == [-n for n in record[fields:]]:
            return [Kind(*record[:fields])], tokens
        return sorted(set(filter(None, self._group.gather(mine)))), tokens

    def _empty_request(self, kind: Kind) -> Request:
        def empty(width: int, dtype: int) -> Tensor:
            return torch.empty(0, width, dtype=DTYPES[dtype], device=self._config.device)

        rows = functools.partial(empty, kind.width, kind.dtype)
        gradient = empty(kind.output_width, kind.output_dtype)
        return Request(kind, [0] * self._layer.count, 0, rows, gradient, self._unclaimed)

    def _forward(
        self, asked: Request, weights: list[Tensor], tokens: int
    ) -> tuple[Served, list[dict[int, Tensor]]]:
        """Bring the rows to their owners, and compute the sources' outputs, in pieces."""
        kind, rows, exact = asked.kind, asked.rows(), self._config.settings.exact
        served = Served(next(self._turns), counts := self._exchange_counts(asked.counts))
        inputs, arriving = self._scatter(rows, asked.counts, counts)
        outputs = []
        with self._sharing_errors(), self._computing(kind):
            tokens = max([tokens, *map(sum, zip(*counts.values(), strict=True))])
            self._signature = self._layer.check(rows, tokens, training=bool(kind.training))
            for sources, experts in self._batches(kind, inputs, weights):
                if sources != [self._index]:
                    arriving.wait()
                graph = ExpertGraph(self._layer, {m: counts[m] for m in sources}, experts)
                how = {"exact": exact, "adapters": kind.adapters}
                outputs.append(graph.forward(inputs, weights, kind.needs, **how))
                if kind.keeps or kind.output_width:
                    served.graphs.append(graph)
        arriving.wait()
        return served, outputs

    def _backward(self, asked: Request, weights: list[Tensor], tokens: int) -> None:
        kind, served, asked.served = asked.kind, asked.served, None
        turn = served.turn if served else 0
        latest, negated_earliest = self._group.highest([turn, -turn])
        if served is None or latest != -negated_earliest:
            del served  # before the new graphs take memory
            served = self._forward(asked, weights, tokens)[0]
        assert asked.gradient is not None
        gradients, arriving = self._scatter(asked.gradient, asked.counts, served.counts)
        states = [state for index, state in enumerate(self._states) if kind.needs >> index & 1]
        scale = self._strips.factor(kind.strip) / (kind.ranks_per_item or self._config.divisor)
        delivery = self._ownership.delivery(states, self._gradients, scale)
        graphs = sorted(served.graphs, key=lambda graph: graph.sources)
        results, early = [], {}

        def deliver(graph: ExpertGraph, own: list[Tensor | None]) -> None:
            if sums := self._strips.complete(kind.strip, graph.sources[0], graph.experts, own):
                delivery.add(sums, graph.experts)

        with self._sharing_errors(), internals.profiled("experts"):
            if self._is_long(kind, gradients, weights):  # start with ours, while the rest arrive
                own = (graph for graph in graphs if graph.sources == [self._index])
                early = {graph: graph.backward(gradients, weights, kind.needs) for graph in own}
            arriving.wait()
            for graph in graphs:
                ready = early.pop(graph, None)
                rows, found = ready or graph.backward(gradients, weights, kind.needs)
                results.append(rows)
                if graph is not graphs[-1]:
                    deliver(graph, found)
                    del ready, found  # before the next are made
        arriving.wait()
        returning = self._reply(asked, results)
        if graphs and isinstance(asked.result, Tensor):  # while the rows' gradients travel
            deliver(graphs[-1], found)
        delivery.zero_the_rest()
        if isinstance(asked.result, Tensor):
            delivery.finish(self._strips.products(kind.strip))
        returning.wait()

    def _exchange_counts(self, counts: list[int]) -> dict[int, list[int]]:
        """For each source, its numbers of rows for the experts that this rank computes."""
        spans = {m: slice(*self._ownership.experts(m)) for m in self._ownership.members}
        mine = torch.tensor(counts, device="cpu")
        theirs = mine.new_empty(len(spans), len(mine[spans[self._index]]))
        incoming = {m: [row] for m, row in zip(spans, theirs, strict=True)}
        self._transport.exchange({m: [mine[span]] for m, span in spans.items()}, incoming).wait()
        return dict(zip(spans, theirs.tolist(), strict=True))

    def _by_owner(self, rows: Tensor, counts: list[int]) -> dict[int, list[Tensor]]:
        members = self._ownership.members
        lengths = [sum(counts[slice(*self._ownership.experts(m))]) for m in members]
        return {m: [part] for m, part in zip(members, rows.split(lengths), strict=True)}

    def _scatter(
        self, rows: Tensor, counts: list[int], theirs: dict[int, list[int]]
    ) -> tuple[dict[int, Tensor], Handle]:
        """Start sending rows to their owners. Each source's are there once the handle is done."""
        outgoing = self._by_owner(rows, counts)
        (own,) = outgoing.pop(self._index)
        inputs = {m: rows.new_empty(sum(theirs[m]), rows.shape[1]) for m in outgoing}
        arriving = self._transport.exchange(outgoing, {m: [t] for m, t in inputs.items()})
        return inputs | {self._index: own}, arriving

    def _reply(self, asked: Request, pieces: list[dict[int, Tensor]]) -> Handle:
        """Start sending each source its result, or else give all an owner's error."""
        error, signature = self._error, round(self._signature / _SIGNATURE_UNIT)
        self._error, self._signature = None, 0.0
        sample = next((piece for each in pieces for piece in each.values()), None)
        form = (0, 0) if sample is None else (sample.shape[1], DTYPES.index(sample.dtype))
        record = error is not None, *form, signature, -signature
        failed, width, dtype, highest, negated_lowest = self._group.highest(record)
        if failed:
            asked.result = self._group.share_error(error, (ConversionError, *BUILTIN_ERRORS))
            return Handle()
        if (highest + negated_lowest) * _SIGNATURE_UNIT > _SIGNATURE_TOLERANCE:
            asked.result = self._layer.refusal("its attributes or buffers differ between ranks")
            return Handle()
        shape = sum(asked.counts), width or asked.kind.width
        asked.result = torch.empty(shape, dtype=DTYPES[dtype], device=self._config.device)
        returned = {}
        for member in self._ownership.members:
            parts = [each[member] for each in pieces if member in each] or [asked.result[:0]]
            returned[member] = parts if len(parts) == 1 else [torch.cat(parts)]
        return self._transport.exchange(returned, self._by_owner(asked.result, asked.counts))

    def _is_long(self, kind: Kind, inputs: dict[int, Tensor], weights: list[Tensor]) -> bool:
        """Whether overlapping this transfer is worth a product of our own rows alone."""
        awaited = sum(rows.nbytes for m, rows in inputs.items() if m != self._index)
        passes = 3 if kind.needs else 1  # a gradient is written, and then added
        return awaited * _LINK_SLOWNESS > passes * sum(weight.nbytes for weight in weights)

    def _batches(
        self, kind: Kind, inputs: dict[int, Tensor], weights: list[Tensor]
    ) -> Iterator[tuple[list[int], slice]]:
        """Each product's sources and experts. Our own rows go first, while the rest arrive."""
        own, me = self._ownership, self._index
        others = [m for m in own.members if m != me]
        batches = [list(own.members)]
        if own.apart:
            batches = [[m] for m in (me, *others)]
        elif others and (own.is_local or not kind.needs) and self._is_long(kind, inputs, weights):
            batches = [[me], others]
        count = step = len(range(*own.experts(me)))
        if count and kind.needs and own.is_local and weights[0].is_cpu:
            step = _HOST_GRADIENT_BYTES // sum(weight[0].nbytes for weight in weights)
        edges = [*range(0, count, max(step, 1)), count]
        return itertools.product(batches, itertools.starmap(slice, itertools.pairwise(edges)))

    @contextlib.contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        """Keep an error for `_reply`. The sources must hear of it, or they would wait for ever."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    @contextlib.contextmanager
    def _computing(self, kind: Kind) -> Iterator[None]:
        """The sources' modes, in place of those that this rank happens to be in."""
        casting = kind.autocast >= 0
        dtype = DTYPES[kind.autocast] if casting else None
        with (
            torch.autocast(self._config.device.type, dtype, casting, cache_enabled=False),
            torch.set_grad_enabled(bool(kind.differentiating)),
            internals.profiled("experts"),
        ):
            yield
