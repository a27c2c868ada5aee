"""What lives exactly as long as the default process group."""

import atexit
import hashlib
import os
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from isoshard.runtime import c10d, environment, network, stores
from isoshard.runtime.errors import name_ranks

T = TypeVar("T")

_VOID = "void"
# Our watchdog names the culprit, and aborts. NCCL's own would block launches for a minute after an
# error, and then end the process with SIGABRT. Each group reads these when it is made.
LEAVE_ERRORS_TO_US = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


class Job:
    """The groups, transports and schedules that all models of this process share."""

    def __init__(self, world: dist.ProcessGroup, timeout: timedelta) -> None:
        self.world = world
        # By their ranks, the timeouts of the user's groups that may have a transfer under way.
        self.group_timeouts: dict[frozenset[int], timedelta] = {}
        self._timeout = timeout
        self._made: dict[Hashable, Any] = {}
        self._pid = os.getpid()

    @property
    def timeout(self) -> timedelta:
        """How long a wait may last. On an accelerator, any can be behind a user's transfer."""
        return max([self._timeout, *self.group_timeouts.values()])

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """The object filed under `key`, made on first use and closed with the job."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def find(self, key: Hashable) -> Any:
        """What `once` has filed under `key`."""
        if key not in self._made:
            raise RuntimeError("This belongs to a job whose process group has been destroyed.")
        return self._made[key]

    def made(self) -> list[Any]:
        return list(self._made.values())

    def set_timeout(self, timeout: timedelta) -> None:
        """A backend keeps the timeout that it was made with, and must not give up sooner."""
        self._timeout = timeout
        c10d.extend_timeout(self.world, timeout)
        for group in self.process_groups():
            c10d.extend_timeout(group, self._timeout_of(group.name()))

    def process_groups(self) -> list[dist.ProcessGroup]:
        return [each for each in self.made() if isinstance(each, dist.ProcessGroup)]

    def meet(
        self, ranks: Sequence[int], purpose: str, entry: str = ""
    ) -> tuple[dist.Store, list[str]]:
        """`meet`, in the job's store. All of `ranks` call this together; other ranks need not."""
        store = dist.PrefixStore(_name(ranks, purpose), c10d.default_store())
        return meet(store, ranks, dist.get_rank(), self.timeout, entry)

    def process_group(
        self, ranks: Sequence[int], purpose: str, backend: str = ""
    ) -> dist.ProcessGroup:
        """A group of our own, so that our traffic never pairs up with the user's collectives.

        All of `ranks` call this together; other ranks need not.
        """
        name, simulated = _name(ranks, purpose), dist.get_backend() == "fake"
        if not backend or simulated:
            backend = dist.get_backend()

        def make() -> dist.ProcessGroup:
            store, variables = c10d.default_store(), {}
            if not simulated:
                mine = network.own_address()
                store, addresses = self.meet(ranks, purpose, mine)
                variables = network.gloo_variables(network.reachable(mine, addresses))
            with environment.overridden(variables | LEAVE_ERRORS_TO_US):
                return c10d.new_group(name, ranks, backend, store, self._timeout_of(backend))

        return self.once(name, make)

    def close(self) -> None:
        # A forked child shares its parent's connections, and must not speak on them.
        while self._made and os.getpid() == self._pid:
            _, made = self._made.popitem()
            if hasattr(made, "close"):
                made.close()

    def _timeout_of(self, backend: str) -> timedelta:
        # A device backend's own watchdog may end the process: let ours name the culprit first.
        return self.timeout + timedelta(seconds=0 if backend == dist.Backend.GLOO else 30)


def meet(
    store: dist.Store, ranks: Sequence[int], rank: int, timeout: timedelta, entry: str = ""
) -> tuple[dist.Store, list[str]]:
    """Wait for all of `ranks`. Return an unused part of `store`, and each rank's one-line `entry`.

    torchrun keeps its store over a restart, with the last attempt's addresses in it, and its
    restart count may differ between hosts. So the first rank numbers the meetings. A rank that
    arrives before it joins the previous meeting, finds that full or void, and moves on.
    """
    first = rank == ranks[0]
    number = store.add("meetings", int(first))
    if first:
        store.compare_set(f"{number - 1}/roster", "", _VOID)
        store.set(f"{number - 1}/over", "")
    while True:
        here: Any = dist.PrefixStore(str(number), store)
        here.append("entries", f"{rank} {entry}\n")
        if (count := here.add("count", 1)) == len(ranks):
            here.set("full", "")
        try:
            if first:
                stores.wait(here, "full", timeout)
                here.set("roster", here.get("entries").decode())
            if count <= len(ranks):
                roster = stores.get(here, "roster", timeout)
                if roster != _VOID:
                    return here, _in_order(_parse(roster), ranks)
            stores.wait(here, "over", timeout)
        except dist.DistStoreError as error:
            absent = set(ranks) - _parse(here.get("entries").decode()).keys() or ranks[:1]
            raise dist.DistStoreError(
                f"{name_ranks(absent)} did not join in {timeout.total_seconds():g} s"
            ) from error
        number += 1


def _parse(roster: str) -> dict[int, str]:
    lines = (line.partition(" ") for line in roster.splitlines())
    return {int(rank): entry for rank, _, entry in lines}


def _in_order(entries: dict[int, str], ranks: Sequence[int]) -> list[str]:
    if absent := set(ranks) - entries.keys():
        raise RuntimeError(
            f"{len(ranks)} processes joined as {name_ranks(entries)}, and none as "
            f"{name_ranks(absent)}. Give each a RANK of its own, from 0 to WORLD_SIZE - 1."
        )
    return [entries[each] for each in ranks]


def _name(ranks: Sequence[int], purpose: str) -> str:
    return f"isoshard-{purpose}-{hashlib.sha256(repr(tuple(ranks)).encode()).hexdigest()[:16]}"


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
