"""Whether ranks start again after a failure, and which of them."""

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from isoshard.launch.failure import RankError
from isoshard.layout.spec import Layout
from isoshard.runtime.environment import ERROR_FILE, job_folder
from isoshard.runtime.errors import name_ranks

SILENCE_SECONDS = 60.0
_TORCHRUN = {"torchrun", "torch.distributed.run"}


class Restarts:
    """Those of one `spawn`. A slot is a rank's number at the first start, and so names a device."""

    def __init__(self, ranks: int, most: int, layout: Layout) -> None:
        self.slots = tuple(range(ranks))  # those of the present attempt
        self._trusted = set(self.slots)
        self._lost: set[int] = set()  # in the last attempt that each was in
        self._count, self._most, self._layout = 0, most, layout

    def after(self, error: RankError) -> bool:
        """Choose the next attempt's slots, or return False if there is to be none."""
        causes = [each for each in error.failures if not each.lost_peer]
        repeats = error.timeout is not None or (causes and all(each.repeats for each in causes))
        if repeats or self._count == self._most:
            return False
        self._trusted -= {self.slots[rank] for each in causes for rank in each.suspects}
        lost = {self.slots[each.rank] for each in causes if not each.repeats}
        if len(lost) == len(self.slots):  # as after an audit, or if the fork server was killed
            lost = set()
        try:
            slots = self._usable(self._trusted)
        except ValueError as reason:
            print(f"Can't restart without the ranks that failed audits. {reason}", file=sys.stderr)
            return False
        # A slot that is lost twice in a row sits one attempt out, if the others can do without it.
        with suppress(ValueError):
            slots = self._usable(self._trusted - (lost & self._lost))
        self._lost = lost | (self._lost - set(self.slots))
        self.slots = slots
        self._count += 1
        cause = str(error).partition("\n")[0].removesuffix(".")
        print(
            f"{cause}. Restart {self._count} of {self._most}, with {name_ranks(slots)} of the "
            "first start.",
            file=sys.stderr,
        )
        return True

    def _usable(self, slots: set[int]) -> tuple[int, ...]:
        return tuple(sorted(slots)[: self._layout.usable(len(slots))])


def claim(snapshots: Path) -> None:
    """Tell this host's launcher of a run's snapshot folder, which it removes when it gives up."""
    if folder := job_folder():
        with suppress(FileExistsError):
            (folder / f"{snapshots.name}.claim").symlink_to(snapshots)


def is_claimed(snapshots: Path) -> bool:
    """Whether earlier ranks of this host's launcher started that run.

    torchrun's restart count can't tell. It misses a change of hosts, and counts refused starts.
    """
    folder = job_folder()
    return folder is not None and (folder / f"{snapshots.name}.claim").is_symlink()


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
                names = {os.path.basename(word) for word in parent.cmdline()[1:3]}
                if names & _TORCHRUN and parent.exe() == psutil.Process().exe():
                    parent.terminate()
                return


def ignore_stop_signals() -> None:
    for signum in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(signum, signal.SIG_IGN)
