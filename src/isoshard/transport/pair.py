"""A connection between two processes of different jobs, which fails without harming either job."""

import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.layout import cuts
from isoshard.runtime import environment
from isoshard.runtime.errors import PeerError
from isoshard.runtime.job import LEAVE_ERRORS_TO_US, Job
from isoshard.transport.links import GlooLink
from isoshard.transport.watchdog import TICK_SECONDS, runs_ahead

# A view, and the dtype in which it travels.
Piece = tuple[Tensor, torch.dtype]
_TENSORS = 3  # a tag that `GlooLink` leaves free
_HOST_BYTES = 2 << 20  # a longer message would miss the cache, and fault in fresh pages


class Pair(GlooLink):
    """Messages go over Gloo, and tensors from side 0 to side 1 over the backend of `device`."""

    def __init__(
        self, store: dist.Store, side: int, listener: Any, device: torch.device, timeout: timedelta
    ) -> None:
        super().__init__(cast(Job, SimpleNamespace(timeout=timeout)), store, side, listener)
        self._device, self._backend, self._timeout = device, self._pair, timeout
        if runs_ahead(device):
            kind = getattr(
                dist, f"ProcessGroup{dist.get_default_backend_for_device(device).upper()}"
            )
            with environment.overridden(LEAVE_ERRORS_TO_US):
                self._backend = kind(dist.PrefixStore("tensors", store), side, 2, timeout)
            # The first transfer connects, and would block the host if the peer had died by then.
            list(self.transfer([(torch.zeros(1, device=device), torch.float32)], 4))

    def transfer(self, pieces: Sequence[Piece], limit: int) -> Iterator[bool]:
        """Send or fill `pieces` through a buffer of `limit` bytes, and yield while it travels."""
        sends = self._peer == 1
        limit = limit if runs_ahead(self._device) else min(limit, _HOST_BYTES)
        parts = [(part, dtype) for view, dtype in pieces for part in _split(view, dtype, limit)]
        sizes = [cuts.round_up(part.numel() * dtype.itemsize, 16) for part, dtype in parts]
        runs = cuts.merge([(None, size) for size in sizes], limit)
        longest = max((sum(sizes[index] for index in run) for run in runs), default=0)
        buffer = torch.empty(longest, dtype=torch.uint8, device=self._device)
        for run in runs:
            starts, end = cuts.offsets([sizes[index] for index in run])
            copies = [
                (part, buffer[start:].view(dtype)[: part.numel()].view(part.shape))
                for start, (part, dtype) in zip(starts, parts[run[0] : run[-1] + 1], strict=True)
            ]
            if sends:
                for part, place in copies:
                    place.copy_(part)
            start = self._backend.send if sends else self._backend.recv
            work = start([buffer[:end]], self._peer, _TENSORS)
            yield True
            self._wait(work)
            if not sends:
                for part, place in copies:
                    part.copy_(place)

    def abort(self) -> None:
        super().abort()
        if self._backend is not self._pair:
            self._backend.abort()

    def _finish(self, work: dist.Work) -> None:
        """If the peer goes while a message is under way, Gloo's wait lasts until its timeout.

        Nothing can interrupt that wait, so it is left to a thread.
        """
        errors: list[RuntimeError] = []

        def wait() -> None:
            try:
                work.wait(self._job.timeout)
            except RuntimeError as error:
                errors.append(error)

        (waiter := threading.Thread(target=wait, daemon=True)).start()
        waiter.join(TICK_SECONDS)
        while waiter.is_alive():
            is_gone = self.is_broken()
            waiter.join(TICK_SECONDS)  # its last message may have arrived
            if is_gone and waiter.is_alive():
                raise PeerError("its transfer did not finish")
        if errors:
            raise errors.pop()

    def _wait(self, work: dist.Work) -> None:
        """An accelerator's transfer waits forever for a dead peer, so Gloo is asked about it."""
        if not runs_ahead(self._device):
            self._finish(work)
            return
        began = asked = time.monotonic()
        while not work.is_completed():
            if (now := time.monotonic()) - asked > TICK_SECONDS:
                if self.is_broken() or now - began > self._timeout.total_seconds():
                    raise PeerError("its transfer did not finish")
                asked = now
            time.sleep(0)
        work.wait()


def _split(view: Tensor, dtype: torch.dtype, limit: int) -> list[Tensor]:
    """Views of at most `limit` bytes in `dtype`, or else of one element."""
    if view.numel() <= max(limit // dtype.itemsize, 1):
        return [view]
    rows = limit // (view[0].numel() * dtype.itemsize)
    parts = view.split(rows) if rows else view.unbind()
    return [each for part in parts for each in _split(part, dtype, limit)]
