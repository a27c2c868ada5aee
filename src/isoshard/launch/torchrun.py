"""A worker of a job that torchrun restarts.

torchrun starts a fixed number of workers on each host, and starts them again after any failure.
So workers that are not wanted wait as idle processes, and an error that would repeat ends the job
by a SIGTERM to each host's torchrun. It does not notice a silent host, so workers send heartbeats.
"""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from isoshard.launch.failure import Failure
from isoshard.launch.forkserver import flush_output
from isoshard.launch.lease import Lease
from isoshard.launch.restarts import (
    SILENCE_SECONDS,
    Standing,
    choose,
    end_torchrun,
    ignore_stop_signals,
    remove_claimed,
)
from isoshard.launch.spawn import check_seconds
from isoshard.layout.spec import Layout
from isoshard.runtime import environment
from isoshard.runtime.job import close_job, meet

T = TypeVar("T")

_BEAT_SECONDS = 0.5
# For the main thread to end by itself and show its error, once the attempt is over.
_GRACE_SECONDS = 3.0
_AGENT_STORE, _UNSHARE = "TORCHELASTIC_USE_AGENT_STORE", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


class Ending(StrEnum):
    """How a worker's part in an attempt ended. The attempt's is the first here that any had."""

    FAULT = "fault"  # restart, and wait for nobody
    FINAL = "final"  # end the job with an error
    LOST = "lost"  # a peer: FINAL if that one soon says so, or else FAULT
    PAUSED = "paused"  # restart, unless torchrun itself is leaving
    DONE = "done"


def elastic(
    fn: Callable[..., T],
    *args: Any,
    layout: Layout | None = None,
    max_silence: float = SILENCE_SECONDS,
) -> T:
    """Call `fn(*args)` as one rank of a job that `torchrun --max-restarts N` restarts.

    Call this before there is a process group. A worker that failed an audit, whose device keeps
    failing, or that the layout can't use, waits for the others and then exits. Under any other
    launcher this only calls `fn`.

    Args:
        layout: What `fn` passes through `Layout.refit`. `fn` gets a rank count that suits it.
        max_silence: The seconds after which a worker that sends no heartbeat counts as lost.
            After a fault, a process that has not exited in that time is killed.
    """
    max_silence = check_seconds("max_silence", max_silence)
    if not environment.torchrun_restarts():
        return fn(*args)
    worker = _ElasticWorker(max_silence)
    try:
        is_wanted = worker.join(layout or Layout())
        result = fn(*args) if is_wanted else None
        close_job()  # while the store is still there
    except BaseException as error:
        worker.leave(worker.ending_of(error))
        raise
    if worker.leave(Ending.DONE) is not Ending.DONE:
        sys.exit(1)
    if not is_wanted:
        sys.exit(0)
    return result  # type: ignore[return-value]


class _ElasticWorker:
    def __init__(self, silence: float) -> None:
        if dist.is_initialized():
            raise RuntimeError("isoshard.elastic chooses the ranks, so call it before init.")
        if (folder := environment.job_folder()) is None:
            raise RuntimeError("Restarts keep notes in torchrun's --log-dir. Leave that flag out.")
        # LOCAL_RANK is 0 on every worker under --virtual-local-rank.
        slot = Path(os.environ[environment.ERROR_FILE]).parent.name
        self._folder, self._note = folder, folder / f"standing-{slot}"
        self._note.touch()
        self._standing = Standing(self._note.read_text() or Standing.GOOD)
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._parent, self._start = os.getppid(), time.monotonic()
        self._silence = silence
        self._deadline = self._start + 3 * silence  # Some workers take longer to start.
        self._own: Ending | None = None
        self._all = Ending.FAULT
        self._has_met, self._left_at = False, math.inf
        self._left, self._over = threading.Event(), threading.Event()
        self._reaper = threading.Thread(target=self._reap, name="isoshard-reaper", daemon=True)
        self._reaper.start()

    def join(self, layout: Layout) -> bool:
        """Number the wanted workers anew, and say whether this is one."""
        if self._rank == 0 and os.environ["GROUP_WORLD_SIZE"] != "1" and os.getenv(_UNSHARE) != "1":
            _say(f"Warning: torchrun can't replace or add a host unless you set {_UNSHARE}=1.")
        hosts, standings = self._meet()
        wanted = choose(standings, layout)
        if self._rank not in wanted:
            ignore_stop_signals()  # Its silence would cut the others' save short.
            is_suspect = self._standing in (Standing.DOUBTED, Standing.BARRED)
            why = f"it {self._standing}" if is_suspect else f"the layout takes {len(wanted)} ranks"
            _say(f"Worker {self._rank} waits idle, because {why}.")
            self._record(self._standing.rested())
            return False
        self._record(Standing.GOOD)  # until it fails
        os.environ["RANK"] = str(wanted.index(self._rank))
        os.environ["WORLD_SIZE"] = str(len(wanted))
        os.environ["LOCAL_WORLD_SIZE"] = str([hosts[n] for n in wanted].count(hosts[self._rank]))
        return True

    def ending_of(self, error: BaseException) -> Ending:
        status = error.code if isinstance(error, SystemExit) else 1
        if status in (0, None):
            return Ending.DONE
        # torchrun also sends SIGTERM to restart, and to one host alone if that host must leave.
        if status == 128 + signal.SIGTERM:
            return Ending.PAUSED
        failure = Failure.from_exception(self._rank, error)
        if int(os.environ["RANK"]) in failure.suspects:
            self._record(Standing.BARRED)
        elif failure.is_local:
            self._record(self._standing.after(time.monotonic() - self._start, failed=True))
        if failure.lost_peer:
            return Ending.LOST
        is_interrupt = isinstance(error, KeyboardInterrupt)  # for this host alone
        return Ending.FINAL if failure.repeats and not is_interrupt else Ending.FAULT

    def leave(self, ending: Ending) -> Ending:
        """Tell the others, and return the attempt's ending."""
        if ending is not Ending.DONE:
            ignore_stop_signals()  # This process is ending, and has an error to show.
        self._own, self._left_at = ending, time.monotonic()
        self._left.set()
        if not self._has_met:
            self._over.set()
        self._reaper.join()
        return self._all

    def _meet(self) -> tuple[list[str], list[Standing]]:
        """Each worker's host and standing."""
        timeout = timedelta(seconds=3 * self._silence)
        serves = self._rank == 0 and os.environ[_AGENT_STORE] != "True"
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._server = dist.TCPStore(*address, None, serves, timeout, wait_for_workers=False)
        os.environ[_AGENT_STORE] = "True"  # The new rank 0 must not serve another.
        store: dist.Store = dist.PrefixStore(f"isoshard-workers-{self._size}", self._server)
        mine = f"{os.environ['GROUP_RANK']} {self._standing}"
        store, lines = meet(store, range(self._size), self._rank, timeout, mine)
        threading.Thread(target=self._beat, args=[store], name="isoshard-beat", daemon=True).start()
        self._has_met = True
        entries = [line.split(" ", 1) for line in lines]
        return [host for host, _ in entries], [Standing(standing) for _, standing in entries]

    def _record(self, standing: Standing) -> None:
        with suppress(OSError):  # A full disk must not keep this worker from leaving.
            self._note.write_text(standing)

    def _beat(self, store: Any) -> None:
        """Listen to the next worker until all have arrived. Any call to the store can block."""
        last_heard, has_arrived = 0, False
        with suppress(RuntimeError):  # The store has gone.
            while not store.check([Ending.FAULT]) and store.add("arrived", 0) < self._size:
                store.add(f"beats/{self._rank}", 1)
                heard = store.add(f"beats/{(self._rank + 1) % self._size}", 0)
                if heard > last_heard and time.monotonic() < self._deadline:
                    last_heard, self._deadline = heard, time.monotonic() + self._silence
                if time.monotonic() > self._deadline:
                    store.set(Ending.FAULT, "")
                elif not has_arrived and (ending := self._verdict(store.check([Ending.FINAL]))):
                    store.set(ending, "")
                    has_arrived = store.add("arrived", 1) > 0
                else:
                    time.sleep(_BEAT_SECONDS)
            self._all = next(each for each in Ending if store.check([each]))
            # The store ends with the first worker or its torchrun, so that one leaves last.
            store.add("departed", 1)
            while self._rank == 0 and self._all is not Ending.FAULT:
                if store.add("departed", 0) == self._size:
                    break
                time.sleep(0.05)
        self._over.set()

    def _verdict(self, is_final: bool) -> Ending | None:
        """What to tell the others, or None if it is too early."""
        if is_final:  # A rank that waits for the one that failed never arrives by itself.
            self._left.wait(_GRACE_SECONDS)
            return Ending.FINAL if self._own in (None, Ending.LOST) else self._own
        if self._own is Ending.LOST:
            return Ending.FAULT if time.monotonic() > self._left_at + _GRACE_SECONDS else None
        return self._own

    def _reap(self) -> None:
        """Once the attempt is over, end this process, wherever its main thread is blocked."""
        lease, grace = Lease(), _GRACE_SECONDS
        while (seconds := self._deadline + 2 * _BEAT_SECONDS - time.monotonic()) > 0:
            lease.renew(seconds + 1)
            is_over = self._over.wait(_BEAT_SECONDS)
            if os.getppid() != self._parent:  # torchrun was killed, so save and stop.
                self._parent, grace = os.getppid(), self._silence
                os.kill(os.getpid(), signal.SIGTERM)
            if is_over:
                break
        if time.monotonic() > self._deadline:
            following = (self._rank + 1) % self._size
            _say(f"Worker {self._rank} hears no heartbeat from worker {following}, and leaves.")
            grace = 0  # The job may have gone on without this host, which must write no more.
        lease.renew(grace + self._silence)  # Exiting can block on a lost peer too.
        has_left = self._left.wait(grace)
        if self._all is not Ending.FAULT:
            lease.cancel()
        if self._all is Ending.FINAL:
            end_torchrun()
        is_last = os.environ["TORCHELASTIC_RESTART_COUNT"] == os.environ[environment.MAX_RESTARTS]
        if self._all in (Ending.DONE, Ending.FINAL) or (self._all is Ending.FAULT and is_last):
            remove_claimed(self._folder)
        if not has_left:
            flush_output()
            os._exit(1)


def _say(line: str) -> None:
    with suppress(OSError):  # torchrun may have taken the pipe with it.
        print(line, file=sys.stderr)
