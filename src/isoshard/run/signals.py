"""Noting the signals that ask a run to save and stop."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def noting(note: Callable[[int], None]) -> Iterator[None]:
    """During the block, SIGTERM and SIGUSR1 only call `note` with their number."""
    pid = os.getpid()
    previous: dict[signal.Signals, Any] = {}

    def handle(number: int, frame: object) -> None:
        if os.getpid() != pid:  # A forked worker must still end when it is told to.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        note(number)
        # Launchers signal a DataLoader's workers too, and its handler would raise inside the step.
        if callable(signal.getsignal(signal.SIGCHLD)):
            previous.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, lambda *_: None))

    with suppress(ValueError):  # Only the main thread can have signals.
        for number in signal.SIGTERM, signal.SIGUSR1:
            previous[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)  # None if C code had set it
