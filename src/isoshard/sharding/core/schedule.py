"""The order of transfers, when ranks may each want different things. No torch, no processes.

Ranks move through *passes* together. In a pass they take *turns*: all ranks join each gather or
reduction, in one order, whether they need it or not.

Note [The schedule is a prediction]: a pass replays the turns that the last similar pass used, with
no agreement in between. A rank that needs a later turn first takes the earlier ones, discarding
what it gathers and sending zero gradients. A rank that needs a turn that is not scheduled takes
all the remaining ones, and then requests it in an agreement. Since every rank finishes the schedule
before it requests a turn or closes the pass, all ranks have launched the same transfers at each
agreement. Nothing depends on timing.

Note [Steady passes]: a rank may give its pass a *signature*, which stands for the order in which it
will need its turns. If every rank's is that of its last pass on this schedule, and then it had each
gradient by its turn, the pass is *steady*. Its reductions need no agreement: see Note [Not yet].

Note [One launch order]: NCCL needs all ranks to launch in one order over all communicators, and a
rank that skips a unit reaches the user's next collective with fewer of our turns behind it. So a
collective that all the ranks join ends a *leg* of the pass: they finish that leg's schedule, as at
the end of a pass, before it is launched. Ranks of a smaller group catch up with the furthest.
"""

import itertools
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from isoshard.runtime.errors import MismatchError, name_ranks

# A turn that no rank used in this many passes leaves the schedule.
PATIENCE = 4
MAX_SCHEDULES = 256
_KEY_BITS = 32
_LAST_BUCKET = _ANY_PASS = 1 << 40


class Direction(IntEnum):
    """Forward passes go first, so that ranks' backward passes fall together."""

    BACKWARD = 1
    FORWARD = 2


class Transfer(IntEnum):
    """Of one bucket's, the highest goes first."""

    REDUCE = 0
    REDUCE_WIDE = 1  # see Note [Narrow gradients]
    DISPATCH = 2  # of tokens to the bucket's experts
    GATHER = 3


class Turn(NamedTuple):
    bucket: int
    transfer: Transfer


class Outcome(NamedTuple):
    failed: bool  # some rank got here through an exception
    holding: bool  # some rank holds gradients that it has not sent


class Agreement(Protocol):
    """The part of `transport.Group` that the scheduler uses."""

    ranks: tuple[int, ...]

    def maximum(self, record: NDArray[Any]) -> NDArray[Any]: ...
    def gather(self, value: str) -> list[str]: ...


class Work(Protocol):
    """What the scheduler asks of `Executor`."""

    steady: bool  # the scheduler sets it for each pass
    in_order: bool  # this rank has had each gradient of the pass by its turn

    def start(self, turn: Turn) -> bool:
        """Start a transfer. True if this rank sent gradients or tokens in it."""

    def discard(self, turn: Turn) -> None:
        """Drop the result of a gather that this rank does not need."""

    def drain(self) -> None:
        """Finish all reductions."""

    def prefetches(self, turn: Turn, direction: Direction) -> Collection[int]:
        """Buckets that the user asked to gather along with this one."""

    def leftover(self, direction: Direction) -> Turn | None:
        """A reduction that should be taken before the pass closes."""

    def is_holding(self) -> bool:
        """Whether this rank has gradients that it has not sent."""

    def used(self) -> list[bool]:
        """For each parameter reduced in this pass, whether this rank contributed."""

    def finish(self, used: Sequence[bool]) -> None:
        """End the pass, given the same flags combined over all ranks."""


class Census(Protocol):
    """What the scheduler asks of `Registry`."""

    def has_changed(self) -> bool:
        """Whether `flags` may differ from last time."""

    def flags(self) -> NDArray[np.uint8]:
        """Which parameters this rank trains, and which models it has deleted."""

    def adopt(self, flags: NDArray[np.uint8]) -> int:
        """Take the same flags, combined over all ranks, and return a digest of the result."""


@dataclass
class _Scheduled:
    turn: Turn
    idle: int = 0
    started: bool = False
    used: bool = False


# Turns, each with the number of successive passes in which no rank used it.
_Leg = list[tuple[Turn, int]]


class _Reply(NamedTuple):
    turn: Turn | None
    paused: bool  # some rank is at the end of a leg, and not of the pass
    irregular: bool  # some rank left a turn or a parameter unused
    outcome: Outcome


@dataclass
class _Pass:
    direction: Direction
    key: tuple[int, int]
    legs: deque[_Leg]  # the predicted ones that have not begun
    entries: list[_Scheduled] = field(default_factory=list)  # of the legs that have
    starts: list[int] = field(default_factory=list)  # of those legs, in `entries`
    signature: object = None
    cursor: int = 0
    mispredicted: bool = False


class Scheduler:
    """One rank's side of the agreement on passes and turns.

    With `uneven`, ranks may run different numbers of passes: a rank that is in another call takes
    the turns of the others' passes while it waits.
    """

    def __init__(self, group: Agreement, work: Work, census: Census) -> None:
        self._group = group
        self._work = work
        self._census = census
        self.in_pass = False
        self.loose = False  # as `uneven`, but only for forward passes
        self.before_forward: Callable[[], None] = lambda: None  # even if it is another rank's
        self._pass: _Pass  # the open one, or else the last
        self._schedules: dict[tuple[int, int], list[_Leg]] = {}
        self._signatures: dict[tuple[int, int], object] = {}  # see Note [Steady passes]
        self._census_digest = 0

    def open(
        self,
        call: str,
        direction: Direction,
        key: object,
        *,
        uneven: bool,
        signature: object = None,
    ) -> None:
        """Begin a pass. `key` says which earlier passes it is likely to resemble."""
        wish = direction << _KEY_BITS | _digest(key)
        repeats = signature and signature == self._signatures.get((wish, self._census_digest))
        self._arrive(call, wish, wish if repeats else 0, uneven, failed=False)
        if self._pass.key[0] == wish:
            self._pass.signature = signature

    def meet(self, call: str, *, uneven: bool, failed: bool = False, idle: bool = False) -> Outcome:
        """Return once all ranks are in `call`. An `idle` rank has no more gradients to add."""
        return self._arrive(call, 0, _ANY_PASS if idle else 0, uneven, failed)

    def need(self, turn: Turn) -> None:
        """Return once `turn` has started."""
        current = self._pass
        for index in range(current.cursor, len(current.entries)):
            if current.entries[index].turn == turn:
                current.entries[index].used = True
                self._take(index + 1)
                return
        self._take(len(current.entries))
        while self._request(turn).turn != turn:
            pass

    def pause(self) -> None:
        """End a leg, before a collective of all the ranks. See Note [One launch order]."""
        self._end_leg(pausing=True, failed=False)
        self._begin_leg()

    def align(self, some: Agreement) -> None:
        """Before a collective of `some` of the ranks, take the turns that any of them has taken."""
        self._take(int(some.maximum(np.array([self._pass.cursor], np.int64))[0]))

    def close(self, *, failed: bool = False) -> Outcome:
        """Take the turns that other ranks still need, until all have finished the pass."""
        current = self._pass
        while (reply := self._end_leg(pausing=False, failed=failed)).paused:
            self._begin_leg()
        self.in_pass = False
        used = self._used(current)
        if reply.irregular:
            used = self._group.maximum(np.array(used, np.uint8)).astype(bool).tolist()
        self._remember(current, used)
        self._work.finish(used[len(current.entries) :])
        return reply.outcome

    def _arrive(self, call: str, wish: int, steady: int, uneven: bool, failed: bool) -> Outcome:
        """Agree on the next pass. `wish` is this rank's direction and key, or 0 for no pass.

        `steady` is the same for the pass that would be steady on this rank.
        """
        code = _digest(call)
        while True:
            changed = self._census.has_changed()
            record = wish, -steady, code, -code, changed, failed, self._work.is_holding()
            chosen, least_steady, highest, lowest, changed, any_failed, holding = self._agree(
                record
            )
            is_forward = chosen >> _KEY_BITS == Direction.FORWARD
            if highest != -lowest and not ((uneven and chosen) or (self.loose and is_forward)):
                raise MismatchError(_describe(self._group.ranks, self._group.gather(call)))
            if changed:
                flags = self._group.maximum(self._census.flags())
                self._census_digest, steady = self._census.adopt(flags), 0
            if not chosen:
                return Outcome(bool(any_failed), bool(holding))
            self._work.steady, self._work.in_order = chosen == -least_steady and not changed, True
            self._begin(chosen)
            if wish >> _KEY_BITS == chosen >> _KEY_BITS:
                return Outcome(False, bool(holding))
            self.close()

    def _begin(self, chosen: int) -> None:
        key = chosen, self._census_digest
        self._pass = _Pass(Direction(chosen >> _KEY_BITS), key, deque(self._schedules.get(key, ())))
        self.in_pass = True
        if self._pass.direction is Direction.FORWARD:
            self.before_forward()
        self._begin_leg()

    def _begin_leg(self) -> None:
        current = self._pass
        current.starts.append(len(current.entries))
        if current.legs:
            current.entries += itertools.starmap(_Scheduled, current.legs.popleft())
        self._prefetch(current.cursor, ())

    def _end_leg(self, *, pausing: bool, failed: bool) -> _Reply:
        self._take(len(self._pass.entries))
        while (reply := self._request(None, pausing, failed)).turn is not None:
            pass
        return reply

    def _take(self, stop: int) -> None:
        """Take the scheduled turns before position `stop`."""
        current = self._pass
        while current.cursor < stop:
            entry = current.entries[current.cursor]
            current.cursor += 1
            self._start(entry)
            if entry.turn.transfer is Transfer.GATHER:
                self._prefetch(current.cursor, self._work.prefetches(entry.turn, current.direction))
                if not entry.used:
                    self._work.discard(entry.turn)

    def _prefetch(self, first: int, asked: Collection[int]) -> None:
        """Start the next gather from `first` on, or the next one of each bucket in `asked`."""
        entries, remaining = self._pass.entries, set(asked)
        for index in range(first, len(entries)):
            bucket, transfer = entries[index].turn
            if transfer is Transfer.GATHER and (not asked or bucket in remaining):
                self._start(entries[index])
                remaining.discard(bucket)
                if not remaining:
                    return

    def _start(self, entry: _Scheduled) -> None:
        if not entry.started:
            entry.started = True
            entry.used |= self._work.start(entry.turn)

    def _request(self, wanted: Turn | None, pausing: bool = False, failed: bool = False) -> _Reply:
        """Agree on one more turn and take it. Ranks that are still computing go first."""
        current, work = self._pass, self._work
        work.drain()
        closing = wanted is None and not pausing
        leftover = work.leftover(current.direction) if closing else None
        record = (
            self._priority(wanted),
            self._priority(leftover),
            pausing,
            closing and not all(self._used(current)),
            failed,
            closing and work.is_holding(),
        )
        needed, left, paused, irregular, any_failed, holding = self._agree(record)
        turn = self._turn(needed or left) if needed or left else None
        if turn is not None:
            current.mispredicted = True
            current.entries.append(_Scheduled(turn, used=turn == wanted))
            self._take(len(current.entries))
        return _Reply(turn, bool(paused), bool(irregular), Outcome(bool(any_failed), bool(holding)))

    def _priority(self, turn: Turn | None) -> int:
        """The rank that is furthest behind goes first, so that ranks fall back into step."""
        if turn is None:
            return 0
        return self._place(turn.bucket) * len(Transfer) + turn.transfer + 1

    def _turn(self, priority: int) -> Turn:
        place, transfer = divmod(priority - 1, len(Transfer))
        return Turn(self._place(place), Transfer(transfer))

    def _place(self, bucket: int) -> int:
        forward = self._pass.direction is Direction.FORWARD
        return _LAST_BUCKET - bucket if forward else bucket

    def _used(self, current: _Pass) -> list[bool]:
        return [entry.used for entry in current.entries] + self._work.used()

    def _remember(self, current: _Pass, used: Sequence[bool]) -> None:
        # After a misprediction, the turns that were used are exactly the order that was wanted.
        patience = 1 if current.mispredicted else PATIENCE
        aged = [
            (entry.turn, 0 if was_used else entry.idle + 1)
            for entry, was_used in zip(current.entries, used, strict=False)
        ]
        legs = (aged[start:stop] for start, stop in itertools.pairwise([*current.starts, None]))
        self._schedules.pop(current.key, None)
        self._schedules[current.key] = [
            [each for each in leg if each[1] < patience] for leg in legs
        ]
        earlier = self._signatures.pop(current.key, None)
        if self._work.in_order and not current.mispredicted:
            self._signatures[current.key] = current.signature or earlier
        if len(self._schedules) > MAX_SCHEDULES:
            oldest = next(iter(self._schedules))
            del self._schedules[oldest]
            self._signatures.pop(oldest, None)

    def _agree(self, record: Sequence[int]) -> list[Any]:
        return self._group.maximum(np.array(record, np.int64)).tolist()


def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _describe(ranks: Sequence[int], calls: Sequence[str]) -> str:
    callers = defaultdict(list)
    for rank, call in zip(ranks, calls, strict=True):
        callers[call].append(rank)
    where = "; ".join(
        f"{name_ranks(group)} {'is' if len(group) == 1 else 'are'} in {call}"
        for call, group in callers.items()
    )
    return (
        f"Ranks disagree: {where}. Every rank must make the same isoshard calls in the same order. "
        "If they run different numbers of forward or backward passes on purpose, do so inside "
        "`with isoshard.uneven(model):`."
    )
