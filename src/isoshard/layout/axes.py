"""The axes of a mesh, as data."""

import math
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Role(Enum):
    """What `shard` does with a parameter along an axis."""

    REPLICATE = auto()  # the ranks hold the same shard
    SHARD = auto()  # each holds some of the rows
    SEPARATE = auto()  # nothing: each has a parameter, or a slice of one, of its own


class Axis(NamedTuple):
    name: str
    role: Role
    divides_batch: bool  # its ranks take different micro-batches


# Outermost first. Neighbouring ranks differ in the last axes, which have the most traffic.
AXES = (
    Axis("pipeline", Role.SEPARATE, divides_batch=False),
    Axis("replicate", Role.REPLICATE, divides_batch=True),
    Axis("shard", Role.SHARD, divides_batch=True),
    Axis("context", Role.SHARD, divides_batch=False),
    Axis("tensor", Role.SEPARATE, divides_batch=False),
)
NAMES = tuple(axis.name for axis in AXES)


class Grid:
    """Global ranks, arranged on `AXES`."""

    def __init__(self, ranks: NDArray[Any], names: tuple[str, ...]) -> None:
        """`names` has an axis for each dimension of `ranks`. The other axes have size 1."""
        self.sizes = dict.fromkeys(NAMES, 1) | dict(zip(names, ranks.shape, strict=True))
        order = [names.index(name) for name in NAMES if name in names]
        self._grid = ranks.transpose(order).reshape(tuple(self.sizes.values()))
        self.ranks: tuple[int, ...] = tuple(self._grid.ravel().tolist())
        places = np.ndindex(self._grid.shape)
        self._places = dict(zip(self.ranks, places, strict=True))

    def along(self, rank: int, spans: Callable[[Axis], bool]) -> tuple[int, ...]:
        """The ranks that differ from `rank` only on the axes that `spans` accepts."""
        place = zip(AXES, self._places[rank], strict=True)
        index = tuple(slice(None) if spans(axis) else at for axis, at in place)
        return tuple(self._grid[index].ravel().tolist())

    def stride(self, ranks: tuple[int, ...]) -> int:
        """How far apart in `self.ranks` the ranks along an axis are."""
        return self.ranks.index(ranks[1]) - self.ranks.index(ranks[0]) if ranks[1:] else 1

    def batch_index(self, rank: int) -> int:
        """Which share of a global batch `rank` takes."""
        index = 0
        for axis, at in zip(AXES, self._places[rank], strict=True):
            if axis.divides_batch:
                index = index * self.sizes[axis.name] + at
        return index


def fit(world: int, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Replace the -1 in `sizes`, and check that they multiply to `world`."""
    asked = ", ".join(f"{name}={size!r}" for name, size in sizes.items())
    given = list(sizes.values())
    if any(type(size) is not int or size == 0 or size < -1 for size in given):
        raise ValueError(f"Mesh sizes are positive integers, or -1 for the rest; got {asked}.")
    if given.count(-1) > 1:
        raise ValueError(f"Only one mesh size may be -1; got {asked}. Give the others a size.")
    fixed = math.prod(size for size in given if size != -1)
    shape = tuple(world // fixed if size == -1 else size for size in given)
    if math.prod(shape) != world:
        raise ValueError(
            f"A mesh of {asked} does not fit {world} rank{'s' * (world > 1)}. "
            f"Choose sizes whose product is {world}, or start another number of ranks."
        )
    return shape
