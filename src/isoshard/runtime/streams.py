"""Streams for work that compute should not wait behind.

Note [Side streams]: an accelerator's allocator hands freed memory straight back to the stream that
allocated it. Every `fork` first waits for the compute stream, so memory that is allocated inside
one may be freed at any time. Other memory that a fork uses must stay alive until the compute stream
has waited: through `join`, or for a transfer that was launched after the use.
"""

from contextlib import AbstractContextManager, nullcontext

import torch

from isoshard.runtime import internals

_HIGH_PRIORITY = -1  # a transfer waits for these kernels, and compute for the transfer


class Inline:
    """Runs the work on the current stream."""

    is_separate = False

    def fork(self) -> AbstractContextManager[None]:
        """Run the block's kernels here, after those that are already on the current stream."""
        return nullcontext()

    def join(self) -> None:
        """Make the current stream wait for all forks so far."""


class Side(Inline):
    is_separate = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.Stream(device, priority=_HIGH_PRIORITY)

    def fork(self) -> AbstractContextManager[None]:
        return _Fork(self._stream, torch.accelerator.current_stream(self._device))

    def join(self) -> None:
        torch.accelerator.current_stream(self._device).wait_stream(self._stream)


class _Fork(AbstractContextManager[None]):
    def __init__(self, side: torch.Stream, current: torch.Stream) -> None:
        self._side, self._current = side, current

    def __enter__(self) -> None:
        if self._current != self._side:
            self._side.wait_stream(self._current)
        torch.accelerator.set_stream(self._side)

    def __exit__(self, *error: object) -> None:
        torch.accelerator.set_stream(self._current)


def capturing(device: torch.device) -> bool:
    """Whether the current stream's kernels are being recorded in a graph, and not run."""
    return getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)()


def has_streams(device: torch.device) -> bool:
    return device.type != "cpu" and not internals.faking()


def synchronize(device: torch.device) -> None:
    """Block the host until the current stream's work is done."""
    if has_streams(device):
        torch.accelerator.current_stream(device).synchronize()
