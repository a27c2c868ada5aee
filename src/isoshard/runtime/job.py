"""What lives exactly as long as the default process group."""

import atexit
import hashlib
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from isoshard.runtime import internals

T = TypeVar("T")


class Job:
    """The groups, channels and schedules that all models of this process share."""

    def __init__(self, world: dist.ProcessGroup, timeout: timedelta) -> None:
        self.world = world
        self.timeout = timeout
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """The object filed under `key`, made on first use and closed with the job."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def process_group(
        self, ranks: Sequence[int], purpose: str, backend: str = ""
    ) -> dist.ProcessGroup:
        """A group of our own, so that our traffic never pairs up with the user's collectives.

        All of `ranks` call this together; other ranks need not.
        """
        if not backend or dist.get_backend() == "fake":
            backend = dist.get_backend()
        digest = hashlib.sha256(repr(tuple(ranks)).encode()).hexdigest()[:16]
        name = f"isoshard-{purpose}-{digest}"
        # A device backend's watchdog aborts the process: let the host name the culprit first.
        timeout = self.timeout + timedelta(seconds=0 if backend == dist.Backend.GLOO else 30)
        return self.once(name, lambda: internals.new_group(name, ranks, backend, timeout))

    def close(self) -> None:
        while self._made:
            _, made = self._made.popitem()
            if hasattr(made, "close"):
                made.close()


_job: Job | None = None


def job_of(world: dist.ProcessGroup, timeout: Callable[[], timedelta]) -> Job:
    """The job of the default group `world`. That of an earlier default group is closed."""
    global _job
    if _job is None or _job.world is not world:
        close_job()
        _job = Job(world, timeout())
        atexit.unregister(close_job)
        atexit.register(close_job)
    return _job


def close_job() -> None:
    global _job
    if _job is not None:
        _job.close()
    _job = None
