"""Reading a box of a function's result from only the stored rows that it comes from.

The function runs once on `meta` tensors. Each storage that it makes by joining or copying gets a
Source, and any view of a storage is described by its strides.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isoshard.checkpoint.stored import Computed, Joined, Pieces, Source
from isoshard.checkpoint.tensorfile import BLOCK_BYTES
from isoshard.layout.boxes import Box, Shape
from isoshard.runtime import internals

Function = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
# Where these copy, they keep the elements' row-major order.
_COPIES = (Tensor.contiguous, Tensor.reshape, Tensor.flatten, Tensor.clone, Tensor.to)


def results_of(function: Function, inputs: Mapping[str, Source]) -> dict[str, Source]:
    """The function's results, as Sources. One that takes arithmetic is computed whole."""
    blanks = {key: torch.empty(s.shape, dtype=s.dtype, device="meta") for key, s in inputs.items()}
    with _Provenance([(blanks[key], source) for key, source in inputs.items()]) as trace:
        results = function(blanks)

    def whole(name: str, like: Tensor) -> Source:
        def compute() -> Tensor:
            return function({key: source.read_whole() for key, source in inputs.items()})[name]

        return Computed(tuple(like.shape), like.dtype, compute)

    edited = trace.saw_writes()
    return {
        name: (None if edited else trace.source_of(result)) or whole(name, result)
        for name, result in results.items()
    }


class _Provenance(TorchFunctionMode):
    def __init__(self, inputs: Sequence[tuple[Tensor, Source]]) -> None:
        super().__init__()
        # By storage: the contiguous tensor that fills it, and that tensor's elements.
        self._known = {blank.untyped_storage(): (blank, source) for blank, source in inputs}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_new = isinstance(result, Tensor) and result.untyped_storage() not in self._known
        follows = is_new and args and result.is_contiguous()
        if follows and (source := self._follow(func, result, *args[:2], **(kwargs or {}))):
            self._known[result.untyped_storage()] = result, source
        return result

    def source_of(self, tensor: Tensor) -> Source | None:
        filler, base = self._known.get(tensor.untyped_storage(), (tensor, None))
        if base is None or tensor.dtype != filler.dtype:
            return None
        shape = tuple(tensor.shape)
        if (shape, tensor.dtype) == (base.shape, base.dtype) and tensor.is_contiguous():
            return base
        return _Strided(shape, tensor.dtype, base, tensor.stride(), int(tensor.storage_offset()))

    def saw_writes(self) -> bool:
        return any(internals.version(tensor) for tensor, _ in self._known.values())

    def _follow(
        self, func: Any, result: Tensor, first: Any, /, dim: Any = 0, **others: Any
    ) -> Source | None:
        if func in _COPIES:
            return self.source_of(first)
        if func not in (torch.cat, torch.stack):
            return None
        tensors = first if func is torch.cat else [tensor.unsqueeze(dim) for tensor in first]
        parts, start, dim = [], 0, dim % result.ndim
        for tensor in tensors:
            if (source := self.source_of(tensor)) is None:
                return None
            parts.append((Box.around(result.shape).along(dim, start, tensor.shape[dim]), source))
            start += tensor.shape[dim]
        return Joined(tuple(result.shape), result.dtype, parts)


@dataclass(eq=False)
class _Strided(Source):
    """A view of the elements of `base`, taken in row-major order."""

    base: Source
    strides: Shape
    offset: int

    def read(self, pieces: Pieces) -> None:
        for box, out in pieces:
            first = self._position(box.start)
            last = first + self._position([length - 1 for length in box.shape]) - self.offset
            if (last - first) * self.dtype.itemsize > BLOCK_BYTES:
                self.read(self._halves(box, out))
                continue
            cover, skipped = _covering(self.base.shape, first, last)
            staged = torch.empty(cover.shape, dtype=self.base.dtype, device="cpu")
            self.base.read([(cover, staged)])
            out.copy_(staged.as_strided(box.shape, self.strides, skipped).to(self.dtype))

    def _position(self, index: Sequence[int]) -> int:
        return self.offset + sum(i * stride for i, stride in zip(index, self.strides, strict=True))

    def _halves(self, box: Box, out: Tensor) -> list[tuple[Box, Tensor]]:
        """Cut across the largest stride, so that each half lies in its own range of `base`."""
        dim = max(range(out.ndim), key=lambda d: self.strides[d] * (box.shape[d] > 1))
        start, half = box.start[dim], box.shape[dim] // 2
        boxes = box.along(dim, start, half), box.along(dim, start + half, box.shape[dim] - half)
        return [(each, out[each.within(box)]) for each in boxes]


def _covering(shape: Shape, first: int, last: int) -> tuple[Box, int]:
    """The least contiguous box with these two flat positions, and where in it the first one is."""
    low, high = (tuple(map(int, np.unravel_index(each, shape))) for each in (first, last))
    dim = next((d for d in range(len(shape)) if low[d] != high[d]), None)
    if dim is None:
        return Box(low, (1,) * len(shape)), 0
    inner = shape[dim + 1 :]
    start = (*low[: dim + 1], *(0 for _ in inner))
    return Box(start, (*(1,) * dim, high[dim] - low[dim] + 1, *inner)), first % math.prod(inner)
