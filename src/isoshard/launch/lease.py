"""A time at which the kernel kills this process, unless the process puts it off.

A thread could not do this for a process that is stopped or frozen. Once that wakes, its other
threads would go on writing to a folder that the job's new ranks are using.
"""

import ctypes
import math
import signal
import struct
import sys
import time

_SIGEV_SIGNAL = 0


class Lease:
    """Outside Linux it does nothing."""

    def __init__(self) -> None:
        self._timer = ctypes.c_void_p()
        self._library = ctypes.CDLL("librt.so.1") if sys.platform == "linux" else None
        event = struct.pack("Pii", 0, signal.SIGKILL, _SIGEV_SIGNAL).ljust(64, b"\0")
        timer = ctypes.byref(self._timer)
        if self._library and self._library.timer_create(time.CLOCK_BOOTTIME, event, timer):
            self._library = None  # A sandbox may forbid timers.

    def renew(self, seconds: float) -> None:
        self._set(max(math.ceil(seconds), 1))

    def cancel(self) -> None:
        self._set(0)

    def _set(self, seconds: int) -> None:
        if self._library:
            self._library.timer_settime(self._timer, 0, struct.pack("4l", 0, 0, seconds, 0), None)
