"""The parent's handles on the fork server and on the ranks that it forks."""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any, ClassVar

from isoshard.launch import forkserver, measuring
from isoshard.launch.failure import stacks_in
from isoshard.launch.forkserver import STACK_SIGNAL, Link, flush_output, kill_group
from isoshard.launch.measuring import Measurement

# Importing and connecting do not count towards a time limit, but may not take longer than this.
STARTUP_SECONDS = 180.0
_PRELOAD = (
    "numpy.random",
    "torch.distributed.tensor",
    "torch._dynamo",  # Every optimizer imports it.
    "isoshard.launch.rendezvous",
    "isoshard.launch.spawn",
    "isoshard.run.training",  # With the engine and checkpoints, so that a restart imports little.
    "isoshard.optim",
)


@dataclass(eq=False)
class Rank:
    """One process. It runs the function it was started with, which holds the other end."""

    number: int
    pid: int
    _status: Connection
    _channel: Connection
    _dump: IO[bytes]
    output: dict[str, IO[bytes]]  # By stream, the file that catches it, if any does.
    exitcode: int | None = None
    coverage: Measurement | None = field(default_factory=Measurement.of_this_process)

    @property
    def connections(self) -> list[Connection]:
        """What to wait on for this rank's next message or its end."""
        return [each for each in (self._channel, self._status) if not each.closed]

    @property
    def available(self) -> bool:
        """Whether the rank is alive and has not been dismissed."""
        return not self._channel.closed and not self.wait(0)

    def send(self, message: object) -> None:
        with suppress(OSError):  # `receive` reports the death.
            self._channel.send(message)

    def receive(self) -> list[Any]:
        """The messages that have arrived. If `exitcode` is set afterwards, they are the last."""
        self.wait(0)
        messages = []
        try:
            while self._channel.poll():
                messages.append(self._channel.recv())
        except (EOFError, OSError):
            self._channel.close()
        return messages

    def wait(self, seconds: float) -> bool:
        """Wait for the process to end, and say whether it has."""
        if self.exitcode is None and self._status.poll(max(seconds, 0)):
            try:
                self.exitcode = self._status.recv()
            except (EOFError, OSError):  # The server was killed.
                kill_group(self.pid)
                self.exitcode = -signal.SIGKILL
        return self.exitcode is not None

    def signal(self, signum: int) -> None:
        if self.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signum)

    def stack(self) -> str:
        """Where the rank is, or where it was when it crashed. Empty if it cannot say."""
        self.signal(STACK_SIGNAL)
        text, deadline = "", time.monotonic() + 3
        while True:
            ended, before = self.wait(0.05), text
            text = _text_of(self._dump)
            if ended or (text and text == before) or time.monotonic() > deadline:
                return stacks_in(text)

    def take_output(self) -> dict[str, str]:
        taken = {name: _text_of(file) for name, file in self.output.items()}
        for file in self.output.values():
            file.truncate(file.seek(0))  # The rank's copy shares this position.
        return taken

    def dismiss(self) -> None:
        """Tell the rank to leave, by hanging up."""
        if not self._channel.closed:
            # Closing alone is not seen while a fork of this process holds a copy.
            with suppress(OSError), socket.socket(fileno=os.dup(self._channel.fileno())) as copy:
                copy.shutdown(socket.SHUT_RDWR)
            self._channel.close()

    def kill(self) -> None:
        if self.exitcode is None:
            kill_group(self.pid)

    def close(self) -> None:
        if self._status.closed:
            return
        self.kill()
        if not self.wait(10):  # Stuck in a driver, say. It has its SIGKILL.
            self.exitcode = -signal.SIGKILL
        for resource in (self._channel, self._status, self._dump):
            resource.close()
        for file in self.output.values():
            file.close()
        if self.coverage:
            self.coverage.merge()


def dismiss(ranks: Collection[Rank], patience: float) -> None:
    """Give ranks `patience` seconds to leave by themselves."""
    deadline = time.monotonic() + patience
    for rank in ranks:
        rank.dismiss()
    for rank in ranks:
        rank.wait(deadline - time.monotonic())


def end(ranks: Collection[Rank], patience: float = 0) -> None:
    """Dismiss ranks, and kill those that stay."""
    try:
        dismiss(ranks, patience)
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.close()


class Launcher:
    """Starts ranks from a fork server, which it starts on first need.

    `spawn` uses the innermost launcher that is open, or else one of its own. So
    `with Launcher():` around several calls makes them share one import of torch.
    """

    _open: ClassVar[list["Launcher"]] = []

    def __init__(self, preload: Iterable[str] = ()) -> None:
        self.by_value: set[str] = set()  # Modules that ranks receive in pickles, not by import.
        self.skipped: list[str] = []  # Preloads left out because they initialize the accelerator.
        self._preload = [*_PRELOAD, *preload]
        self.environment = dict(os.environ)  # For the server, and so for what imports read.
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket
        self.folder: str  # For stores. Only this user can enter it, and it goes with the server.
        self._owner = os.getpid()
        self._lock = threading.Lock()

    def __enter__(self) -> "Launcher":
        self._open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open.remove(self)
        self.close()

    @classmethod
    def innermost(cls) -> "Launcher | None":
        """The one that this process opened last, if it is still open."""
        return cls._open[-1] if cls._open and cls._open[-1]._owner == os.getpid() else None

    @classmethod
    def current(cls) -> AbstractContextManager["Launcher"]:
        """The innermost open launcher, or one that lasts for this block."""
        return nullcontext(launcher) if (launcher := cls.innermost()) else closing(cls())

    def device_type(self, asked: Any, ranks: int) -> str:
        from isoshard.launch.rendezvous import check

        return self.choose_device(ranks) if asked is None else check(asked, ranks)

    def choose_device(self, ranks: int) -> str:
        """The device type for ranks whose caller named none."""
        from isoshard.launch.rendezvous import accelerators, can_share

        kind, count = accelerators()
        if 0 < count < ranks:
            share = f", or {kind!r} to have them share" if can_share(kind) else ""
            warnings.warn(
                f"{ranks} ranks need {ranks} {kind} devices and this host has {count}, so they "
                f"run on CPU. Choose the device 'cpu' to say that this is meant{share}.",
                stacklevel=2,
            )
        return kind if count >= ranks else "cpu"

    def warm_up(self) -> None:
        """Start the server if it is not running, without waiting for its imports."""
        if os.name != "posix":
            raise NotImplementedError("Starting local ranks needs fork. On Windows, use WSL.")
        with self._lock:
            # The server never writes, so the socket is readable only once it has ended.
            if self._server and not wait([self._control], 0):
                return
            if self._server is None:
                self.folder = tempfile.mkdtemp(prefix="isoshard-")
            self._end_server()
            self._control, theirs = socket.socketpair()
            self._log = _scratch()
            with theirs:
                self._server = subprocess.Popen(
                    forkserver.command(theirs.fileno(), os.getpid(), self.folder, self._preload),
                    env={"OMP_NUM_THREADS": "1", **self.environment},
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the parent, which ends the ranks.
                )

    def start(self, number: int, main: Callable[[Link], None], *, capture: bool = False) -> Rank:
        """Fork a rank that runs `main` in this process's environment, folder and import path."""
        self.warm_up()
        flush_output()  # What this process has printed comes before what the rank prints.
        (status, their_status), (channel, their_channel) = Pipe(), Pipe()
        dump = _scratch()
        output = {"stdout": _scratch(), "stderr": _scratch()} if capture else {}
        try:
            with their_status, their_channel:
                descriptors = [each.fileno() for each in (their_status, their_channel, dump)]
                descriptors += [file.fileno() for file in output.values()] or [1, 2]
                socket.send_fds(self._control, [b"\0"], descriptors)
            if not status.poll(STARTUP_SECONDS):
                raise TimeoutError
            pid, self.skipped = status.recv()
            rank = Rank(number, pid, status, channel, dump, output)
        except (EOFError, OSError) as error:
            for file in dump, *output.values():
                file.close()
            log = _text_of(self._log)
            self.close()
            raise RuntimeError(
                f"The server that starts ranks failed:\n{log or repr(error)}"
            ) from None
        context = (dict(os.environ), os.getcwd(), sys.path, sys.argv)
        rank.send(partial(_enter, pickle.dumps(main), *context, rank.coverage))
        return rank

    def close(self) -> None:
        if self._server is not None:
            self._end_server()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _end_server(self) -> None:
        if self._server is None:
            return
        server, self._server = self._server, None
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        with suppress(subprocess.TimeoutExpired):
            server.wait(0.5)  # It may still be importing.
        server.kill()
        server.wait()
        self._control.close()
        self._log.close()


def _scratch() -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0)


def _text_of(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


def set_environment(variables: dict[str, str]) -> None:
    for name in set(os.environ) - set(variables):
        del os.environ[name]
    os.environ.update(variables)


def save_work() -> None:
    """In a rank: write out its output and coverage, since it may be killed from here on."""
    flush_output()
    measuring.save()


def _enter(
    main: bytes,  # Pickled, since its module may need `path`.
    environment: dict[str, str],
    folder: str,
    path: list[str],
    argv: list[str],
    coverage: Measurement | None,
    link: Link,
) -> None:
    set_environment(environment)
    os.chdir(folder)
    sys.path[:], sys.argv[:] = path, argv
    tempfile.tempdir = None  # Cached from the server's environment.
    if coverage:
        coverage.start()
    try:
        pickle.loads(main)(link)
    finally:
        measuring.save()
