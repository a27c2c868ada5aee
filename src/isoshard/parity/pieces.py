"""Joining the pieces that ranks recorded into whole tensors, and distances between tensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pydantic
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from isoshard.layout.placement import Part
from isoshard.runtime import marks

_CHUNK = 1 << 15
_QUICK_CHUNK = 1 << 17
_Dtype = Annotated[
    torch.dtype,
    pydantic.PlainValidator(lambda name: getattr(torch, name.removeprefix("torch."))),
    pydantic.PlainSerializer(str, return_type=str),
]


@dataclass(frozen=True)
class Place:
    """A rank's part of a tensor, or of a term of a sum. Ranks with equal places are replicas."""

    part: Part
    term: tuple[int, ...] = ()  # which term this is, of a DTensor's pending sum
    weight: float = 1.0  # of that term

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        """The place of a parameter or a gradient. Nothing is communicated."""
        term, weight = [], 1.0
        if isinstance(tensor, DTensor):
            for axis, each in enumerate(tensor.placements):
                if not isinstance(each, Partial):
                    continue
                if each.reduce_op not in ("sum", "avg"):
                    raise NotImplementedError(
                        f"a DTensor with the placement {each} can't be rebuilt"
                    )
                term.append(tensor.device_mesh.get_local_rank(axis))
                weight /= tensor.device_mesh.size(axis) if each.reduce_op == "avg" else 1
        return cls(marks.part_of(tensor), tuple(term), weight)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.shape

    def cut(self, whole: Tensor) -> Tensor:
        return marks.cut_out(whole, self.part)


@dataclass(frozen=True)
class RankPiece:
    """One rank's piece of one tensor."""

    rank: int
    place: Place
    dtype: _Dtype
    file: Path | None  # named by a digest of its bytes. None for a gradient that is None

    def read(self) -> Tensor:
        shape = self.place.part.local_shape
        if self.file is None or not (size := math.prod(shape)):
            return torch.zeros(shape, dtype=self.dtype, device="cpu")
        values = torch.from_file(str(self.file), size=size, dtype=self.dtype, device="cpu")
        return values.view(shape)


@dataclass(frozen=True)
class Whole:
    values: Tensor  # where replicas differ, their mean
    copies: int  # how many ranks hold each value
    spread: float  # the largest distance between replicas

    def summed(self) -> Tensor:
        return self.values * self.copies


def assemble(pieces: Sequence[RankPiece]) -> Whole:
    """The tensor as one process would have it. A gradient that is None reads as zeros."""
    replicas: dict[Place, list[RankPiece]] = {}
    for piece in pieces:
        replicas.setdefault(piece.place, []).append(piece)
    first = pieces[0].place
    if len(replicas) == 1 and first.part == Part.whole(first.shape) and first.weight == 1:
        values, spread = _mean(pieces)
        return Whole(values, len(pieces), spread)
    whole, spreads = torch.zeros(first.shape, dtype=pieces[0].dtype, device="cpu"), []
    for place, copies in replicas.items():
        values, spread = _mean(copies)
        spreads.append(spread)
        for box, view in marks.views_of(values, place.part):
            whole[box.slices] += view if place.weight == 1 else view * place.weight
    return Whole(whole, max(map(len, replicas.values())), math.hypot(*spreads))


def distance(a: Tensor, b: Tensor) -> float:
    """The Euclidean distance. Infinities and NaNs that both have do not count."""
    if a.dtype == b.dtype == torch.float32 and (quick := _quick_norm(a, b)):
        return quick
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
    if values.dtype == torch.float32 and (quick := _quick_norm(values)):
        return quick
    return math.sqrt(sum(finite(chunk)[1] for (chunk,) in chunks(values)))


def _quick_norm(values: Tensor, less: Tensor | None = None) -> float | None:
    """To about six digits, in single precision. None where that overflows or may underflow."""
    parts = values.flatten().split(_QUICK_CHUNK)
    if less is not None:
        parts = map(torch.sub, parts, less.flatten().split(_QUICK_CHUNK))
    total = sum(dot(part, part) for part in parts)
    return math.sqrt(total) if 1e-25 < total < math.inf else None


def finite(chunk: Tensor) -> tuple[Tensor, float]:
    """The chunk with zeros for any infinities and NaNs, and its squared norm."""
    if not math.isfinite(square := dot(chunk, chunk)):
        chunk = chunk.nan_to_num(0, 0, 0)
        square = dot(chunk, chunk)
    return chunk, square


def chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching chunks of the tensors, in double precision, each small enough for the cache."""
    for parts in zip(*(tensor.flatten().split(_CHUNK) for tensor in tensors), strict=True):
        yield tuple(map(widen, parts))


def dot(a: Tensor, b: Tensor) -> float:
    return float(torch.vdot(a, b).real)


def widen(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _mean(replicas: Sequence[RankPiece]) -> tuple[Tensor, float]:
    first, *others = replicas
    values = first.read()
    spread = max((distance(values, e.read()) for e in others if e.file != first.file), default=0.0)
    if spread:
        values = (sum((widen(e.read()) for e in others), widen(values)) / len(replicas)).to(values)
    return values, spread
