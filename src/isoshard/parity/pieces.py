"""Where a rank's values sit in the tensor that one process has, and putting that together again."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, distribute_tensor

from isoshard.runtime import marks

Spans = tuple[tuple[int, int], ...]
Slices = tuple[slice, ...]

_CHUNK = 1 << 15


@dataclass(frozen=True)
class Place:
    """Ranks whose places are equal hold replicas."""

    shape: tuple[int, ...]  # of the whole
    spans: tuple[Spans, ...]  # per dimension, the ranges that are held, joined in this order
    term: tuple[int, ...] = ()  # which term this is, of a DTensor's pending sum
    weight: float = 1.0  # of that term

    @classmethod
    def of(cls, tensor: Tensor, param: Tensor) -> "Place":
        """The place of `tensor`, which is `param` or its gradient. Nothing is communicated."""
        place = cls(tuple(tensor.shape), tuple(((0, size),) for size in tensor.shape))
        if isinstance(tensor, DTensor):
            place = _on_mesh(place.shape, tensor.device_mesh, tuple(tensor.placements))
        if (split := marks.split_of(param)) is None:
            return place
        spans, dim = list(place.spans), split.dim
        spans[dim] = _spans(_indices(split.mine)[_indices(spans[dim])])
        return cls(tuple(marks.global_shape(param)), tuple(spans), place.term, place.weight)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in spans) for spans in self.spans)

    @property
    def is_whole(self) -> bool:
        return self.spans == tuple(((0, size),) for size in self.shape)

    def blocks(self) -> Iterator[tuple[Slices, Slices]]:
        """Each block's slices of the whole tensor, and of the local one."""
        for block in itertools.product(*map(_slices, self.spans)):
            yield tuple(whole for whole, _ in block), tuple(local for _, local in block)

    def cut(self, whole: Tensor) -> Tensor:
        if self.is_whole:
            return whole
        piece = whole.new_empty(self.local_shape)
        for there, here in self.blocks():
            piece[here] = whole[there]
        return piece


@dataclass(frozen=True)
class Whole:
    values: Tensor  # where replicas differ, their mean
    copies: int  # how many ranks hold each value
    spread: float  # the largest distance between replicas

    def summed(self) -> Tensor:
        return self.values * self.copies


def assemble(pieces: Sequence[tuple[Place, Callable[[], Tensor]]], dtype: torch.dtype) -> Whole:
    """Join the ranks' pieces, reading one at a time."""
    replicas: dict[Place, list[Callable[[], Tensor]]] = {}
    for place, read in pieces:
        replicas.setdefault(place, []).append(read)
    first = pieces[0][0]
    if len(replicas) == 1 and first.is_whole and first.weight == 1:
        values, spread = _mean(replicas[first])
        return Whole(values, len(pieces), spread)
    whole, spreads = torch.zeros(first.shape, dtype=dtype, device="cpu"), []
    for place, readers in replicas.items():
        values, spread = _mean(readers)
        spreads.append(spread)
        for there, here in place.blocks():
            whole[there] += values[here] if place.weight == 1 else values[here] * place.weight
    return Whole(whole, max(map(len, replicas.values())), math.hypot(*spreads))


def distance(a: Tensor, b: Tensor) -> float:
    """The Euclidean distance. Infinities and NaNs that both have do not count."""
    if torch.equal(a, b):
        return 0.0
    total = 0.0
    for x, y in chunks(a, b):
        difference = x - y
        if not math.isfinite(square := dot(difference, difference)):
            difference.masked_fill_((x == y) | (x.isnan() & y.isnan()), 0)
            square = dot(difference, difference)
        total += square
    return math.inf if math.isnan(total) else math.sqrt(total)


def norm(values: Tensor) -> float:
    """The Euclidean norm of the finite values."""
    return math.sqrt(sum(finite(chunk)[1] for (chunk,) in chunks(values)))


def finite(chunk: Tensor) -> tuple[Tensor, float]:
    """The chunk with zeros for any infinities and NaNs, and its squared norm."""
    if not math.isfinite(square := dot(chunk, chunk)):
        chunk = chunk.nan_to_num(0, 0, 0)
        square = dot(chunk, chunk)
    return chunk, square


def chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Like parts of the tensors, in double precision, each small enough to stay in the cache."""
    for parts in zip(*(tensor.flatten().split(_CHUNK) for tensor in tensors), strict=True):
        yield tuple(map(widen, parts))


def dot(a: Tensor, b: Tensor) -> float:
    return float(torch.vdot(a, b).real)


def widen(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _mean(readers: Sequence[Callable[[], Tensor]]) -> tuple[Tensor, float]:
    first, *others = readers
    values = first()
    spread = max((distance(values, read()) for read in others), default=0.0)
    if spread:
        values = (sum((widen(read()) for read in others), widen(values)) / len(readers)).to(values)
    return values, spread


@functools.lru_cache(maxsize=1024)
def _on_mesh(shape: tuple[int, ...], mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Place:
    spans = tuple(_held(shape, dim, mesh, placements) for dim in range(len(shape)))
    term, weight = [], 1.0
    for axis, each in enumerate(placements):
        if isinstance(each, Partial):
            if each.reduce_op not in ("sum", "avg"):
                raise NotImplementedError(f"a DTensor with the placement {each} can't be rebuilt")
            term.append(mesh.get_local_rank(axis))
            weight /= mesh.size(axis) if each.reduce_op == "avg" else 1
    return Place(shape, spans, tuple(term), weight)


def _held(
    shape: tuple[int, ...], dim: int, mesh: DeviceMesh, placements: tuple[Placement, ...]
) -> Spans:
    """Let torch cut a row of indices, since only it knows its strided shards."""
    cuts = [
        each if getattr(each, "dim", None) in (dim, dim - len(shape)) else Replicate()
        for each in placements
    ]
    row = torch.arange(shape[dim], device="cpu")
    row = row.view([size if each == dim else 1 for each, size in enumerate(shape)])
    return _spans(distribute_tensor(row, mesh, cuts, src_data_rank=None).to_local().flatten())


def _indices(spans: Spans) -> Tensor:
    return torch.cat([torch.arange(*span, device="cpu") for span in spans or [(0, 0)]])


def _spans(indices: Tensor) -> Spans:
    spans: list[tuple[int, int]] = []
    for index in indices.tolist():
        start = spans.pop()[0] if spans and spans[-1][1] == index else index
        spans.append((start, index + 1))
    return tuple(spans)


def _slices(spans: Spans) -> Iterator[tuple[slice, slice]]:
    offset = 0
    for start, stop in spans:
        yield slice(start, stop), slice(offset, offset + stop - start)
        offset += stop - start
