"""Random numbers that agree between ranks where activations do, and differ where they are split.

Seeds derive from the generators' states alone, so a checkpoint that restores those draws the same
masks again. A model that draws nothing leaves the generators as one process would.
"""

import functools
import zlib
from types import ModuleType

import torch
from torch import Tensor

from isoshard.runtime import internals
from isoshard.transport import Group


class ForkedRng:
    """Reseeds the generators until `end`: alike on all ranks if `common`, else differently."""

    def __init__(self, group: Group, *, common: bool) -> None:
        self._saved = _states()
        seed = digest(self._saved)
        self._seed = group.table(seed)[0][0] if common else zlib.crc32(b"%d" % group.index, seed)
        if self._saved:
            torch.default_generator.manual_seed(self._seed)
        if len(self._saved) > 1:
            _generators()[1][0].manual_seed(self._seed)
        self._start = _states()

    @property
    def running(self) -> bool:
        """False too if a checkpoint stopped recomputing midway, and put the generators back."""
        return bool(self._saved) and torch.initial_seed() == self._seed

    def end(self) -> None:
        if not self.running:
            return
        drew = any(not torch.equal(*pair) for pair in zip(_states(), self._start, strict=True))
        for (module, device), state in zip(_generators(), self._saved, strict=True):
            module.set_rng_state(state)
            if drew:  # advance, or the next fork would get the same seed
                torch.rand((), device=device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.end()


def agree(group: Group) -> None:
    """Give all ranks the first rank's generator states."""
    states = _states()
    if len(set(group.table(digest(states))[0])) > 1:
        for (module, _), state in zip(_generators(), group.broadcast(states), strict=True):
            module.set_rng_state(state)


def digest(tensors: list[Tensor]) -> int:
    """A checksum of contiguous byte tensors on the host."""
    return zlib.crc32(b"".join(tensor.numpy().tobytes() for tensor in tensors))


def _states() -> list[Tensor]:
    return [] if internals.faking() else [module.get_rng_state() for module, _ in _generators()]


@functools.cache
def _generators() -> list[tuple[ModuleType, str]]:
    device = torch.accelerator.current_accelerator(check_available=True)
    on_device = [] if device is None else [(torch.get_device_module(device), device.type)]
    return [(torch.random, "cpu"), *on_device]
