"""Keeping split tensors that share memory, and gathered copies of them, in step.

One token, such as `x[:, 0]`, is an ordinary view of a gathered copy, which is then *lent*. A write
to it shows in the copy's version, and reaches the parts when any of the aliases is next used.
"""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isoshard.parallel.context.chunks import Chunks
from isoshard.runtime import internals


class GatheredCopy:
    def __init__(self, parts: Sequence[Tensor], axis: int, chunks: Chunks, tracked: bool) -> None:
        self.parts, self.axis, self.chunks = parts, axis, chunks
        # Outside inference mode it has a version. A view made without gradients couldn't take one.
        with torch.inference_mode(False), torch.set_grad_enabled(tracked):
            whole = chunks.gather(parts, axis)
            self.whole = whole if tracked else whole.detach()
        self._agree()

    def is_current(self) -> bool:
        return self._versions == _versions([self.whole, *self.parts])

    def is_written(self) -> bool:
        return self._versions[0] != internals.version(self.whole)

    def write_back(self) -> None:
        tracked = self.whole.grad_fn is not self._node
        if tracked and internals.in_custom_function():  # which has taken its inputs' history
            raise RuntimeError(
                "Split tokens were written to through a view such as `x[:, 0]`, and then given "
                "straight to an autograd Function. Write `x[:, 0] = ...`, or pass `x.clone()`."
            )
        with torch.set_grad_enabled(tracked):
            own = self.chunks.split(self.whole, self.axis)
            for part, values in zip(self.parts, own, strict=True):
                part.copy_(values)
        self._agree()

    def refresh(self) -> None:
        self.whole.copy_(self.chunks.gather(self.parts, self.axis))
        self._agree()

    def _agree(self) -> None:
        self._versions, self._node = _versions([self.whole, *self.parts]), self.whole.grad_fn


class Aliases:
    """A split tensor and its split views. `lengths` are those of the first one's chunks."""

    def __init__(self, lengths: tuple[int, ...]) -> None:
        self.lengths = lengths
        self.tensors: list[weakref.ref[Any]] = []
        self.lent: list[GatheredCopy] = []

    def collect(self) -> None:
        """Take over what has been written to a lent copy."""
        written = [each for each in self.lent if each.is_written()]
        if len(written) > 1:
            raise RuntimeError(
                "Single tokens of two views of the same split tokens were both written to. Take "
                "each of them just before you write to it, as in `x[:, 0] += 1`."
            )
        if written:
            written[0].write_back()
            with torch.set_grad_enabled(torch.is_grad_enabled() or written[0].whole.requires_grad):
                self.spread(written[0])

    def spread(self, source: GatheredCopy | None = None) -> None:
        """The parts have been written to, which all copies and histories must show."""
        for each in self.lent:
            if each is not source:
                each.refresh()
        for reference in self.tensors:
            # Autograd refuses some views once their base has changed, and will say so if used.
            with contextlib.suppress(RuntimeError):
                if (tensor := reference()) is not None:
                    tensor.follow_write(source)


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if each.is_inference() else internals.version(each) for each in tensors]
