"""Some ranks, their small collectives on the host, and raising an error on all of them."""

import contextlib
import hashlib
import itertools
import pickle
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from isoshard.runtime import internals
from isoshard.runtime.device import current_job
from isoshard.runtime.errors import MismatchError, PeerError, is_lost_peer, name_ranks
from isoshard.runtime.job import Job
from isoshard.transport import links
from isoshard.transport.rollcall import RollCall

T = TypeVar("T")
Record = NDArray[Any]
Kinds = Sequence[type[Exception]]

BUILTIN_ERRORS: Kinds = (OSError, RuntimeError, TypeError, ValueError)


class Group:
    """Small collectives between the global `ranks`. They run on the host and wait for no device.

    All ranks must make the same calls in the same order. Nothing here checks that: callers first
    meet in the engine's schedule, which does. An `index` is a position in `ranks`.
    """

    def __init__(self, ranks: tuple[int, ...], purpose: str = "group") -> None:
        self.ranks = ranks
        self.size = len(ranks)
        self.index = ranks.index(dist.get_rank()) if self.size > 1 else 0
        # A fake process group stands for peers that always agree.
        self.simulated = dist.is_initialized() and dist.get_backend() == "fake"
        self._talks = self.size > 1 and not self.simulated
        self._links: links.Links | None = None
        self._roll: RollCall | None = None
        if self._talks:
            self._process_group = self.job.process_group(ranks, purpose, dist.Backend.GLOO)
            if purpose == "group":
                self._roll = self._widest_roll_call()
                self._links = links.connect(self.job, self.index, self.gather)

    @staticmethod
    def of(ranks: Sequence[int]) -> "Group":
        """The one group between these global ranks. Making it is collective."""
        return current_job().once(("group", *ranks), lambda: Group(tuple(ranks)))

    @staticmethod
    def alone() -> "Group":
        """This process by itself. It needs no process group."""
        return Group((dist.get_rank() if dist.is_initialized() else 0,))

    def background(self) -> "Group":
        """The same ranks for one other thread, which may outlive `destroy_process_group`.

        Making it is collective, and is for the main thread.
        """
        if not self._talks:
            return self
        return self.job.once(("background", *self.ranks), lambda: Group(self.ranks, "background"))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model shares the group, whose connections can't be copied."""
        return Group.of, (self.ranks,)

    @property
    def job(self) -> Job:
        return current_job()

    @property
    def on_one_host(self) -> bool:
        return self._links is not None

    # Numbers

    def start_maximum(self, record: Record) -> Callable[[], Record]:
        """Start `maximum`. Call the result to wait for it."""
        if not self._talks:
            return lambda: record
        if self._links is not None and record.nbytes <= links.MAX_MESSAGE:
            replies = self.watch(self._links.exchange, record.tobytes())

            def combine() -> Record:
                rows = np.frombuffer(b"".join(self.watch(replies)), record.dtype)
                return rows.reshape(self.size, len(record)).max(axis=0)

            return combine
        result = record.copy()
        with internals.real_tensors():
            tensor = torch.from_numpy(result)
            work = self.watch(self._process_group.allreduce, tensor, dist.ReduceOp.MAX)

        def wait() -> Record:
            self.watch(work.wait)
            return result

        return wait

    def maximum(self, record: Record) -> Record:
        """The elementwise maximum of all ranks' records, which have one size and dtype."""
        return self.start_maximum(record)()

    def highest(self, numbers: Iterable[int]) -> list[int]:
        """`maximum`, for Python integers."""
        return self.maximum(np.fromiter(numbers, np.int64)).tolist()

    def any(self, flag: bool) -> bool:
        return bool(self.highest([flag])[0])

    def table(self, *numbers: int) -> list[list[int]]:
        """For each of these non-negative numbers, every rank's value of it."""
        table = np.zeros((len(numbers), self.size), np.int64)
        table.T[slice(None) if self.simulated else self.index] = numbers
        return self.maximum(table.ravel()).reshape(table.shape).tolist()

    # Python values, which are pickled

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. Its cost grows with the ranks: not for every step."""
        if not self._talks:
            return [value] * self.size
        data = bytearray(pickle.dumps(value))
        padded = data.ljust(self.highest([len(data)])[0])
        with internals.real_tensors():
            mine = torch.frombuffer(padded, dtype=torch.uint8)
            parts = [torch.empty_like(mine) for _ in self.ranks]
            self.watch(self.watch(self._process_group.allgather, [parts], [mine]).wait)
            return [pickle.loads(part.numpy().tobytes()) for part in parts]

    def gather_to(self, value: T, index: int = 0) -> list[T]:
        """On the rank with this `index`, every rank's value. On the others, an empty list."""
        values: list[Any] = [value] * self.size * (index == self.index)
        if self._talks:
            group = self._process_group
            self.watch(dist.gather_object, value, values or None, group=group, group_dst=index)
        return values

    def broadcast(self, value: T, index: int = 0) -> T:
        """The value that the rank with this `index` passes."""
        if not self._talks:
            return value
        return self.gather([value] * (index == self.index))[index][0]

    # Comparing

    def all_equal(self, value: object) -> bool:
        """Whether `repr(value)` is the same on all ranks. Only a digest is sent."""
        digest = int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])
        highest, lowest = self.highest([digest, -digest])
        return highest == -lowest

    def require_equal(self, value: object, message: str) -> None:
        if not self.all_equal(value):
            raise MismatchError(message)

    def first_difference(self, facts: Sequence[str]) -> str | None:
        """None if all ranks list the same facts, else "where rank 0 has X, rank 2 has Y"."""
        if self.all_equal(list(facts)):
            return None
        pairs = itertools.zip_longest(self.broadcast(facts), facts, fillvalue="nothing")
        mine = next((pair for pair in pairs if pair[0] != pair[1]), None)
        index = self.size - self.highest([(self.size - self.index) * bool(mine)])[0]
        expected, found = self.broadcast(mine or ("", ""), index)
        return f"where rank {self.ranks[0]} has {expected}, rank {self.ranks[index]} has {found}"

    # Errors

    def share_error(
        self,
        error: Exception | None,
        kinds: Kinds = BUILTIN_ERRORS,
        otherwise: type[Exception] = RuntimeError,
    ) -> Exception | None:
        """What this rank should raise, given that any rank may have met an `error`.

        That is its own error, or else a copy of the lowest failed rank's. The copy has the same
        type if that is one of `kinds`, and the type `otherwise` if not.
        """
        if not self.any(error is not None):
            return None
        reports = self.gather(None if error is None else _describe(error, kinds))
        if error is not None:
            return error
        kind, errno, text = first = next(filter(None, reports))
        failed = (rank for rank, report in zip(self.ranks, reports, strict=True) if report == first)
        text = f"{text} (on {name_ranks(failed)})"
        return (kind or otherwise)(text) if errno is None else OSError(errno, text)

    @contextlib.contextmanager
    def agreed(
        self, kinds: Kinds = BUILTIN_ERRORS, otherwise: type[Exception] = RuntimeError
    ) -> Iterator[None]:
        """A block of local work. All ranks leave it together, and all raise if one does."""
        try:
            yield
        except PeerError:
            raise
        except Exception as error:
            self.share_error(error, kinds, otherwise)
            raise
        if (theirs := self.share_error(None, kinds, otherwise)) is not None:
            raise theirs

    def watch(self, call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Make a call that depends on these ranks. If it fails, raise who is to blame."""
        if (roll := self._roll) is None:
            try:
                return call(*args, **kwargs)
            except RuntimeError as error:
                if not is_lost_peer(error):
                    raise
                raise PeerError(f"One of {name_ranks(self.ranks)} was lost.") from error
        if roll.failure is not None:
            raise PeerError(roll.failure)
        roll.waiting += 1
        try:
            return call(*args, **kwargs)
        except (RuntimeError, links.LinkError) as error:
            if isinstance(error, PeerError) or not (
                isinstance(error, links.LinkError) or is_lost_peer(error)
            ):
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


def _describe(error: Exception, kinds: Kinds) -> tuple[type[Exception] | None, int | None, str]:
    """The type, errno and text of a copy. The error itself may not survive pickling."""
    if OSError in kinds and isinstance(error, OSError) and error.errno is not None:
        where = f": {error.filename!r}" if error.filename else ""
        return OSError, error.errno, f"{error.strerror}{where}"
    if type(error) in kinds:
        return type(error), None, str(error)
    return None, None, f"{type(error).__name__}: {error}"
