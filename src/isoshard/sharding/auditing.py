"""`forward_backward(audit=True)`: finding a rank that computes wrong gradients.

Note [Audits]: before the step, each rank computes the first item of the next data-parallel rank,
keeps a digest of the gradients, drops them, and undoes whatever else that changed. The step then
records a digest of each rank's own first item, so every item of that round has two. If two differ,
more ranks repeat the round, and a digest that two ranks have reached is taken for the right one.
In that round experts are gathered, or the same owners would compute them whoever has the item.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isoshard.parallel import isolation
from isoshard.parallel.pipeline import pipeline_of
from isoshard.parallel.pipeline.passes import accumulators
from isoshard.parallel.pipeline.state import carried_by
from isoshard.parallel.snapshot import GENERATORS, STATE, Snapshot
from isoshard.runtime import internals, marks
from isoshard.runtime.absent import Absent
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import AuditError, name_ranks
from isoshard.runtime.seeding import generator_states, restore_generators
from isoshard.sharding import loop
from isoshard.sharding.access import as_parameter
from isoshard.sharding.core.audited import AuditedRound
from isoshard.sharding.meeting import together
from isoshard.sharding.module.engine import Engine
from isoshard.sharding.module.managed import managed_param, state_of
from isoshard.tensor import ShardedTensor
from isoshard.transport import Group

_CALL = "forward_backward(audit=True)"
_LARGEST = 1 << 22  # elements. A larger tensor that `loss_fn` encloses is taken for a dataset.


class _Opinion(NamedTuple):
    """One rank's digest of an item."""

    rank: int
    peers: int  # the first of the ranks that hold the same layers and tokens, for other items
    item: int
    digest: int


class Auditor:
    """One step's. See Note [Audits]."""

    @never_compiled
    def __init__(self, model: nn.Module, items: list[Any], loss_fn: Any) -> None:
        self._model, self._items, self._loss_fn = model, items, loss_fn
        self._rank, engines = marks.this_rank(), loop.recovered_engines(model)
        self._peers: tuple[int, ...] = (self._rank,)
        if engines:
            self._peers = loop.widest_of(engines).config.topology.batch_ranks
        self._params = [as_parameter(param) for param in model.parameters()]
        self._group = together(_CALL, self._params) or Group.alone()
        with self._group.agreed():
            _check(model, engines)
        self._opinions: list[_Opinion] = []
        self._unwatch = contextlib.ExitStack()
        self._save_state()

    def step(self, run: Callable[[list[Any]], list[Any]]) -> list[Any]:
        """`run` computes a global batch's gradients, and returns its results."""
        self._repeat(run, AuditedRound(shift=1))
        with self._auditing(own := AuditedRound(shift=0)):
            results = run(self._items)
        if not _disputes(self._group.gather(self._opinions)):
            return results
        for leaf in (*self._params, *own.reached):
            leaf.grad = None
        self._restore()
        for shift in (2, 3):
            self._repeat(run, AuditedRound(shift))
        raise _verdict(_disputes(self._group.gather(self._opinions)))

    @never_compiled
    def watch(self, loss: Tensor) -> None:
        """Cover the leaves behind `loss` too, which may lie outside the model."""
        self._watch((node.variable, "") for node in accumulators([loss.grad_fn]))

    def _repeat(self, run: Callable[[list[Any]], Any], audited: AuditedRound) -> None:
        try:
            self._borrow_generators(audited.shift)
            with self._auditing(audited):
                run(self._items[: len(self._peers)])
        finally:
            self._restore()

    @never_compiled
    def _borrow_generators(self, shift: int) -> None:
        """Draw the numbers that the item's own rank will, from the user's generators too."""
        snapshot = self._snapshot
        paths = [path for path, each in snapshot.objects.items() if isinstance(each, GENERATORS)]
        mine = self._generators, {(path, STATE): snapshot.contents[path][STATE] for path in paths}
        lender = self._peers[(self._peers.index(self._rank) + shift) % len(self._peers)]
        default, users = self._group.gather(mine)[self._group.ranks.index(lender)]
        snapshot.apply(users)
        if not pipeline_of(self._model):  # which draws its seed from the first rank's
            restore_generators(default)

    @contextlib.contextmanager
    def _auditing(self, audited: AuditedRound) -> Iterator[None]:
        with audited.opened(), self._unwatch:
            self._watch((_leaf_of(param), name) for name, param in self._model.named_parameters())
            yield
        if audited.item is not None:
            digest = int(audited.digest.result())
            self._opinions.append(_Opinion(self._rank, self._peers[0], audited.item, digest))

    @never_compiled
    def _watch(self, leaves: Iterable[tuple[Tensor, str]]) -> None:
        """Do for ordinary leaves what the engine does for its own."""
        audited = AuditedRound.open
        assert audited is not None
        for leaf, name in leaves:
            if managed_param(leaf) or leaf in audited.reached or not leaf.requires_grad:
                continue
            audited.reached.add(leaf)
            if not isinstance(leaf, Absent):
                hook = functools.partial(audited.add, name)
                self._unwatch.callback(leaf.register_hook(hook).remove)
            if audited.shift:
                self._unwatch.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None

    def _save_state(self) -> None:
        """What passes may change: generators, the items, and what the model and `loss_fn` hold."""
        modules, self._generators = dict(self._model.named_modules()), generator_states()
        # transformers adds hooks in a model's first call, and notes that in an attribute.
        hooks = {("hooks", name): internals.forward_hooks(each) for name, each in modules.items()}
        items = {("item", index): item for index, item in enumerate(self._items)}
        self._snapshot = Snapshot(modules | hooks | items | (carried := carried_by(self._loss_fn)))
        tensors = set(self._model.buffers())
        for path, tensor in self._snapshot.tensors().items():
            if path[0] not in carried or tensor.numel() <= _LARGEST:
                tensors.add(tensor)
        self._copies = {t: t.clone() for t in tensors if type(t) is Tensor and not t.requires_grad}

    @never_compiled
    def _restore(self) -> None:
        restore_generators(self._generators)
        self._snapshot.restore()
        for tensor, copy in self._copies.items():
            isolation.rewrite(tensor, copy)


def _leaf_of(param: Tensor) -> Tensor:
    """An unsharded slice is differentiated through its local tensor."""
    return marks.local(param) if type(param) is ShardedTensor else param


def _check(model: nn.Module, engines: list[Engine]) -> None:
    if not torch.is_grad_enabled():
        raise ValueError(f"{_CALL} compares gradients. Leave `audit` out under torch.no_grad().")
    buckets = (bucket for engine in engines for bucket in engine.buckets)
    if any(bucket.dispatcher and not bucket.config.settings.exact for bucket in buckets):
        raise ValueError(
            f"{_CALL} gathers the experts for one round, which would change the step's bits. Under "
            "expert parallelism, pass exact=True."
        )
    for name, param in model.named_parameters():
        state = state_of(param)
        if state.after_hooks if state else internals.accumulation_hooks(_leaf_of(param)):
            raise ValueError(
                f"{_CALL} has its verdict only after the post-accumulate hook of `{name}` has "
                "seen the gradient. Do the hook's work after forward_backward."
            )


def _disputes(gathered: list[list[_Opinion]]) -> list[list[_Opinion]]:
    """The opinions on each item that has more than one digest."""
    by_item: dict[tuple[int, int], list[_Opinion]] = defaultdict(list)
    for opinions in gathered:
        for opinion in opinions:
            by_item[opinion.peers, opinion.item].append(opinion)
    return [each for each in by_item.values() if len({opinion.digest for opinion in each}) > 1]


def _verdict(disputes: list[list[_Opinion]]) -> AuditError:
    suspects: set[int] = set()
    for opinions in disputes:
        reached_by: dict[int, set[int]] = defaultdict(set)
        for opinion in opinions:
            reached_by[opinion.digest].add(opinion.rank)
        confirmed = [digest for digest, ranks in reached_by.items() if len(ranks) > 1]
        if len(confirmed) == 1:
            suspects.update(each.rank for each in opinions if each.digest != confirmed[0])
    if suspects:
        finding = f"{name_ranks(suspects)} computed other gradients than the rest"
        remedy = "Suspect the hardware there."
    else:
        ranks = {opinion.rank for opinions in disputes for opinion in opinions}
        finding = f"one micro-batch gave different gradients on {name_ranks(ranks)}"
        remedy = (
            "No two ranks agree, so none can be blamed. Besides faulty hardware, the cause may be "
            "kernels that are not deterministic, or state that differs between ranks."
        )
    message = f"The audit failed: {finding}. All gradients have been cleared. {remedy}"
    return AuditError(message, sorted(suspects))
