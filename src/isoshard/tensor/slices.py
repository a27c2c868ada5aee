"""Moving between a whole tensor and this rank's tensor-parallel slice, as ordinary tensors."""

import threading
import zlib
from typing import Any

from torch import Tensor
from torch.autograd import Function

from isoshard.layout.placement import Part
from isoshard.runtime import marks
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import init
from isoshard.runtime.errors import MismatchError
from isoshard.runtime.marks import Slicing
from isoshard.transport import Group, open_transport

# Sent in the place of a digest, which has 32 bits, by a rank that waits to gather a slice.
GATHERING = 1 << 32


class _Whereabouts(threading.local):
    def __init__(self) -> None:
        # The region that is running, or "block" in a block whose tokens are split.
        # No default on the class: the compiler of torch 2.11 would read that instead.
        self.where: Any = None


running = _Whereabouts()


class scope:
    """A `with` block that sets `running.where`."""

    def __init__(self, where: Any) -> None:
        self._where = where

    def __enter__(self) -> None:
        self._outer, running.where = running.where, self._where

    def __exit__(self, *error: object) -> None:
        running.where = self._outer


def meet(split: Slicing, what: str) -> Group:
    """Raise, rather than hang, if the other ranks are not doing `what`.

    The message has the size of the one that starts a forward pass, where they are likely to be.
    """
    group = Group.of(split.ranks)
    if any(len(set(row)) > 1 for row in group.table(GATHERING, zlib.crc32(what.encode()))):
        raise MismatchError(
            f"{what} needs all the tensor-parallel ranks {list(split.ranks)}. Call it on every "
            "rank, and print or save on one, or use isoshard.full_state_dict or isoshard.save."
        )
    return group


class JoinSlices(Function):
    """All-gather. Every rank has the result's complete gradient, so backward only cuts it."""

    @staticmethod
    def forward(ctx: Any, mine: Tensor, split: Slicing) -> Tensor:
        ctx.split = split
        return join(mine, split).to(mine.device).detach()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return TakeSlice.apply(gradient, ctx.split), None


class TakeSlice(Function):
    """This rank's slice. Backward is an all-gather."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, split: Slicing) -> Tensor:
        ctx.split = split
        return split.cut(whole)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return JoinSlices.apply(gradient, ctx.split), None


def join(mine: Tensor, split: Slicing) -> Tensor:
    """The whole tensor, on the compute device and outside autograd."""
    device, mine = init(), mine.detach().movedim(split.dim, 0)
    part = mine.new_zeros(max(split.lengths), *mine.shape[1:], device=device)
    part[: len(mine)] = mine
    parts = part.new_empty(len(split.ranks), *part.shape)
    transport = open_transport("auto", split.ranks, device, "whole")
    transport.gather([parts.view(-1)], [part.view(-1)]).wait()
    joined = part.new_empty(split.size, *mine.shape[1:])
    for received, spans in zip(parts, split.spans, strict=True):
        for box, view in marks.views_of(received, Part.whole(joined.shape).select(0, spans)):
            joined[box.slices] = view
    return joined.movedim(0, split.dim).contiguous()
