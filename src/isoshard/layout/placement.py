"""Which part of a whole tensor each rank holds. Pure arithmetic: no torch, no processes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from isoshard.layout.boxes import Box, Index, Shape

# Half-open ranges of indices along one dimension. A rank joins them in this order.
Spans = tuple[tuple[int, int], ...]


class Part(NamedTuple):
    """What one rank holds of a tensor of `shape`. Ranks with equal parts are replicas."""

    shape: Shape
    spans: tuple[Spans, ...]  # for each dimension; no range is empty

    @staticmethod
    def whole(shape: Sequence[int]) -> "Part":
        return Part(tuple(shape), tuple(((0, size),) if size else () for size in shape))

    @property
    def local_shape(self) -> Shape:
        return tuple(sum(stop - start for start, stop in spans) for spans in self.spans)

    def select(self, dim: int, wanted: Spans) -> "Part":
        """What is left when only the `wanted` indices of the local tensor are kept."""
        kept = tuple(
            (start + max(low - at, 0), start + min(high - at, length))
            for low, high in wanted
            for start, at, length in _laid_out(self.spans[dim])
            if max(low, at) < min(high, at + length)
        )
        return Part(self.shape, (*self.spans[:dim], kept, *self.spans[dim + 1 :]))

    def chunk(self, dim: int, parts: int, index: int) -> "Part":
        """One of `parts` chunks of the local tensor, by the rule of `torch.chunk`."""
        length = -(-self.local_shape[dim] // parts)
        return self.select(dim, ((index * length, (index + 1) * length),))

    def boxes(self) -> list[tuple[Box, Index]]:
        """Each box of the whole tensor that is held, with its index in the local tensor."""
        return [
            (
                Box(tuple(start for start, _, _ in cell), tuple(length for _, _, length in cell)),
                tuple(slice(at, at + length) for _, at, length in cell),
            )
            for cell in itertools.product(*map(_laid_out, self.spans))
        ]


class Division(NamedTuple):
    """Groups of `size` ranks each divide dimension `dim` of what they hold between them.

    A group's members are `stride` apart in `Placement.ranks`.
    """

    dim: int
    size: int
    stride: int
    spans: tuple[Spans, ...] | None = None  # each member's indices; None for equal chunks

    def member(self, position: int) -> int:
        return position // self.stride % self.size


@dataclass(frozen=True)
class Placement:
    """A tensor of `shape` that lives on `ranks`, cut by each of `divisions` in turn.

    Ranks that no division tells apart are replicas.
    """

    shape: Shape
    ranks: tuple[int, ...]
    divisions: tuple[Division, ...] = ()

    @property
    def is_cut(self) -> bool:
        return any(division.size > 1 for division in self.divisions)

    def part(self, rank: int) -> Part:
        part, position = Part.whole(self.shape), self.ranks.index(rank)
        for division in self.divisions:
            member = division.member(position)
            if division.spans is None:
                part = part.chunk(division.dim, division.size, member)
            else:
                part = part.select(division.dim, division.spans[member])
        return part

    def sources(self, rank: int) -> tuple[int, ...]:
        """The ranks, `rank` among them, whose parts make up the whole tensor exactly once."""
        positions = [self.ranks.index(rank)]
        for division in self.divisions:
            steps = range(0, division.size * division.stride, division.stride)
            back = steps[division.member(positions[0])]
            positions = [position - back + step for position in positions for step in steps]
        return tuple(self.ranks[position] for position in sorted(positions))


def _laid_out(spans: Spans) -> Iterator[tuple[int, int, int]]:
    """Each range's start in the whole tensor, its start in the local one, and its length."""
    at = 0
    for start, stop in spans:
        yield start, at, stop - start
        at += stop - start
