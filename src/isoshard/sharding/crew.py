"""Carries out the turns that the ranks agree on.

Note [Not yet]: under `exact`, a rank must not add its gradient before a lower rank that will have
one later. So each rank answers a reduction's turn with *here*, *skipped* or *not yet*. Ranks from
the first *not yet* on keep their gradients, and send them with a later turn. The answer travels
beside the data, so nobody waits for it.
"""

import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from isoshard.runtime import internals
from isoshard.runtime.errors import ExactnessWarning
from isoshard.sharding.bucket import Bucket
from isoshard.sharding.gradients import Reduction
from isoshard.sharding.schedule import Direction, Turn
from isoshard.sharding.slot import Slot
from isoshard.transport import Group


@dataclass
class Round:
    """One micro-batch a rank: an item of `microbatches`, or else one backward pass."""

    in_block: bool = False
    last: bool = True
    over: bool = False  # this rank has nothing more to add
    models: set[int] = field(default_factory=set)  # those that its running backward pass reaches
    running: bool = False  # it is in a backward pass
    ran: set[int] = field(default_factory=set)  # buckets that a forward pass may have used
    sent: set[int] = field(default_factory=set)
    skipped: set[int] = field(default_factory=set)
    returned: set[int] = field(default_factory=set)
    seen: set[Slot] = field(default_factory=set)


class Crew:
    def __init__(self, group: Group) -> None:
        self.round = Round()
        self.flushing = False  # send even what `no_sync` holds back
        self.forward_made_gradients = False
        self.changed = False
        self.reached: list[Slot] = []  # slots whose `.grad` changed, for the user's hooks
        self.alive: list[Bucket] = []  # kept from the collector while peers may ask for them
        self._group = group
        self._buckets: weakref.WeakValueDictionary[int, Bucket] = weakref.WeakValueDictionary()
        self._numbers: list[int] = []
        self._next_number = 0
        self._counted = 0
        self._reductions: dict[int, Reduction] = {}
        self._warned: set[str] = set()

    def enrol(self, make: Callable[[int], Bucket]) -> Bucket:
        """Make a bucket. Its number, and those of its slots after it, are equal on all ranks."""
        bucket = self._buckets[self._next_number] = make(self._next_number)
        self._numbers.append(bucket.number)
        self._next_number += 1 + len(bucket.slots)
        self.changed = True
        return bucket

    def buckets(self) -> list[Bucket]:
        return list(self._buckets.values())

    def defers(self, bucket: Bucket) -> bool:
        """Whether whole gradients pile up on this rank, to be sent later."""
        if self.flushing or bucket.context.settings.exact:
            return False
        return not bucket.context.controls.sync or not (
            self.round.last or bucket.stage.frees_gradients
        )

    def warn_inexact(self, condition: str, message: str) -> None:
        if condition not in self._warned:
            self._warned.add(condition)
            ending = "Results are right, but their last bits may depend on the layout."
            warnings.warn(f"exact=True: {message} {ending}", ExactnessWarning, stacklevel=2)

    # What the Team calls.

    def start(self, turn: Turn) -> bool:
        if (bucket := self._buckets.get(turn.bucket)) is None:
            raise RuntimeError("Other ranks are using a model that this rank has deleted.")
        if turn.gather:
            bucket.start_gather()
            return False
        with internals.profiled(f"reduce {bucket.name}"):
            if bucket.number in self._reductions:
                self.drain()
            self._advance()
            return self._reduce(bucket)

    def discard(self, turn: Turn) -> None:
        self._buckets[turn.bucket].arrivals.popleft().handle.wait()

    def drain(self) -> None:
        while self._reductions:
            self._advance()

    def prefetches(self, turn: Turn, direction: Direction) -> Collection[int]:
        asked = self._buckets[turn.bucket].context.controls.prefetch.get(direction, ())
        return [b.number for reference in asked if (engine := reference()) for b in engine.buckets]

    def leftover(self, direction: Direction) -> int | None:
        if direction is Direction.FORWARD and not self.forward_made_gradients:
            return None  # what `no_sync` kept goes with the next backward pass
        for bucket in reversed(self.alive):
            waits = bucket.number in self.round.returned and self.round.in_block
            if (self._ready(bucket) and not waits) or self._owes_replicas(bucket):
                return bucket.number
        return None

    def is_holding(self) -> bool:
        return any(b.gradients.has_pending or b.gradients.has_partial for b in self.alive)

    def used(self) -> list[bool]:
        return [flag for b in self.alive if b.gradients.is_open for flag in b.gradients.used()]

    def publish(self, used: Sequence[bool]) -> None:
        flags, self.forward_made_gradients = iter(used), False
        with internals.without_overrides():
            for bucket in self.alive:
                if bucket.gradients.is_open:
                    self.reached += bucket.gradients.publish(flags)

    def has_changed(self) -> bool:
        self.alive = self.buckets()
        return self.changed or len(self.alive) != self._counted

    def flags(self) -> NDArray[np.uint8]:
        flags = np.zeros(self._next_number + 1, np.uint8)
        flags[self._numbers] = True  # deleted, unless it is found below
        for bucket in self.alive:
            trained = [slot.trainable or slot.pending is not None for slot in bucket.slots]
            flags[bucket.number : bucket.number + 1 + len(trained)] = [False, *trained]
        return flags

    def adopt(self, flags: NDArray[np.uint8]) -> None:
        self.changed, self._counted = False, len(self.alive)
        for bucket in self.alive:
            bucket.gradients.plan(flags[bucket.number + 1 :][: len(bucket.slots)].tolist())

    def _advance(self) -> None:
        """Take each reduction in flight through its next transfer."""
        for number, reduction in list(self._reductions.items()):
            if next(reduction, self) is self:
                del self._reductions[number]

    def _reduce(self, bucket: Bucket) -> bool:
        context, send = bucket.context, self._ready(bucket)
        sends = send or self._owes_replicas(bucket)
        everyone = len(self._group.ranks)
        if self.round.in_block or context.settings.reduce == "sum":
            divisor: float = context.context_size  # context ranks share one loss
        else:
            divisor = context.controls.divide_factor or everyone
        reduction = bucket.gradients.reduce(
            send=send,
            scale=1 / divisor,
            cross_replicas=self.flushing or context.controls.all_reduce,
            accepted=self._answer(bucket, send) if context.settings.exact else lambda: everyone,
        )
        if send:
            self.round.sent.add(bucket.number)
        next(reduction)
        self._reductions[bucket.number] = reduction
        return sends

    def _answer(self, bucket: Bucket, here: bool) -> Callable[[], int]:
        """Say whether this rank's gradient is still to come. See Note [Not yet]."""
        now, number = self.round, bucket.number
        if here or now.over or (number in now.sent and not bucket.gradients.has_pending):
            not_yet = False
        elif bucket.gradients.awaited or (now.running and number in now.ran):
            not_yet = True
        else:
            not_yet = now.in_block and bucket.context.number not in now.models
        if not (here or not_yet or number in now.sent):
            now.skipped.add(number)
        ranks, index = len(self._group.ranks), self._group.index
        answers = self._group.start_maximum(np.array([(ranks - index) * not_yet], np.int64))

        def accepted() -> int:
            count = ranks - int(answers()[0])
            if here and index >= count:
                now.returned.add(number)
            return count

        return accepted

    def _ready(self, bucket: Bucket) -> bool:
        gradients = bucket.gradients
        return gradients.has_pending and not gradients.awaited and not self.defers(bucket)

    def _owes_replicas(self, bucket: Bucket) -> bool:
        controls = bucket.context.controls
        allowed = self.flushing or (controls.sync and controls.all_reduce)
        return bucket.gradients.has_partial and allowed
