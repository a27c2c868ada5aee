"""Some ranks, their small collectives on the host, and raising an error on all of them."""

import contextlib
import hashlib
import io
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_device, current_job
from isoshard.runtime.errors import MismatchError, PeerError, is_lost_peer, name_ranks
from isoshard.runtime.job import Job
from isoshard.transport import links, watchdog
from isoshard.transport.tree import Tree

T = TypeVar("T")
Record = NDArray[Any]
Kinds = Sequence[type[Exception]]

BUILTIN_ERRORS: Kinds = (OSError, RuntimeError, TypeError, ValueError)
# Up to this many ranks of one host send short records straight to each other, not over the tree.
CLIQUE_RANKS = 8


class Group:
    """Small collectives between the global `ranks`. They run on the host and wait for no device.

    All ranks must make the same calls in the same order. Nothing here checks that: callers first
    meet in the engine's schedule, which does. An `index` is a position in `ranks`.
    """

    def __init__(self, ranks: tuple[int, ...], *, background: bool = False) -> None:
        self.ranks = ranks
        self.size = len(ranks)
        self.index = ranks.index(dist.get_rank()) if self.size > 1 else 0
        # A fake process group stands for peers that always agree.
        self.simulated = dist.is_initialized() and dist.get_backend() == "fake"
        self.on_one_host = False  # and within reach of each other's Unix sockets
        self._tree: Tree | None = None
        self._clique: links.Clique | None = None
        self._watchdog: watchdog.Watchdog | None = None
        self._background: Group | None = None
        if self.size == 1 or self.simulated:
            return
        job = self.job
        guard = job.once("watchdog", lambda: watchdog.Watchdog(job))
        purpose = "background" if background else "group"
        store, hosts = guard.watch(ranks, job.meet, ranks, purpose, links.host_identity())
        self._tree = tree = guard.watch(ranks, Tree, job, store, self.index, hosts)
        if background:
            weakref.finalize(self, tree.close).atexit = False
            return
        self._watchdog = guard
        guard.enroll(ranks, store, tree)
        remote = any(isinstance(link, links.GlooLink) for link in tree.links.values())
        self.on_one_host = not self.any(remote or not links.can_listen(job))
        if self.on_one_host and self.size <= CLIQUE_RANKS:
            self._clique = links.Clique.of(job, self.index, self.gather)

    @staticmethod
    def of(ranks: Sequence[int]) -> "Group":
        """The one group between these global ranks. Making it is collective."""
        return current_job().once(("group", *ranks), lambda: Group(tuple(ranks)))

    @staticmethod
    def world() -> "Group":
        """All ranks of the job."""
        return Group.of(range(dist.get_world_size()))

    @staticmethod
    def alone() -> "Group":
        """This process by itself. It needs no process group."""
        return Group((dist.get_rank() if dist.is_initialized() else 0,))

    def background(self) -> "Group":
        """The same ranks for one other thread, which may outlive `destroy_process_group`.

        Making it is collective, and is for the main thread.
        """
        if self._tree is not None and self._background is None:
            self._background = Group(self.ranks, background=True)
        return self._background or self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model shares the group, whose connections can't be copied."""
        return Group.of, (self.ranks,)

    @property
    def job(self) -> Job:
        return current_job()

    @property
    def waited(self) -> float:
        """The seconds that this rank's host has spent waiting for other ranks, in any group."""
        return 0.0 if self._watchdog is None else self._watchdog.waited

    # Numbers

    def start_maximum(self, record: Record) -> Callable[[], Record]:
        """Start `maximum`, which goes on while the caller computes. Call the result to wait."""
        if self._tree is None:
            return lambda: record
        if self._clique is not None and record.nbytes <= links.MAX_MESSAGE:
            replies = self.watch(self._clique.exchange, record.tobytes())
            return lambda: _maximum(self.watch(replies), record)
        future = self._tree.start(record.tobytes(), lambda each: _maximum(each, record).tobytes())
        return lambda: _maximum([self.watch(future.result)], record)

    @never_compiled
    def maximum(self, record: Record) -> Record:
        """The elementwise maximum of all ranks' records, which have one size and dtype."""
        result = self.start_maximum(record)()
        if self._watchdog is not None:
            self._watchdog.met(self.ranks)
        return result

    @never_compiled
    def highest(self, numbers: Iterable[int]) -> list[int]:
        """`maximum`, for Python integers."""
        return self.maximum(np.fromiter(numbers, np.int64)).tolist()

    def any(self, flag: bool) -> bool:
        return bool(self.highest([flag])[0])

    @never_compiled
    def table(self, *numbers: int) -> list[list[int]]:
        """For each of these non-negative numbers, every rank's value of it."""
        table = np.zeros((len(numbers), self.size), np.int64)
        table.T[slice(None) if self.simulated else self.index] = numbers
        return self.maximum(table.ravel()).reshape(table.shape).tolist()

    # Python values, which are pickled

    def dumps(self, value: object) -> bytes:
        """A signed pickle, for `loads` on another of these ranks."""
        assert self._tree is not None
        _DevicePickler(stream := io.BytesIO()).dump(value)
        return self._tree.key.seal(stream.getvalue())

    def loads(self, joined: bytes) -> list[Any]:
        """The values in some results of `dumps`, which lie end to end."""
        assert self._tree is not None
        return [pickle.loads(data) for data in self._tree.key.unseal(joined)]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. Its cost grows with the ranks: not for every step."""
        return self._collect(value, None)

    def gather_to(self, value: T, index: int = 0) -> list[T]:
        """On the rank with this `index`, every rank's value. On the others, an empty list."""
        return self._collect(value, index)

    @never_compiled
    def broadcast(self, value: T, index: int = 0) -> T:
        """The value that the rank with this `index` passes."""
        if self._tree is None:
            return value
        message = self.dumps(value) if index == self.index else b""
        return self.loads(self.watch(self._tree.combine, message, b"".join))[0]

    @never_compiled
    def _collect(self, value: T, target: int | None) -> list[T]:
        wanted = target in (None, self.index)
        if self._tree is None:
            return [value] * self.size if wanted else []
        message = self.dumps((self.index, value))
        joined = self.watch(self._tree.combine, message, b"".join, target)
        values = dict(self.loads(joined)) if wanted else {}
        return [values[index] for index in sorted(values)]

    # Comparing

    @never_compiled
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
        index = self.size - self.highest([self.size - self.index if mine else 0])[0]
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
        if self._watchdog is not None:
            return self._watchdog.watch(self.ranks, call, *args, **kwargs)
        try:
            return call(*args, **kwargs)
        except (RuntimeError, links.LinkError) as error:
            if isinstance(error, links.LinkError) or is_lost_peer(error):
                self.abort()  # so that the peers fail too, and no later call reads a stale reply
                raise PeerError(f"One of {name_ranks(self.ranks)} was lost.") from error
            raise

    def abort(self) -> None:
        for part in (self._clique, self._tree):
            if part is not None:
                part.abort()

    def close(self) -> None:
        # The watchdog goes first: it tells the peers that these links close by intent.
        for part in (self._watchdog, self._clique, self._tree):
            if part is not None:
                part.close()


class _DevicePickler(pickle.Pickler):
    """An accelerator's tensor arrives on the receiver's device. Pickle would name the sender's."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and watchdog.runs_ahead(value.device) and not value.is_meta:
            return _to_own_device, (pickle.dumps(value.detach().cpu()),)
        return NotImplemented


def _to_own_device(data: bytes) -> torch.Tensor:
    return pickle.loads(data).to(current_device())


def _maximum(messages: list[bytes], like: Record) -> Record:
    rows = np.frombuffer(b"".join(messages), like.dtype)
    return rows.reshape(len(messages), len(like)).max(axis=0)


def _describe(error: Exception, kinds: Kinds) -> tuple[type[Exception] | None, int | None, str]:
    """The type, errno and text of a copy. The error itself may not survive pickling."""
    if OSError in kinds and isinstance(error, OSError) and error.errno is not None:
        where = f": {error.filename!r}" if error.filename else ""
        return OSError, error.errno, f"{error.strerror}{where}"
    if type(error) in kinds:
        return type(error), None, str(error)
    return None, None, f"{type(error).__name__}: {error}"
