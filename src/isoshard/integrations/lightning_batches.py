"""Giving Lightning's ranks the batches of one process, and counting each once in the metrics.

Lightning's sampler deals examples, so its batches change with the number of ranks, and it pads with
repeats. Here all ranks list the batches of one process, and take them in turn: see Note [Fillers].
"""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from isoshard.integrations import dealing
from isoshard.integrations.exact import seed_at
from isoshard.integrations.seams import replaced
from isoshard.integrations.settings import DataParallel
from isoshard.runtime.seeding import seeded


class _Share:
    """A sampler whose items change with the epoch. Persistent workers keep their first sampler."""

    items: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.items


class DealtLoader(wrapt.ObjectProxy):  # type: ignore[misc, type-arg, unused-ignore]
    """This rank's batches of a DataLoader that can list all of them, for `loop` to read.

    The proxy keeps attributes of its own under `_self_`.
    """

    def __init__(self, loader: Any, loop: Any, ranks: DataParallel, seed: int) -> None:
        super().__init__(loader)
        self._self_loop, self._self_ranks, self._self_seed = loop, ranks, seed
        self._self_resumes = loop is loop.trainer.fit_loop
        self._self_sampler = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._self_share, self._self_reader = _Share(), copy.copy(loader)
        # A DataLoader refuses the assignment.
        vars(self._self_reader).update({self._self_sampler: self._self_share, "generator": None})

    def __len__(self) -> int:
        return math.ceil(_count_whole(self.__wrapped__) / self._self_ranks.size)

    def __iter__(self) -> Iterator[Any]:
        """A generator, since Lightning calls `iter` before it has restored or set the epoch."""
        loop, reader, (size, rank, _) = self._self_loop, self._self_reader, self._self_ranks
        loaders = loop._combined_loader
        number = [each is self for each in loaders.flattened].index(True)
        seed = functools.partial(seed_at, self._self_seed, number, loop.trainer.current_epoch)
        start = loop.epoch_loop.batch_progress.current.ready if self._self_resumes else 0
        self._self_resumes = False
        with seeded(seed("sampler")), _undivided(self.__wrapped__):
            batches = list(getattr(self.__wrapped__, self._self_sampler))
        total = count_batches(loaders, self) or len(batches)
        cycled = itertools.islice(itertools.cycle(batches), total)
        mine = dealing.deal(cycled, size, rank, seed, reader.num_workers)
        self._self_share.items = itertools.islice(mine, start, None)
        with seeded(seed("workers", rank)):
            fetching = iter(reader)
        for index in range(start, math.ceil(total / size)):
            with seeded(0):  # `deal` seeds the generators, which the step must find as they were
                batch = next(fetching)
            is_over = dealing.place_of(index, size, rank, total - index * size) >= len(batches)
            yield None if is_over and loaders._mode == "max_size" else batch

    @property
    def _iterator(self) -> Any:
        """Through this Lightning ends persistent workers."""
        return self._self_reader._iterator

    @_iterator.setter
    def _iterator(self, value: Any) -> None:
        self._self_reader._iterator = value

    def load_state_dict(self, state: object) -> None:
        """A stateful loader must not skip again what `__iter__` has skipped."""


def distributed_sampler(loader: Any) -> Any:
    """The loader's `DistributedSampler`, unless a subclass divides in a way of its own."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return sampler if type(sampler).__iter__ is DistributedSampler.__iter__ else None


def _undivided(loader: Any) -> contextlib.AbstractContextManager[None]:
    """Have the user's own sampler list what it would on one rank."""
    if (sampler := distributed_sampler(loader)) is None:
        return contextlib.nullcontext()
    count = len(sampler.dataset)
    return replaced(sampler, num_replicas=1, rank=0, num_samples=count, total_size=count)


def _count_whole(loader: Any) -> int:
    with _undivided(loader):
        return len(loader)


def count_batches(loaders: Any, loader: Any) -> int | None:
    """How many batches one process reads of `loader`, a part of a `CombinedLoader`, if we deal."""
    together = [loader] if loaders._mode == "sequential" else loaders.flattened
    if any(type(each) is not DealtLoader for each in together):
        return None
    counts = [_count_whole(each.__wrapped__) for each in together]
    return min(counts) if loaders._mode == "min_size" else max(counts)


@contextlib.contextmanager
def discarding_metrics(model: torch.nn.Module, logged: Any) -> Iterator[None]:
    """Undo the block's updates to the model's metrics, and to what it logs with `sync_dist`."""

    def metrics() -> list[Metric]:
        synced = [result for result in logged.values() if result.meta.sync.should]
        return [module for module in (*model.modules(), *synced) if isinstance(module, Metric)]

    def copied(state: dict[str, Any]) -> dict[str, Any]:
        return {name: v.clone() if isinstance(v, Tensor) else list(v) for name, v in state.items()}

    before = {id(metric): copied(metric.metric_state) for metric in metrics()}
    yield
    for metric in metrics():
        for name, value in (before.get(id(metric)) or copied(metric._defaults)).items():
            if isinstance(value, list):  # ranks gather lists of one length, dtype and shape
                added = getattr(metric, name)[len(value) :]
                value += [torch.atleast_1d(each)[:0] for each in added if isinstance(each, Tensor)]
            setattr(metric, name, value)


def gather_without_peers(peers: int, state: Tensor, group: Any = None) -> list[Tensor]:
    """A metric's `dist_sync_fn`. Peers have seen the same examples, so one of them counts."""
    return gather_all_tensors(state, group)[::peers]
