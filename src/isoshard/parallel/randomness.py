"""Random numbers that agree between ranks where activations do, and differ where they are split.

Seeds derive from the generators' states alone, so a checkpoint that restores those draws the same
masks again. A model that draws nothing leaves the generators as one process would, except
when it trains on fewer tokens than there are ranks.

Where tokens are split, each rank has its own stream, and a region needs one that all share. So the
upper half of the seed holds a number that is common to the ranks, which a checkpoint restores too.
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
    """Reseeds the generators until `end`, differently on each rank.

    Args:
        outermost: Whether the ranks' generators agree so far, which gives a new common number.
        advance: Go on from another state afterwards, even if this rank draws nothing.
    """

    def __init__(self, group: Group, *, outermost: bool = False, advance: bool = False) -> None:
        self._saved, self._advance = _states(), advance
        self._digest = digest(self._saved.values())
        self._common = self._digest if outermost else torch.initial_seed() >> 32
        self.reseed(group.index)

    def reseed(self, index: int) -> None:
        """Start the stream that the rank with this index would get."""
        self._start_from(self._common << 32 | zlib.crc32(b"%d" % index, self._digest))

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
        if self.running:
            self.__exit__()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        now = _states()
        drew = any(not torch.equal(now[kind], start) for kind, start in self._start.items())
        for kind, state in self._saved.items():
            _module(kind).set_rng_state(state)
        if drew or self._advance:  # or the next fork would get the same seed
            self._move_on()

    def _move_on(self) -> None:
        for kind in self._saved:
            torch.rand((), device=kind)


class CommonRng(ForkedRng):
    """Within a `ForkedRng`, reseeds the generators alike on all ranks.

    With `ask`, the first rank's common number holds, in case the ranks have drawn unevenly.
    """

    def __init__(self, group: Group, *, ask: bool) -> None:
        self._saved, self._advance = _states(), False
        self._digest = digest(self._saved.values())
        self._common = torch.initial_seed() >> 32
        if ask:
            self._common = group.table(self._common)[0][0]
        inner = zlib.crc32(b"inner", self._common)
        self._start_from(inner << 32 | zlib.crc32(b"0", inner))

    def _move_on(self) -> None:
        self._start_from(zlib.crc32(b"next", self._common) << 32 | self._digest)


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
    states = {"cpu": torch.default_generator.get_state()}
    if accelerator_in_use() and (device := torch.accelerator.current_accelerator()):
        states[device.type] = _module(device.type).get_rng_state()
    return states


def _module(kind: str) -> Any:
    return torch.random if kind == "cpu" else torch.get_device_module(kind)
