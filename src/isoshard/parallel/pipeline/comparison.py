"""Checking that each part was given what one process would have given it.

The final stage runs all the code outside the parts, and repeats the parts' edits, in the order of
one process. So the arguments that it has for a replayed call are the right ones. Tensors are
compared by checksums, on the device, and the results are read when the step ends.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isoshard.parallel.pipeline.ports import Port
from isoshard.parallel.pipeline.state import describe
from isoshard.parallel.snapshot import SCALARS, Path, Snapshot
from isoshard.runtime import internals
from isoshard.runtime.absent import Absent, refusal
from isoshard.runtime.device import current_device

Verdicts = list[tuple[Callable[[], RuntimeError], Tensor]]  # a refusal, and whether it holds

_SAMPLED_ELEMENTS = 1 << 16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Checksums:
    def __init__(self, received: dict[Port, Tensor]) -> None:
        self.sums = received
        self._differences: list[tuple[str, Path, Tensor]] = []
        self._is_blind = False  # whether an argument was computed from another stage's weight

    def add(self, port: Port, tensor: Tensor) -> None:
        if type(tensor) is Tensor and tensor.layout is torch.strided:
            self.sums[port] = _checksum(tensor)

    def compare(self, name: str, number: int, path: Path, tensor: Tensor) -> None:
        self._is_blind |= isinstance(tensor, Absent)
        if (number, path) in self.sums and type(tensor) is Tensor:
            self._differences.append((name, path, _checksum(tensor) != self.sums[number, path]))

    def verdicts(self, before_end: Snapshot) -> Verdicts:
        """The snapshot is from before the code that only the final stage runs."""
        if not (self._differences or self._is_blind):
            return []
        late = [describe((*path, key)) for path, key in before_end.edits()]
        if late and self._is_blind:
            raise refusal(
                f"the code after the blocks changes {late[0]}, which the code before them may read",
                "Change it before the first block, or outside loss_fn.",
            )
        found = self._differences
        return [(functools.partial(_mismatch, name, path, late), t) for name, path, t in found]


def outline(given: Snapshot) -> dict[Path, Any]:
    """All but the tensors' values."""
    return {
        (*path, key): repr(value)
        for path, contents in given.contents.items()
        for key, value in contents.items()
        if type(value) in SCALARS and not isinstance(given.objects[path], Tensor)
    } | {path: (each.dtype, *each.shape) for path, each in given.tensors().items()}


def require_same(name: str, theirs: dict[Path, Any], ours: dict[Path, Any]) -> None:
    if theirs != ours:
        raise _mismatch(name, next(p for p in theirs | ours if theirs.get(p) != ours.get(p)), [])


def _mismatch(name: str, path: Path, late: list[str]) -> RuntimeError:
    cause = f"`{name}` saw another {describe(path)} than in one process"
    if late:
        cause += f", and the code after the blocks changes {', '.join(late)}"
    return refusal(
        cause,
        "Micro-batches overlap, so one can't use a counter, a generator or a memory as the last "
        "left it. Change such state only before the first block, or only in one block. Clear a "
        "log that blocks share before each call of the model.",
    )


def _checksum(tensor: Tensor) -> Tensor:
    """It depends on the elements' order. Of a large tensor, such as a mask, it takes a sample."""
    sample = tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED_ELEMENTS | 1]
    data = internals.as_bytes(sample.resolve_conj().contiguous())
    data = data.view(_INTEGERS.get(tensor.element_size(), torch.int64))
    weights = torch.arange(1, 2 * len(data) + 1, 2, device=data.device)
    return (data * weights).sum().to(current_device(), non_blocking=True)
