"""Turning a dead or stuck peer into a PeerError, wherever this rank is waiting for it.

An accelerator's `wait` only orders streams, so the host blocks later: in `.item()`, a launch or
the exit. A thread therefore looks twice a second whether the main thread has moved. Only when it
has not does the thread ask whether the device is stalled too, so a healthy step pays nothing.

Note [Raise before aborting]: aborting a communicator releases its kernels with garbage in their
outputs, and may send garbage to peers. So every rank that hears the verdict first gives its main
thread a PeerError, which is raised as the blocked call returns, and aborts a moment later.
"""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist

from isoshard.runtime import c10d, internals
from isoshard.runtime.collectives import CollectiveHooks
from isoshard.runtime.device import current_device
from isoshard.runtime.errors import PeerError, is_lost_peer, name_ranks
from isoshard.runtime.job import Job
from isoshard.transport import rollcall
from isoshard.transport.links import LinkError, UnixLink
from isoshard.transport.rollcall import RollCall
from isoshard.transport.tree import DESTROYED, Tree

T = TypeVar("T")

TICK_SECONDS = 0.5
# How long a rank stays blocked after a peer's death before it concludes that it needed that peer.
PATIENCE_SECONDS = 2.0
# How long aborting and unblocking may take before the process is ended without them.
EXIT_SECONDS = 10.0

_TORCH = os.path.dirname(torch.__file__) + os.sep
_ISOSHARD = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DISCARD = " Tensors on the device, weights included, may now hold garbage: do not save them."


def runs_ahead(device: torch.device) -> bool:
    """Whether the host goes on before this device's transfers have finished."""
    return device.type != "cpu"


class _Death(NamedTuple):
    rank: int
    certain: bool  # Gloo also hangs up when a wait times out
    patience: float


class Watchdog:
    """One for each job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._rank = dist.get_rank()
        self._device = current_device()
        self._failure: str | None = None
        self._rolls: list[tuple[RollCall, Tree]] = []
        self._waits: list[Sequence[int]] = []  # for each call in progress, the ranks that it needs
        self._progress = 0  # counts signs of life that the main thread's position may not show
        self.waited = 0.0  # seconds, in calls that depend on other ranks
        self._exiting = self._closed = False
        self._failed_at: object = None
        self._probe: threading.Thread | None = None
        self._probe_start = 0.0
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._aborted = threading.Event()
        self._thread = _spawn(self._run)
        internals.before_exit(self._before_exit)
        if runs_ahead(self._device):
            job.once("collectives", CollectiveHooks).on_launch = self._respect_timeout

    def enroll(self, ranks: tuple[int, ...], store: dist.Store, tree: Tree) -> None:
        """A subgroup uses the roll call of the group around it, where the culprit may be."""
        if self._roll_over(ranks) is None:
            roll = RollCall(self._job, store, ranks, self._rank, self._answer, self._fail)
            self._rolls.append((roll, tree))

    def watch(self, ranks: Sequence[int], call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Make a call that depends on `ranks`. If it fails, raise who is to blame."""
        if self._failure is not None:
            raise self._error()
        if self._closed:  # or our own closed links would be taken for a peer's death
            raise RuntimeError(DESTROYED)
        self._progress += 1
        self._waits.append(ranks)
        start, waited = time.perf_counter(), self.waited
        try:
            result = call(*args, **kwargs)
        except (RuntimeError, LinkError) as error:
            if isinstance(error, PeerError):
                raise
            cause = str(error).partition("\n")[0]
            if isinstance(error, LinkError):
                self._blame(ranks, cause, ranks[error.peer], dead=error.closed)
            elif is_lost_peer(error):
                self._blame(ranks, cause)
            if self._failure is None:
                raise
            raise self._error() from error
        finally:
            self._waits.pop()
            self.waited = waited + time.perf_counter() - start  # A nested call counts once.
        if self._failure is not None:  # an abort may be what ended the call
            raise self._error()
        return result

    def met(self, ranks: Sequence[int]) -> None:
        """All of `ranks` have come this far, so none keeps an earlier transfer waiting."""
        for members in list(self._job.group_timeouts):
            if members.issubset(ranks):
                self._job.group_timeouts.pop(members, None)

    def close(self) -> None:
        self._closed = True
        self._stop.set()
        self._thread.join(EXIT_SECONDS)
        while self._rolls:
            self._rolls.pop()[0].close()

    # Noticing

    def _respect_timeout(self, group: dist.ProcessGroup, ranks: frozenset[int]) -> None:
        """The user launches on `group`. The default group's timeout is the job's."""
        if group is self._job.world or len(ranks) == 1:
            return
        if own := c10d.group_timeout(group, self._device):
            timeouts = self._job.group_timeouts
            timeouts[ranks] = max(own, timeouts.get(ranks, own))

    def _run(self) -> None:
        position, since = None, 0.0
        while not self._stop.wait(TICK_SECONDS) and dist.group.WORLD is self._job.world:
            if position != (position := self._position()) or not self._check(since):
                since = time.monotonic()
        if self._failure is not None:
            self._abort()

    def _check(self, since: float) -> bool:
        """Look into a main thread that has stood still `since`. False if it isn't blocked."""
        still, timeout = time.monotonic() - since, self._job.timeout.total_seconds()
        waits = self._waits[-1:]
        if not self._rolls or not (waits or runs_ahead(self._device)):
            return False
        ranks = waits[0] if waits else self._widest()
        dead = self._dead_neighbour(ranks)
        broken = any(map(c10d.has_lost_connection, self._job.process_groups()))
        if broken and dead is None and still >= PATIENCE_SECONDS:
            self._blame(self._widest(), "the backend lost a connection")
        if self._failure is not None or (dead is None and still < timeout / 2):
            return True
        # The first collective on a communicator blocks the host, and leaves the device idle.
        if not waits and not (dead and _is_in_collective()):
            if not (stalled := self._stalled_seconds(TICK_SECONDS)):
                return False
            still = min(still, stalled if dead else stalled + timeout / 2)
        if dead and still >= dead.patience:
            self._blame(ranks, "connection closed", dead.rank, dead=dead.certain)
        elif still >= timeout:
            self._blame(ranks, "timed out")
        return True

    def _position(self) -> object:
        """Changes when the main thread moves, or any thread starts a transfer."""
        frame = _frames().get(threading.main_thread().ident or 0)
        return self._progress, frame and (frame.f_code, frame.f_lasti)

    def _dead_neighbour(self, ranks: Sequence[int]) -> _Death | None:
        """One of `ranks` whose link broke before it was done."""
        for roll, tree in list(self._rolls):
            for index, link in list(tree.links.items()):
                rank = roll.ranks[index]
                if link.is_broken() and rank in ranks and not (done := roll.has_finished(rank)):
                    # If the store went with it, it may well have been done.
                    patience = PATIENCE_SECONDS * (10 if done is None else 1)
                    return _Death(rank, isinstance(link, UnixLink), patience)
        return None

    def _stalled_seconds(self, patience: float) -> float:
        """How long the device has failed to finish its work; 0 if it does within `patience`."""
        if not runs_ahead(self._device):
            return 0
        if (probe := self._probe) is None or not probe.is_alive():
            self._probe_start = time.monotonic()
            self._probe = probe = _spawn(self._synchronize)
        probe.join(patience)
        return time.monotonic() - self._probe_start if probe.is_alive() else 0

    def _synchronize(self) -> None:
        torch.get_device_module(self._device).synchronize(self._device)

    # Blaming

    def _widest(self) -> Sequence[int]:
        return max((roll.ranks for roll, _ in self._rolls), key=len)

    def _roll_over(self, ranks: Sequence[int]) -> RollCall | None:
        around = [roll for roll, _ in self._rolls if set(ranks) <= set(roll.ranks)]
        return max(around, key=lambda roll: (len(roll.ranks), roll.ranks), default=None)

    def _blame(
        self, ranks: Sequence[int], cause: str, peer: int | None = None, *, dead: bool = False
    ) -> None:
        if self._failure is not None:
            return
        roll = self._roll_over(ranks)
        silent = [rank for rank in ranks if rank != self._rank] if peer is None else [peer]
        if roll is not None and (verdict := roll.verdict(peer if dead else None, cause)):
            self._fail(verdict)
        elif roll is not None and roll.dismissal is not None and 0 in ranks:
            self._fail(rollcall.gone([0], roll.dismissal))
        elif dead:
            self._fail(rollcall.gone(silent))
        elif roll is not None:
            self._fail(rollcall.cut_off(silent, cause))
        else:
            self._fail(f"Could not connect {name_ranks(ranks)}: {cause}. All must make this call.")

    def _answer(self) -> rollcall.Answer:
        waiting = bool(self._waits or self._stalled_seconds(1))
        return waiting, _whereabouts((_TORCH, _ISOSHARD) if waiting else (_TORCH,))

    # Stopping

    def _fail(self, verdict: str) -> None:
        """From now on every transfer raises. See Note [Raise before aborting]."""
        with self._lock:
            if self._failure is not None:
                return
            ahead = runs_ahead(self._device) and dist.group.WORLD is self._job.world
            self._failed_at = self._position()
            self._failure = verdict + _DISCARD if ahead else verdict
            if ahead and not self._waits and not self._exiting:
                internals.raise_in_main_thread(PeerError(self._failure))
            self._stop.set()

    def _error(self) -> PeerError:
        self._progress += 1
        if runs_ahead(self._device) and self._thread.is_alive():
            self._aborted.wait(EXIT_SECONDS)  # or a handler that touches the device would hang
        return PeerError(self._failure)

    def _abort(self) -> None:
        made, ahead = self._job.made(), runs_ahead(self._device)
        groups = self._job.process_groups()
        aborts = [each.abort for each in made if hasattr(each, "abort") and each not in groups]
        if ahead and dist.group.WORLD is self._job.world:
            groups = c10d.all_groups()  # the user's kernels would hold up the device too
            c10d.abandon(groups)
            if not self._exiting:  # now, in case a backend ends the process before Python can
                self._report()
        time.sleep(TICK_SECONDS)  # for all ranks to hear the verdict
        # All at once, since one communicator's abort can wait for the kernels of another.
        threads = list(map(_spawn, aborts + [partial(c10d.abort, each) for each in groups]))
        self._exit_unless(lambda: not any(thread.is_alive() for thread in threads))
        self._aborted.set()
        self._exit_unless(lambda: not (ahead or self._waits) or self._position() != self._failed_at)

    def _exit_unless(self, soon: Callable[[], bool]) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        while not soon():
            if time.monotonic() > deadline:
                self._exit()
            time.sleep(0.05)

    def _report(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            print(f"PeerError on rank {self._rank}: {self._failure}", file=sys.stderr, flush=True)
            sys.stdout.flush()

    def _exit(self) -> NoReturn:
        self._report()
        os._exit(1)

    def _before_exit(self) -> None:
        """Leave nothing on the device that `destroy_process_group` would wait for."""
        self._exiting, ranks = True, [self._rank]
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        pending = runs_ahead(self._device) and self._rolls and not self._stop.is_set()
        pending = pending and dist.group.WORLD is self._job.world
        if error is not None:
            summary = f"raised {type(error).__name__}: {error}".partition("\n")[0]
            summary = summary[:300].rstrip(".: ")
            for roll, _ in self._rolls:
                roll.leave(summary)
            if pending and self._stalled_seconds(PATIENCE_SECONDS):
                self._blame(ranks, summary, self._rank, dead=True)
            elif pending:
                self._fail(rollcall.gone(ranks, summary))
        elif pending:
            try:
                self.watch(self._widest(), self._synchronize)
            except PeerError:
                self._exit()  # an exit handler can't set the status in any other way
        if self._failure is not None:
            self._progress += 1
            self._thread.join()
            if runs_ahead(self._device) and error is not None:
                # Unloading an aborted backend may block, after our threads have ended.
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, 3 * EXIT_SECONDS)
        for roll, _ in self._rolls:
            roll.close()


def _spawn(call: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        with contextlib.suppress(RuntimeError):  # the device's errors are the main thread's
            call()

    thread = threading.Thread(target=run, name="isoshard-watchdog", daemon=True)
    thread.start()
    return thread


def _frames() -> dict[int, FrameType]:
    """Each thread's innermost frame.

    Python 3.11 may collect garbage inside this call, while it holds the lock on its list of
    threads. The process then deadlocks, or reads a frame that has returned (CPython's gh-106883).
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _stack() -> traceback.StackSummary:
    """The main thread's stack, continued by that of autograd's thread, if it is running hooks."""
    frames = _frames()
    stack = traceback.extract_stack(frames[threading.main_thread().ident or 0])
    if stack[-1].filename.startswith(os.path.join(_TORCH, "autograd")):
        for other in map(traceback.extract_stack, frames.values()):
            if other[0] != stack[0] and other[0].filename != threading.__file__:
                stack += other
    return stack


def _is_in_collective() -> bool:
    return _stack()[-1].filename.startswith(os.path.join(_TORCH, "distributed"))


def _whereabouts(libraries: tuple[str, ...]) -> str:
    """The innermost line outside `libraries`, and the function of theirs that is running."""
    stack = _stack()
    frame = next((f for f in reversed(stack) if not f.filename.startswith(libraries)), stack[-1])
    called = "" if frame is stack[-1] else f", inside {stack[-1].name}()"
    return f"{frame.filename}:{frame.lineno} in {frame.name}(){called}"
