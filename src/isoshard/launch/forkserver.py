"""The process that imports torch once and forks a rank on request.

It runs no tensor work and no threads, so forking it is safe. As the ranks' parent, it also
reports how each one ended, and ends them all when its own parent is gone.

`multiprocessing`'s fork server is one per process, with preloads and an environment fixed at first
use, and its children import the caller's script again. torch's elastic launcher imports torch anew
in every rank, which takes seconds, and cannot keep ranks for the next test.
"""

import atexit
import ctypes
import faulthandler
import gc
import json
import os
import shutil
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, NoReturn

# pytest imports this module on Windows too, where no rank is ever started.
STACK_SIGNAL = getattr(signal, "SIGUSR2", 0)
STOP_SIGNALS = signal.SIGTERM, getattr(signal, "SIGUSR1", 0)
_PR_SET_PDEATHSIG = 1
_PROBE_SECONDS = 60
_MAIN = """\
import json, sys
arguments, *sys.path[:] = sys.argv[1:]
from isoshard.launch.forkserver import main
main(*json.loads(arguments))
"""


class Descriptors(NamedTuple):
    """What the parent hands over for each rank."""

    status: int  # The server sends the pid and the skipped preloads here, then the exit code.
    channel: int  # The parent and the rank talk over this.
    stacks: int
    stdout: int
    stderr: int


class Link:
    """A rank's side of its connection with the parent."""

    def __init__(self, descriptors: Descriptors) -> None:
        self.channel = Connection(descriptors.channel)
        self._stacks = descriptors.stacks
        self.report_stacks()

    def report_stacks(self) -> None:
        """Write the Python stacks on a crash and on request, even while the GIL is held."""
        faulthandler.enable(self._stacks)
        faulthandler.register(STACK_SIGNAL, self._stacks)


def command(
    control: int, parent: int, folder: str, preload: list[str], skipped: list[str] | None = None
) -> list[str]:
    """The command line that runs `main` in a new interpreter, with this one's import path."""
    arguments = json.dumps([control, parent, folder, preload, skipped])
    # Without -P, a `json.py` in the working folder would be imported.
    return [sys.executable, "-P", "-c", _MAIN, arguments, *map(str, sys.path)]


def main(
    control: int, parent: int, folder: str, preload: list[str], skipped: list[str] | None
) -> None:
    """Serve until the parent is gone. In a forked rank, run what the parent sends and return."""
    # Registered first, so run last: unloading torch would take longer than most ranks live.
    atexit.register(_exit_now)
    _on_parent_death(signal.SIGKILL)
    # Slurm and systemd signal every process of a job, and the ranks must live on until they save.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    gc.disable()  # Imports make little garbage, and looking for it is a third of their time.
    if (to_skip := _import_all(preload, skipped)) is not None:
        os.execv(sys.executable, command(control, parent, folder, preload, to_skip))
    _on_parent_death(0)
    gc.freeze()  # Collecting would copy the pages that ranks share.
    gc.enable()
    _keep_from_cleaners(folder)
    descriptors = _fork_on_request(socket.socket(fileno=control), parent, skipped or [])
    if descriptors is None:
        shutil.rmtree(folder, ignore_errors=True)  # The parent may have been killed.
        return
    _on_parent_death(signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.close(descriptors.status)
    for source, target in ((descriptors.stdout, 1), (descriptors.stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    for stream in (sys.stdout, sys.stderr):  # Whole lines, so that ranks' output does not mingle.
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    link = Link(descriptors)
    link.channel.recv()(link)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # Missing, broken or closed.
            stream.flush()


def kill_group(pid: int) -> None:
    """End a rank together with whatever it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _import_all(names: list[str], skipped: list[str] | None) -> list[str] | None:
    """Import modules. If that initializes the accelerator, return what a new server must skip.

    The test takes a moment, so the first server, whose `skipped` is None, makes it only at the
    end. Its successors make it after each import, to find the module.
    """
    # Makes `torch.cuda.is_available()`, which many imports call, leave the driver alone.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    searching = skipped is not None and _forks_can_use_accelerator()  # Else no import is to blame.
    for name in names:
        if name in sys.modules or name in (skipped or ()):
            continue
        import_module(name)
        if threading.active_count() > 1:
            print(f"Importing {name} starts a thread, so it cannot be preloaded for forking.")
            _exit_now()
        if searching and not _forks_can_use_accelerator():
            return [*(skipped or ()), name]
    return None if skipped is not None or _forks_can_use_accelerator() else []


def _forks_can_use_accelerator() -> bool:
    """Try it in a fork. torch's own flag would miss a driver that another library started."""
    import torch

    from isoshard.runtime.device import built_type

    if built_type() == "cpu":
        return True
    if (pid := os.fork()) == 0:
        signal.alarm(_PROBE_SECONDS)
        try:
            if torch.accelerator.is_available():
                torch.accelerator.current_device_index()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _fork_on_request(control: socket.socket, parent: int, skipped: list[str]) -> Descriptors | None:
    """Return a rank's descriptors in each child, and None in the server when it is done."""
    ranks: dict[int, Connection] = {}
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(STACK_SIGNAL, signal.SIG_IGN)
    # The parent's own forks may hold the socket open, so its closing is not the only sign.
    while os.getppid() == parent:
        ready = wait([control, woken], timeout=0.5)
        if woken in ready:
            woken.recv(4096)
            _reap(ranks)
        if control not in ready:
            continue
        _, received, _, _ = socket.recv_fds(control, 1, len(Descriptors._fields))
        if not received:
            break
        descriptors = Descriptors(*received)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (control, woken, waker):
                inherited.close()
            for status in ranks.values():
                status.close()
            return descriptors
        ranks[pid] = Connection(descriptors.status)
        for descriptor in descriptors[1:]:
            os.close(descriptor)
        with suppress(OSError):
            os.setpgid(pid, pid)  # Also here, so that the group exists before its id is known.
        with suppress(OSError):
            ranks[pid].send((pid, skipped))
    for pid in ranks:
        kill_group(pid)
    for pid in ranks:
        os.waitpid(pid, 0)
    return None


def _keep_from_cleaners(folder: str) -> None:
    """systemd removes temporary files after some days, but leaves a locked folder alone."""
    import fcntl  # Windows lacks it.

    with suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)


def _reap(ranks: dict[int, Connection]) -> None:
    for pid in list(ranks):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            kill_group(pid)
            with ranks.pop(pid) as connection, suppress(OSError):
                connection.send(os.waitstatus_to_exitcode(status))


def _on_parent_death(signum: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signum))


def _exit_now() -> NoReturn:
    flush_output()
    os._exit(1 if hasattr(sys, "last_value") else 0)
