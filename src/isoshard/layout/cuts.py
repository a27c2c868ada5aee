"""How tensors are cut and packed. Pure arithmetic: no torch, no processes."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

# Matrix kernels choose their code path, and so their rounding, by alignment.
ALIGNMENT = 64
# From this many bytes a rank, a transfer of its own costs less than packing the tensor.
ALONE_BYTES = 1 << 19
# A gradient above the first size travels in pieces of the second, at the price of copying them.
HUGE_BYTES = 1 << 29
PIECE_BYTES = 1 << 28

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Cut:
    """A tensor cut along dim 0 into `parts`, by the rule of `torch.chunk`.

    Its rows lie one after another in memory, so a part is a flat range. Transfers pad the last
    parts to the length of the first.
    """

    shape: Shape
    strides: Shape
    parts: int

    @cached_property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @cached_property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @cached_property
    def numel(self) -> int:
        return self.rows * self.width

    @cached_property
    def part_rows(self) -> int:
        return -(-self.rows // self.parts)

    @cached_property
    def part(self) -> int:
        """Elements in a padded part."""
        return self.part_rows * self.width

    @cached_property
    def even(self) -> bool:
        return self.part * self.parts == self.numel

    def span(self, index: int) -> tuple[int, int]:
        """The first row of part `index`, and the one after its last."""
        start = min(index * self.part_rows, self.rows)
        return start, min(start + self.part_rows, self.rows)

    def shape_of(self, index: int) -> Shape:
        start, stop = self.span(index)
        return (stop - start, *self.shape[1:]) if self.shape else ()


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements fill a range of memory, in any order of dimensions."""
    expected = 1
    for stride, size in sorted((st, n) for st, n in zip(strides, shape, strict=True) if n != 1):
        if stride != expected:
            return False
        expected *= size
    return True


def row_major(shape: Shape, strides: Shape) -> Shape:
    """`strides` if they keep each row together (channels_last does), else contiguous ones."""
    if is_dense(shape, strides) and (not shape or strides[0] == math.prod(shape[1:])):
        return strides
    return contiguous(shape)


def contiguous(shape: Shape) -> Shape:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def offsets(sizes: Sequence[int], multiple: int = 1) -> tuple[list[int], int]:
    """Where each of `sizes` starts when laid end to end at `multiple`s, and where they end."""
    *starts, end = itertools.accumulate((round_up(size, multiple) for size in sizes), initial=0)
    return starts, end


def segments(nbytes: Sequence[int], apart: Sequence[bool]) -> list[list[int]]:
    """Group tensors into transfers, given their bytes a rank: small ones travel together."""
    alone = [size >= ALONE_BYTES or flag for size, flag in zip(nbytes, apart, strict=True)]
    packed = [index for index, flag in enumerate(alone) if not flag]
    return [packed] * bool(packed) + [[index] for index, flag in enumerate(alone) if flag]


def is_flat(part_bytes: int, parts: int) -> bool:
    """Whether a gradient joins the small ones for an all-to-all. See Note [Flat gradients]."""
    return part_bytes < 4 * ALONE_BYTES and part_bytes * parts <= HUGE_BYTES


def pieces(columns: int, column_bytes: int) -> list[slice]:
    """The ranges of columns in which a matrix travels."""
    if columns * column_bytes <= HUGE_BYTES:
        return [slice(0, columns)]
    width = round_up(max(PIECE_BYTES // column_bytes, 1), ALIGNMENT)
    return [slice(start, start + width) for start in range(0, columns, width)]


def merge(groups: Sequence[tuple[Hashable, int]], limit: int) -> list[list[int]]:
    """Join successive (kind, bytes) groups of one kind while they total at most `limit`."""
    runs: list[list[int]] = []
    latest: dict[Hashable, tuple[list[int], int]] = {}
    for index, (kind, nbytes) in enumerate(groups):
        run, total = latest.get(kind, ([], 0))
        if not run or total + nbytes > limit:
            run, total = [], 0
            runs.append(run)
        run.append(index)
        latest[kind] = run, total + nbytes
    return runs
