"""Watch ranks until all are done, one has failed or time is up.

torch's elastic agent ends all ranks at the first failure. This waits a moment, to tell the cause
from the ranks that only lost a peer, and collects the stacks of the rest.
"""

import contextlib
import math
import signal
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import psutil

from isoshard.launch.failure import Failure, RankError
from isoshard.launch.launcher import STARTUP_SECONDS, Rank

# After a failure, the time that the other ranks get to fail or finish by themselves.
_GRACE_SECONDS = 3.0
# A rank that lost its peer is not the cause, so the cause gets longer to show itself.
_LOST_PEER_SECONDS = 5.0
_TICK_SECONDS = 0.1


class Started:
    """A rank has imported and connected. The time limit runs from the last of these."""


@dataclass(frozen=True)
class Done:
    """A rank's last message.

    The rank stays until it is dismissed, because leaving would break a peer that is still
    connecting to it. If the others are not done after `linger` seconds it is dismissed early,
    so that any who wait for it find out.
    """

    value: Any = None
    linger: float = math.inf


class Supervisor:
    """Collects what ranks send: `Started`, any `Failure`s and notes of their own, and `Done`.

    `silence` is for ranks that can be replaced. One that stays stopped for so many seconds is
    killed, and a death ends the others at once.
    """

    def __init__(
        self, ranks: Sequence[Rank], timeout: float | None, silence: float | None = None
    ) -> None:
        self.results: dict[int, Any] = {}
        self.notes: list[Any] = []
        self._ranks, self._timeout, self._silence = ranks, timeout, silence
        self._stopped_ticks: Counter[Rank] = Counter()
        self._running = list(ranks)
        self._starting = len(ranks)
        self._failures: list[Failure] = []
        self._leaving: dict[Rank, float] = {}
        self._limit = time.monotonic() + STARTUP_SECONDS + (timeout or math.inf)
        self._grace = math.inf
        self._stopping: float | None = None

    def run(self) -> RankError | None:
        """Wait, kill the ranks that do not finish, and return what went wrong."""
        while self._running and time.monotonic() < self._deadline():
            wait([each for rank in self._running for each in rank.connections], _TICK_SECONDS)
            for rank in list(self._running):
                self._read(rank)
            for rank, when in self._leaving.items():
                if self._running and time.monotonic() >= when:
                    rank.dismiss()
        if not self._running and not self._failures:
            return None
        dead = [self._ranks[each.rank] for each in self._failures if each.exitcode is not None]
        stacks = {rank.number: rank.stack() for rank in dead}
        for rank in self._running:
            stacks[rank.number] = "" if dead and self._silence else rank.stack()
        for rank in self._running:
            rank.kill()
            rank.dismiss()
        timed_out = not self._failures and self._stopping is None
        return RankError(
            len(self._ranks), self._failures, stacks, self._timeout if timed_out else None
        )

    def stop(self, signum: int, seconds: float) -> None:
        """Pass a signal on, and give every rank `seconds` to act on it, whatever its peers do."""
        if self._stopping is None:
            self._stopping = time.monotonic() + seconds
        for rank in self._running:
            rank.signal(signum)

    def _deadline(self) -> float:
        return self._stopping or (self._grace if self._failures else self._limit)

    def _seconds_stopped(self, rank: Rank) -> float:
        """By our ticks, not the clock: a scheduler that suspends the job stops this process too."""
        ticks = self._stopped_ticks.pop(rank, 0)
        with contextlib.suppress(psutil.Error):  # it has ended
            if psutil.Process(rank.pid).status() == psutil.STATUS_STOPPED:
                self._stopped_ticks[rank] = ticks + 1
        return ticks * _TICK_SECONDS

    def _read(self, rank: Rank) -> None:
        for message in rank.receive():
            if isinstance(message, Started):
                self._starting -= 1
                if self._starting == 0:
                    self._limit = time.monotonic() + (self._timeout or math.inf)
            elif isinstance(message, Failure):
                self._fail(message)
            elif isinstance(message, Done):
                self.results[rank.number] = message.value
                self._leaving[rank] = time.monotonic() + message.linger
                self._running.remove(rank)
                return
            else:
                self.notes.append(message)
        if rank.exitcode is not None:
            self._fail(Failure.from_death(rank.number, rank.exitcode))
            self._running.remove(rank)
        elif self._silence and self._seconds_stopped(rank) > self._silence:
            rank.kill()
            summary = f"stayed stopped for {self._silence:g} s, and was killed"
            self._fail(Failure(rank.number, summary, exitcode=-signal.SIGKILL))
            self._running.remove(rank)

    def _fail(self, failure: Failure) -> None:
        self._failures.append(failure)
        seconds = _LOST_PEER_SECONDS if failure.lost_peer else _GRACE_SECONDS
        if self._silence and failure.exitcode is not None:
            seconds = 0
        self._grace = min(self._grace, time.monotonic() + seconds)
