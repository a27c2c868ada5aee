"""Carries out the turns that the scheduler orders, and decides when gradients are sent.

Note [Not yet]: under `exact`, a rank must not add its gradient before a lower rank that will have
one later. So at a reduction's turn each rank says whether its gradient is *not yet* there. Ranks
from the first such one on keep their gradients, and send them with a later turn. The answers
travel beside the data, so nobody waits for them. A steady pass has none: see Note [Steady passes].
"""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from isoshard.runtime import internals
from isoshard.runtime.errors import ExactnessWarning
from isoshard.sharding.core.audited import AuditedRound
from isoshard.sharding.core.bucket import Bucket
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.registry import Registry
from isoshard.sharding.core.scatter import Reduction
from isoshard.sharding.core.schedule import Direction, Transfer, Turn
from isoshard.transport import Group


@dataclass
class _Round:
    """One micro-batch a rank: an item of `microbatches`, or else one backward pass."""

    # Inside `microbatches`, how many of the ranks compute each item. None outside.
    ranks_per_item: int | None = None
    last: bool = True  # of its block
    over: bool = False  # this rank has no more gradients to add
    in_backward: bool = False
    engines: set[int] = field(default_factory=set)  # that the running backward pass reaches
    params: set[ParamState] = field(default_factory=set)  # that have had a gradient
    # Numbers of buckets:
    used: set[int] = field(default_factory=set)  # by a forward pass
    sent: set[int] = field(default_factory=set)
    skipped: set[int] = field(default_factory=set)  # this rank said that no gradient would come
    returned: set[int] = field(default_factory=set)  # sent too early, and kept for a later turn


def reduction_of(bucket: Bucket) -> Turn:
    """The turn that can carry the bucket's pending gradients."""
    wide = bucket.gradients.needs_wide
    return Turn(bucket.number, Transfer.REDUCE_WIDE if wide else Transfer.REDUCE)


class Executor:
    def __init__(self, group: Group, registry: Registry) -> None:
        self._group = group
        self._registry = registry
        self.steady = self.in_order = False
        self._round = _Round()
        self._flushing = False  # send even what `no_sync` holds back
        self._gradients_in_forward = False
        self._published: list[ParamState] = []  # whose `.grad` changed, for the user's hooks
        self._reductions: dict[int, Reduction] = {}
        self._warned: set[str] = set()

    def warn_inexact(self, condition: str, message: str) -> None:
        if condition not in self._warned:
            self._warned.add(condition)
            ending = "Results are right, but their last bits may depend on the layout."
            warnings.warn(f"exact=True: {message} {ending}", ExactnessWarning, stacklevel=2)

    # What the session calls.

    def begin_round(self, ranks_per_item: int | None = None, *, last: bool = True) -> None:
        self._round = _Round(ranks_per_item, last)

    def end_round(self) -> None:
        self._round.over = True

    @property
    def is_idle(self) -> bool:
        return self._round.over

    def record_use(self, buckets: Iterable[Bucket]) -> None:
        self._round.used.update(bucket.number for bucket in buckets)

    def expect_gradients(self) -> tuple[object, int]:
        """Note which parameters the backward pass will reach.

        Returns what decides its turns, and a digest of those parameters.
        """
        reached = []
        for bucket in self._registry.buckets():
            bucket.notice_updates()
            self._registry.notice_freezing(bucket.states)
            trained = [state for state in bucket.states if state.trainable]
            bucket.gradients.awaited = {s for s in trained if internals.will_run(s.accumulator)}
            if bucket.gradients.awaited:
                reached.append(bucket)
        self._round.engines = {bucket.config.number for bucket in reached}
        turns = sorted({(bucket.config.number, self._defers(bucket)) for bucket in reached})
        awaited = hash(tuple(frozenset(bucket.gradients.awaited) for bucket in reached))
        return (turns, AuditedRound.current_shift() > 0), awaited

    def begin_backward(self) -> None:
        self._round.in_backward = True

    def stop_expecting(self) -> None:
        self._round.in_backward = False
        for bucket in self._registry.buckets():
            bucket.gradients.awaited = set()

    def end_backward(self) -> None:
        self._round.engines = set()
        if self._round.ranks_per_item is None:
            self.begin_round()

    def add_gradient(
        self, state: ParamState, bucket: Bucket, gradient: Tensor, ranks_per_item: int | None
    ) -> bool:
        """Take a gradient from autograd, and say whether the bucket has all that will come."""
        gradients, now = bucket.gradients, self._round
        if audited := AuditedRound.open:
            audited.add(f"{bucket.config.number} {state.name}", gradient)
        # An item's gradient in a round that is not the block's. See Note [Scale].
        if ranks_per_item and not now.ranks_per_item and bucket.config.divisor != ranks_per_item:
            gradient = gradient * (bucket.config.divisor / ranks_per_item)
            if bucket.config.settings.exact:
                why = "after `microbatches`, or on other ranks than the model passed to it."
                self.warn_inexact("outside", f"`{state.name}` got a gradient {why}")
        if bucket.config.settings.exact:
            if state in now.params:
                self.warn_inexact("twice", f"`{state.name}` got two gradients in one micro-batch.")
            elif bucket.number in now.skipped:
                self.warn_inexact("late", f"`{state.name}` got its gradient after other ranks'.")
        expected = gradients.add(state, None if AuditedRound.current_shift() else gradient)
        now.params.add(state)
        if not now.in_backward:
            self._gradients_in_forward = True
            return False
        if not expected:  # from a reentrant checkpoint, whose graph was hidden: more may follow
            gradients.awaited = {s for s in bucket.states if s.trainable and s not in now.params}
            self.in_order = False  # no signature shows what it holds
        return not gradients.awaited

    def is_ready(self, bucket: Bucket) -> bool:
        """Whether this rank would send the bucket's gradients in a reduction that started now."""
        gradients = bucket.gradients
        return bool(gradients.pending) and not gradients.awaited and not self._defers(bucket)

    def has_gradient(self, state: ParamState, bucket: Bucket) -> bool:
        """Whether the open block has made a gradient for this parameter."""
        places = self._round.params, self._published, bucket.gradients.pending
        return any(state in place for place in places)

    def take_published(self) -> list[ParamState]:
        published, self._published = self._published, []
        return published

    @contextlib.contextmanager
    def flushing(self, everything: bool) -> Iterator[None]:
        self._round.returned.clear()
        self._flushing = everything
        try:
            yield
        finally:
            self._flushing = False

    # What the scheduler calls.

    def start(self, turn: Turn) -> bool:
        bucket = self._registry[turn.bucket]
        if turn.transfer is Transfer.GATHER:
            bucket.start_gather()
            return False
        if turn.transfer is Transfer.DISPATCH:
            with internals.profiled(f"dispatch {bucket.name}"):
                return self._dispatch(bucket)
        with internals.profiled(f"reduce {bucket.name}"):
            if bucket.number in self._reductions:
                self.drain()
            self._advance()
            return self._reduce(bucket, wide=turn.transfer is Transfer.REDUCE_WIDE)

    def discard(self, turn: Turn) -> None:
        self._registry[turn.bucket].discard_gather()

    def drain(self) -> None:
        while self._reductions:
            self._advance()

    def prefetches(self, turn: Turn, direction: Direction) -> Collection[int]:
        asked = self._registry[turn.bucket].config.controls.prefetch.get(direction, ())
        return [b.number for reference in asked if (engine := reference()) for b in engine.buckets]

    def leftover(self, direction: Direction) -> Turn | None:
        if direction is Direction.FORWARD and not self._gradients_in_forward:
            return None  # what `no_sync` kept goes with the next backward pass
        for bucket in reversed(self._registry.active):
            waits = bucket.number in self._round.returned and self._round.ranks_per_item
            if (self.is_ready(bucket) and not waits) or self._owes_replicas(bucket):
                return reduction_of(bucket)
        return None

    def is_holding(self) -> bool:
        return any(b.gradients.pending or b.gradients.has_partial for b in self._registry.active)

    def used(self) -> list[bool]:
        buckets = self._registry.active
        return [flag for b in buckets if b.gradients.is_open for flag in b.gradients.used()]

    def finish(self, used: Sequence[bool]) -> None:
        flags, self._gradients_in_forward = iter(used), False
        with internals.without_overrides():
            for bucket in self._registry.active:
                bucket.wait_for_uploads()
                if bucket.gradients.is_open:
                    self._published += bucket.gradients.publish(flags)
        if audited := AuditedRound.open:
            audited.reached.update(state.param for state in self._published)

    def _dispatch(self, bucket: Bucket) -> bool:
        assert bucket.dispatcher is not None
        if bucket.number in self._reductions:
            self.drain()
        asked, differentiated = bucket.dispatcher.take_turn()
        if differentiated:
            if bucket.config.settings.exact and bucket.states[0] in self._round.params:
                self.warn_inexact("twice", f"`{bucket.name}` got its gradients at several times.")
            self._round.params.update(bucket.states)
        return asked

    def _advance(self) -> None:
        """Take each reduction in flight through its next transfer."""
        for number, reduction in list(self._reductions.items()):
            if next(reduction, self) is self:
                del self._reductions[number]

    def _reduce(self, bucket: Bucket, *, wide: bool) -> bool:
        config, ready = bucket.config, self.is_ready(bucket)
        if self.steady and config.settings.exact and bucket.gradients.awaited:
            # Their nodes have run. Autograd calls no hook for a gradient that turns out to be None.
            ready = bool(bucket.gradients.pending)
            self.in_order = False
            self._round.skipped.add(bucket.number)
        send = ready and (wide or not bucket.gradients.needs_wide)
        sends = send or self._owes_replicas(bucket)
        reduction = bucket.gradients.reduce(
            send=send,
            wide=wide,
            scale=1 / (self._round.ranks_per_item or config.divisor),
            cross_replicas=self._flushing or config.controls.all_reduce,
            accepted=self._answer(bucket, send) if config.settings.exact else None,
        )
        if send:
            self._round.sent.add(bucket.number)
        next(reduction)
        self._reductions[bucket.number] = reduction
        return sends

    def _answer(self, bucket: Bucket, sending: bool) -> Callable[[], int] | None:
        """Say whether this rank's gradient is still to come. See Note [Not yet]."""
        now, number = self._round, bucket.number
        if sending or now.over or (number in now.sent and not bucket.gradients.pending):
            not_yet = False
        elif bucket.gradients.awaited or (now.in_backward and number in now.used):
            not_yet = True
        else:  # another backward pass of this micro-batch may reach the model
            not_yet = bool(now.ranks_per_item) and bucket.config.number not in now.engines
        self.in_order &= not not_yet
        if not (sending or number in now.sent) and (self.steady or not not_yet):
            now.skipped.add(number)
        if self.steady:
            return None
        size, index = self._group.size, self._group.index
        answers = self._group.start_maximum(np.array([size - index if not_yet else 0], np.int64))

        def accepted() -> int:
            count = size - int(answers()[0])
            if sending and index >= count:
                now.returned.add(number)
            return count

        return accepted

    def _defers(self, bucket: Bucket) -> bool:
        """Whether unsharded gradients pile up on this rank, to be sent later."""
        config = bucket.config
        if self._flushing or config.settings.exact:
            return False
        return not config.controls.sync or not (self._round.last or config.stage.frees_gradients)

    def _owes_replicas(self, bucket: Bucket) -> bool:
        controls = bucket.config.controls
        allowed = self._flushing or (controls.sync and controls.all_reduce)
        return bucket.gradients.has_partial and allowed
