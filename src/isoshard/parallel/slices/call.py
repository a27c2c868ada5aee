"""A torch call that has slices among its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.parallel.slices import ops
from isoshard.parallel.slices.mark import Mark, Scope, Where, mark_of, running
from isoshard.runtime import internals, trees

# Makes a call as if slices were whole tensors: `run(func, args, kwargs)`.
Run = Callable[[Callable[..., Any], Any, dict[str, Any]], Any]


def run_plainly(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


class Call:
    """`tensor` and `mark` are those of the first slice."""

    where: Where = None

    def __init__(
        self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], run: Run
    ) -> None:
        self.func, self.args, self.kwargs, self.run = func, args, kwargs, run
        self.op, self.name = ops.op_of(func), ops.name_of(func)
        self.tensors = tensors = list(trees.tensors((args, kwargs)))
        self.slices = [tensor for tensor in tensors if mark_of(tensor)]
        self.others = [tensor for tensor in tensors if not mark_of(tensor)]
        self.marks: list[Mark] = list(filter(None, map(mark_of, self.slices)))
        self.tensor, self.mark = self.slices[0], self.marks[0]

    def locally(self) -> Any:
        return self.run(self.func, self.args, self.kwargs)

    def locate(self) -> None:
        """Find where the call is made. A recomputation may start inside a region or a block."""
        self.where = running.where
        if internals.graph_task() == -1:
            self.mark.uses[self.func] = self.where
        elif self.where is None and torch.is_grad_enabled():
            self.where = self.mark.uses.get(self.func)

    @property
    def region(self) -> Scope | None:
        """The running region, if the slice is one of a region's weights."""
        in_region = self.mark.role in ("column", "row") and not isinstance(self.where, str)
        return self.where if in_region else None  # type: ignore[return-value]

    def dims(self) -> list[int]:
        """Those that a reduction is along, counted from the end. None stands for all."""
        position = 2 if "norm" in self.name else 1
        given = self.args[position] if len(self.args) > position else None
        given = self.kwargs.get("dim", self.kwargs.get("axis", given))
        listed = given if isinstance(given, tuple | list) else [given]
        return [dim - self.tensor.ndim * (dim >= 0) for dim in listed if type(dim) is int]

    def is_elementwise(self) -> bool:
        """Some functions are so only with certain arguments."""
        if self.op is ops.Op.ELEMENTWISE:
            return True
        if self.name == "where":
            return len(self.args) + len(self.kwargs) > 1
        second = self.args[1] if len(self.args) > 1 else None
        if self.name == "__setitem__" and (second is ... or _is_full_slice(second)):
            return True
        if self.name == "__setitem__" and mark_of(second) and second.dtype is torch.bool:  # type: ignore[union-attr]
            return not getattr(self.args[2], "ndim", 0)
        return self.name in ("max", "min") and isinstance(second, Tensor)

    def has_whole_operand(self) -> bool:
        """Whether an elementwise call has an operand that doesn't fit this rank's values."""
        if (dim := self.mark.dim) is None:
            return False
        sizes = [(t, t.shape[dim] if t.ndim >= -dim else 1) for t in self.others if t.ndim]
        sharded = isinstance(self.tensor, DTensor)
        # Under `slices=` one rank may hold it all, and then a whole operand does fit.
        whole = self.mark.split.size if len(self.mark.split.ranks) > 1 else None
        return any(
            size == whole or (size == 1 and sharded and not isinstance(t, DTensor))
            for t, size in sizes
        )


def _is_full_slice(index: object) -> bool:
    return isinstance(index, slice) and index == slice(None)
