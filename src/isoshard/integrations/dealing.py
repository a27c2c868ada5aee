"""Dealing one process's batches to any number of ranks, each under its own seed.

Rank r of W takes batches r, r + W, ... A batch's seed comes from the epoch and from that index.

Note [Fillers]: the batches may run out before every rank has one, and a trainer would then repeat
examples. Here the other ranks get a copy of a real batch, so that they join in every collective.
Its loss counts for nothing, and neither do its metrics. It has the real batch's seeds too, or it
could use a layer that the real one drops, and the optimizer would step that layer.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from isoshard.runtime.seeding import seed_generators

Seed = Callable[..., int]  # of a purpose and a batch's index, in one epoch of one loader


def place_of(number: int, size: int, rank: int, real: int) -> int:
    """The index, in one process, of this rank's batch in a round that has `real` batches."""
    return number * size + rank % real


def rounds(source: Iterable[Any], size: int, seed: Seed) -> Iterator[list[Any]]:
    """A batch for each rank, or fewer at the end. Samplers and streams may draw numbers."""
    seed_generators(seed("order"))
    batches = []
    for index, batch in enumerate(source):
        batches.append(batch)
        if len(batches) == size:
            yield batches
            batches = []
        seed_generators(seed("order", index))
    if batches:
        yield batches


def deal(source: Iterable[Any], size: int, rank: int, seed: Seed, workers: int) -> Iterator[Any]:
    """This rank's items of a batch sampler, for a DataLoader with so many workers."""
    for number, batches in enumerate(rounds(source, size, seed)):
        place = place_of(number, size, rank, len(batches))
        yield fetched_under(seed("fetch", place), batches[place % size], workers)


def fetched_under(seed: int, indices: Any, workers: int) -> Any:
    """Seed the process that fetches `indices`, for random augmentations and collators."""
    if workers:
        return _ForWorker(seed, indices)
    seed_generators(seed)
    return indices


class _ForWorker:
    """The worker unpickles it just before it fetches, and gets the indices."""

    def __init__(self, seed: int, indices: Any) -> None:
        self._seed, self._indices = seed, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return fetched_under, (self._seed, self._indices, 0)
