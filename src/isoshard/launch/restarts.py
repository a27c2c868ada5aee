"""Whether ranks start again after a failure, and which of them."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

import psutil

from isoshard.launch.failure import RankError
from isoshard.launch.forkserver import STOP_SIGNALS
from isoshard.layout.spec import Layout
from isoshard.runtime.environment import ERROR_FILE, job_folder
from isoshard.runtime.errors import name_ranks

SILENCE_SECONDS = 60.0
# A slot that fails again after this long has not failed for the same reason.
_PROBATION_SECONDS = 600.0
_TORCHRUN = {"torchrun", "torch.distributed.run"}
_claimed_here: set[Path] = set()


class Standing(StrEnum):
    """What earlier attempts say about a slot: a rank's number on its host, and so a device."""

    GOOD = "good"
    FAILED = "failed"  # in the last attempt that it was in
    DOUBTED = "failed twice in a row"  # It sits one attempt out, if the job can do without it.
    BARRED = "failed an audit"

    def after(self, seconds: float, *, failed: bool) -> "Standing":
        """After an attempt that it was in, and that lasted so long."""
        if not failed:
            return Standing.GOOD
        is_again = self is not Standing.GOOD and seconds < _PROBATION_SECONDS
        return Standing.DOUBTED if is_again else Standing.FAILED

    def rested(self) -> "Standing":
        """After an attempt that it sat out."""
        return Standing.FAILED if self is Standing.DOUBTED else self


def choose(standings: Sequence[Standing], layout: Layout) -> tuple[int, ...]:
    """The slots of an attempt.

    Raises:
        ValueError: No layout of those that may be used keeps the bits.
    """
    slots = [slot for slot, each in enumerate(standings) if each is not Standing.BARRED]
    steady = [slot for slot in slots if standings[slot] is not Standing.DOUBTED]
    with suppress(ValueError):
        return tuple(steady[: layout.usable(len(steady))])
    return tuple(slots[: layout.usable(len(slots))])


class Restarts:
    """Those of one `spawn`."""

    def __init__(self, ranks: int, most: int, layout: Layout) -> None:
        self.slots = tuple(range(ranks))  # those of the present attempt
        self._standings = [Standing.GOOD] * ranks
        self._count, self._most, self._layout = 0, most, layout
        self._start = time.monotonic()

    def after(self, error: RankError) -> bool:
        """Choose the next attempt's slots, or return False if there is to be none."""
        causes = [each for each in error.failures if not each.lost_peer]
        repeats = error.timeout is not None or (causes and all(each.repeats for each in causes))
        if repeats or self._count == self._most:
            return False
        seconds, self._start = time.monotonic() - self._start, time.monotonic()
        standings = [each.rested() for each in self._standings]
        for rank, slot in enumerate(self.slots):
            failed = any(each.rank == rank and each.is_local for each in causes)
            standings[slot] = standings[slot].after(seconds, failed=failed)
            if any(rank in each.suspects for each in causes):
                standings[slot] = Standing.BARRED
        try:
            self.slots, self._standings = choose(standings, self._layout), standings
        except ValueError as reason:
            print(f"Can't restart without the ranks that failed audits. {reason}", file=sys.stderr)
            return False
        self._count += 1
        cause = str(error).partition("\n")[0].removesuffix(".")
        print(
            f"{cause}. Restart {self._count} of {self._most}, with {name_ranks(self.slots)} of "
            "the first start.",
            file=sys.stderr,
        )
        return True


def claim(snapshots: Path) -> None:
    """Tell this host's launcher of a run's snapshot folder, which it removes when it gives up."""
    if folder := job_folder():
        _claimed_here.add(link := folder / f"{snapshots.name}.claim")
        with suppress(FileExistsError):
            link.symlink_to(snapshots)


def is_claimed(snapshots: Path) -> bool:
    """Whether earlier ranks of this host's launcher started that run.

    torchrun's restart count can't tell. It misses a change of hosts, and counts refused starts.
    """
    if (folder := job_folder()) is None:
        return False
    link = folder / f"{snapshots.name}.claim"
    return link.is_symlink() and link not in _claimed_here


def remove_claimed(folder: Path) -> None:
    for link in folder.glob("*.claim"):
        shutil.rmtree(link.readlink(), ignore_errors=True)


def end_torchrun() -> None:
    """Stop this worker's torchrun, which no exit status can keep from restarting."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            # A shell between the two has the worker's variables.
            if parent.environ().get(ERROR_FILE) != os.environ.get(ERROR_FILE):
                # If torchrun has ended, this is whatever adopted the worker, and is left alone.
                names = {os.path.basename(word) for word in parent.cmdline()[1:4]}
                if names & _TORCHRUN and parent.exe() == psutil.Process().exe():
                    parent.terminate()
                return


def ignore_stop_signals() -> None:
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
