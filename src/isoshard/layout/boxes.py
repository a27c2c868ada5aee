"""Rectangular parts of a tensor. Pure arithmetic: no torch, no processes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
Index = tuple[slice, ...]


class Box(NamedTuple):
    start: Shape
    shape: Shape

    @staticmethod
    def around(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> Index:
        """The index that picks this box out of the whole tensor."""
        return tuple(map(slice, self.start, self._stop()))

    def along(self, dim: int, start: int, length: int) -> "Box":
        """This box with another range in one dimension."""
        return Box(
            (*self.start[:dim], start, *self.start[dim + 1 :]),
            (*self.shape[:dim], length, *self.shape[dim + 1 :]),
        )

    def overlap(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        stop = map(min, self._stop(), other._stop())
        shape = tuple(high - low for low, high in zip(start, stop, strict=True))
        return Box(start, shape) if all(length > 0 for length in shape) else None

    def within(self, outer: "Box") -> Index:
        """The index that picks this box out of a tensor that holds `outer`."""
        ranges = zip(self.start, self._stop(), outer.start, strict=True)
        return tuple(slice(low - origin, high - origin) for low, high, origin in ranges)

    def _stop(self) -> Shape:
        return tuple(low + length for low, length in zip(self.start, self.shape, strict=True))


def is_grid(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether `boxes` are the cells of a grid over `shape`, and so hold each element once."""
    if not math.prod(shape):
        return not boxes
    if any(len(box.start) != len(shape) or len(box.shape) != len(shape) for box in boxes):
        return False
    cells = 1
    for dim, size in enumerate(shape):
        ranges, reached = sorted({(box.start[dim], box.shape[dim]) for box in boxes}), 0
        for start, length in ranges:
            if start != reached or length <= 0:
                return False
            reached += length
        if reached != size:
            return False
        cells *= len(ranges)
    return len(boxes) == len(set(boxes)) == cells
