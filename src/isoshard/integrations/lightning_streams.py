"""Dealing the batches of a training stream to Lightning's ranks.

Lightning leaves a stream to divide itself, which only some do. So every rank reads it, and it is
dealt only if they all find the same batches.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import wrapt
from torch.utils.data import DataLoader, IterableDataset

from isoshard import sharding
from isoshard.integrations import dealing
from isoshard.integrations.exact import seed_at
from isoshard.integrations.settings import DataParallel
from isoshard.runtime.errors import MismatchError
from isoshard.runtime.seeding import seeded


def is_stream(loader: Any) -> bool:
    return not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)


class _StreamEpoch:
    """One reading of a stream, in rounds. It leaves the generators as they were."""

    def __init__(self, stream: Any, size: int, seed: int, number: int) -> None:
        self.number, self.taken = number, 0
        seed_of = functools.partial(seed_at, seed, 0, number)
        with seeded(seed_of("workers")):
            self.source = iter(stream)
        count = None
        with contextlib.suppress(TypeError, NotImplementedError):
            count = len(stream)  # one process stops there, even if the stream has more
        self._rounds = dealing.rounds(itertools.islice(self.source, count), size, seed_of)
        self._next: list[Any] | None = None
        self.latest: list[Any] = []

    def peek(self) -> list[Any]:
        if self._next is None:
            with seeded(0):
                self._next = next(self._rounds, [])
        return self._next

    def is_shared(self) -> bool:
        """Whether the next round is the same on all ranks."""
        digest = sharding.fingerprint(self.peek(), read_devices=False)
        return sharding.caught_up().all_equal(digest)

    def deal(self, rank: int) -> Iterator[Any]:
        while self.is_shared():
            if not self.peek():
                return
            self.latest, self._next, self.taken = self.peek(), None, self.taken + 1
            yield self.latest[rank % len(self.latest)]
        raise MismatchError(
            "The training stream began alike on all ranks, so its batches were dealt to them, but "
            "now it differs. If each rank should read its own, give the Trainer "
            "use_distributed_sampler=False."
        )


class DealtStream(wrapt.ObjectProxy):  # type: ignore[misc, type-arg, unused-ignore]
    """This rank's batches of the only training stream: all of them, unless it `is_shared`.

    The proxy keeps attributes of its own under `_self_`.
    """

    # Lightning would fill in one that seeds the workers by their rank.
    worker_init_fn = False
    is_shared = False

    def __init__(self, stream: Any, trainer: Any, ranks: DataParallel, seed: int) -> None:
        super().__init__(stream)
        self._self_trainer, self._self_ranks, self._self_seed = trainer, ranks, seed
        self._self_epoch: Any = _StreamEpoch(stream, ranks.size, seed, trainer.current_epoch)
        self.is_shared = self._self_epoch.is_shared()
        # A stream may not give that first round again. Workers need this rank's seeds, though.
        self._self_goes_on = self.is_shared or not getattr(stream, "num_workers", 0)
        self._self_resumes = self.is_shared

    def __len__(self) -> int:
        return math.ceil(len(self.__wrapped__) / (self._self_ranks.size if self.is_shared else 1))

    def __iter__(self) -> Iterator[Any]:
        epoch, number = self._self_epoch, self._self_trainer.current_epoch
        goes_on, self._self_goes_on = self._self_goes_on and epoch.number == number, False
        size, rank, _ = self._self_ranks
        if self.is_shared:
            if not goes_on:
                self._self_epoch = _StreamEpoch(self.__wrapped__, size, self._self_seed, number)
            return self._self_epoch.deal(rank)
        if goes_on:
            return itertools.chain(epoch.peek(), epoch.source)
        self._self_epoch = None  # this ends its workers
        with seeded(seed_at(self._self_seed, number, "workers", rank)):
            return iter(self.__wrapped__)

    def count_round(self, fetcher: Any, index: int) -> int:
        """How many batches round `index` has. A resumed run first reads up to it."""
        if self._self_resumes:
            self._self_resumes = False
            if self._self_epoch.number != self._self_trainer.current_epoch:
                iter(fetcher)  # Lightning began to read before it had restored the epoch
            fetcher.fetched = 0
            for _ in range(index):
                next(fetcher)
        epoch = self._self_epoch
        return len(epoch.latest if epoch.taken > index else epoch.peek())
