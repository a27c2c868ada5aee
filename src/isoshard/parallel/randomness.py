"""Random numbers that agree between ranks where activations do, and differ where they are split.

Seeds derive from the generators' states alone, so a checkpoint that restores those draws the same
masks again. A model that draws nothing leaves the generators as one process would.
"""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from isoshard.runtime import internals
from isoshard.runtime.device import accelerator_in_use
from isoshard.transport import Group


class ForkedRng:
    """Reseeds the generators until `end`: alike on all ranks if `common`, else differently."""

    def __init__(self, group: Group, *, common: bool) -> None:
        self._saved = _states()
        self._digest = digest(self._saved.values())
        if common:
            self._start_from(group.table(self._digest)[0][0])
        else:
            self.reseed(group.index)

    def reseed(self, index: int) -> None:
        """Start the stream that the rank with this index would get."""
        self._start_from(zlib.crc32(b"%d" % index, self._digest))

    def _start_from(self, seed: int) -> None:
        self._seed = seed
        for kind in self._saved:
            # torch.manual_seed would seed every device of the host.
            (torch.default_generator if kind == "cpu" else _module(kind)).manual_seed(self._seed)
        self._start = _states()

    @property
    def running(self) -> bool:
        """False too if a checkpoint stopped recomputing midway, and restored the generators."""
        return bool(self._saved) and torch.initial_seed() == self._seed

    def end(self) -> None:
        if not self.running:
            return
        now = _states()
        drew = any(not torch.equal(now[kind], start) for kind, start in self._start.items())
        for kind, state in self._saved.items():
            _module(kind).set_rng_state(state)
            if drew:  # advance, or the next fork would get the same seed
                torch.rand((), device=kind)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.end()


def agree(group: Group) -> None:
    """Give all ranks the first rank's generator states."""
    states = _states()
    if len(set(group.table(digest(states.values()))[0])) > 1:
        for kind, state in group.broadcast(states).items():
            _module(kind).set_rng_state(state)


def position() -> int:
    """A number that changes when any thread draws from a default generator."""
    return digest(_states().values())


def digest(tensors: Iterable[Tensor]) -> int:
    """A checksum of contiguous byte tensors on the host."""
    return zlib.crc32(b"".join(tensor.numpy().tobytes() for tensor in tensors))


def _states() -> dict[str, Tensor]:
    """By device type. Asking an unused accelerator would initialize it, on CPU ranks too."""
    if internals.faking():
        return {}
    device = torch.accelerator.current_accelerator() if accelerator_in_use() else None
    kinds = ["cpu"] if device is None else ["cpu", device.type]
    return {kind: _module(kind).get_rng_state() for kind in kinds}


def _module(kind: str) -> Any:
    return torch.random if kind == "cpu" else torch.get_device_module(kind)
