"""The host-side group on which ranks agree, and which names the culprit when one is lost."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from isoshard.runtime import internals
from isoshard.runtime.device import current_job
from isoshard.runtime.errors import PeerError
from isoshard.runtime.job import Job
from isoshard.transport import links
from isoshard.transport.rollcall import RollCall

T = TypeVar("T")
Record = NDArray[Any]


class Group:
    """Small collectives between `ranks`, on the host whatever their device.

    All ranks must make the same calls in the same order. Nothing here checks that: callers first
    meet in the engine's `Team`, which does.
    """

    def __init__(self, job: Job, ranks: tuple[int, ...]) -> None:
        self.job = job
        self.ranks = ranks
        self.index = ranks.index(dist.get_rank())
        # A fake group stands for peers that always agree.
        self.simulated = dist.get_backend() == "fake"
        self._links: links.Links | None = None
        self._roll: RollCall | None = None
        if len(ranks) == 1:
            return
        self._process_group = job.process_group(ranks, "channel", dist.Backend.GLOO)
        if not self.simulated:
            self._roll = self._widest_roll_call()
            self._links = links.connect(job, self.index, self.gather)

    @staticmethod
    def of(ranks: Sequence[int]) -> "Group":
        """The one group between these global ranks. Making it is collective."""
        job = current_job()
        return job.once(("channel", *ranks), lambda: Group(job, tuple(ranks)))

    @property
    def on_one_host(self) -> bool:
        return self._links is not None

    def maximum(self, record: Record) -> Record:
        """The elementwise maximum of all ranks' records, which have one size and dtype."""
        return self.start_maximum(record)()

    def start_maximum(self, record: Record) -> Callable[[], Record]:
        """Start `maximum`. Call the result to wait for it."""
        if len(self.ranks) == 1:
            return lambda: record
        if self._links is not None and record.nbytes <= links.MAX_MESSAGE:
            replies = self.watch(self._links.exchange, record.tobytes())

            def combine() -> Record:
                rows = np.frombuffer(b"".join(self.watch(replies)), record.dtype)
                return rows.reshape(-1, len(record)).max(axis=0)

            return combine
        result = record.copy()
        with internals.real_tensors():
            tensor = torch.from_numpy(result)
            work = self.watch(dist.all_reduce, tensor, dist.ReduceOp.MAX, self._process_group, True)

        def wait() -> Record:
            self.watch(work.wait)
            return result

        return wait

    def all_equal(self, value: object) -> bool:
        """Whether `repr(value)` is the same on all ranks, at a cost that doesn't grow with them."""
        digest = int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])
        highest, lowest = self.maximum(np.array([digest, -digest], np.int64))
        return bool(highest == -lowest)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. Its cost grows with the ranks: not for every step."""
        values = [value] * len(self.ranks)
        if len(self.ranks) > 1 and not self.simulated:
            self.watch(dist.all_gather_object, values, value, self._process_group)
        return values

    def watch(self, call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Make a call that depends on these ranks. If it fails, raise who is to blame."""
        if (roll := self._roll) is None:
            return call(*args, **kwargs)
        if roll.failure is not None:
            raise PeerError(roll.failure)
        roll.waiting += 1
        try:
            return call(*args, **kwargs)
        except (RuntimeError, links.LinkError) as error:
            if not _is_network_failure(error):
                raise
            lost, silent = None, [rank for rank in self.ranks if rank != self.ranks[self.index]]
            if isinstance(error, links.LinkError):
                silent = [self.ranks[error.peer]]
                lost = silent[0] if error.closed else None
            roll.failure = roll.verdict(lost, silent, str(error).splitlines()[0])
            raise PeerError(roll.failure) from error
        finally:
            roll.waiting -= 1

    def close(self) -> None:
        for part in (self._roll, self._links):
            if part is not None:
                part.close()

    def _widest_roll_call(self) -> RollCall:
        """A subgroup joins the roll call of the group around it, where the culprit may be."""
        made: list[RollCall] = self.job.once("roll calls", list)
        if around := [roll for roll in made if set(self.ranks) <= set(roll.ranks)]:
            return max(around, key=lambda roll: (len(roll.ranks), roll.ranks))
        # A store outlives a restart by torchrun, and with it the last roll call.
        made.append(RollCall(self.job, self.ranks, self.gather(secrets.token_hex(8))[0]))
        return made[-1]


def _is_network_failure(error: Exception) -> bool:
    if isinstance(error, links.LinkError | dist.DistError):
        return True
    # Gloo raises plain RuntimeErrors, which only their text tells from a bad argument.
    signs = ("gloo/transport", "connection", "timed out", "timeout")
    return not isinstance(error, PeerError) and any(sign in str(error).lower() for sign in signs)
