"""accelerate's data loaders, made to yield one process's batches on any number of ranks.

`Accelerator.gather` leaves fillers out: see Note [Fillers].
"""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, SkipBatchSampler, get_sampler
from accelerate.utils import find_batch_size, send_to_device
from torch.utils.data import BatchSampler, IterableDataset

from isoshard.integrations import dealing
from isoshard.integrations.exact import seed_at
from isoshard.integrations.ranks import RankView
from isoshard.integrations.seams import Call
from isoshard.runtime import seeding
from isoshard.transport import Group

_EPOCHS = "isoshard_epochs.json"


@dataclass
class Reading:
    """A batch that a loader has yielded."""

    seed: int
    ranks: int
    real: int  # of the batches that the ranks got with it
    earlier_unused: bool = False  # the loader yielded again before a backward pass or a gather
    other_real: int | None = None  # `real` of an unused batch from another loader, as under `zip`
    used: bool = False

    def real_batches(self) -> int:
        """If a loop reads ahead we can't tell which batch it computes, and so all count."""
        self.used = True
        return self.ranks if self.earlier_unused else self.real


class Dealer(BatchSamplerShard):  # type: ignore[misc]
    """A rank's batches. A loader from `skip_first_batches` shares it with the original."""

    def __init__(self, view: RankView, loader: Any, source: Any, number: int, **how: bool) -> None:
        super().__init__(source, view.size, view.rank, **how)
        self.loader, self.epoch = loader, 0
        self.unfinished = False  # the epoch, which a checkpoint would then resume
        self._key = view.seed, number
        self._generator = getattr(getattr(source, "sampler", None), "generator", None)
        if self._generator is not None:
            self._first_seed = Group.world().broadcast(self._generator.initial_seed())

    def seed(self, *place: int | str) -> int:
        return seed_at(*self._key, self.epoch, *place)

    def __len__(self) -> int:
        if self.even_batches:
            return int(super().__len__())
        return math.ceil(len(self.batch_sampler) / self.num_processes)

    def __iter__(self) -> Iterator[Any]:
        source, size, rank = self.batch_sampler, self.num_processes, self.process_index
        sampler: Any = getattr(source, "sampler", None)
        for each in source, sampler:
            if hasattr(each, "set_epoch"):
                each.set_epoch(self.epoch)
        if self._generator is not None:  # by the epoch, or a resumed run would repeat the first
            self._generator.manual_seed(self._first_seed + self.epoch)
        workers = self.loader.num_workers
        if not self.even_batches:
            yield from dealing.deal(source, size, rank, self.seed, workers)
            return
        seeding.seed_generators(self.seed("order"))
        for number, indices in enumerate(super().__iter__()):
            yield dealing.fetched_under(self.seed("fetch", number * size + rank), indices, workers)
            seeding.seed_generators(self.seed("order", number))


def prepare(
    view: RankView, number: int, original: Call, source: Any, *args: Any, **how: Any
) -> Any:
    """`number` tells this loader from the others, so that they are shuffled differently."""
    name = "sampler" if isinstance(source.sampler, BatchSampler) else "batch_sampler"
    is_stream = isinstance(source.dataset, IterableDataset) or getattr(source, name) is None
    if is_stream and (how["split_batches"] or how["use_stateful_dataloader"]):
        raise ValueError(
            "Under exact=True and tensor or context parallelism, an IterableDataset can't have "
            "split_batches or use_stateful_dataloader. Turn that off."
        )
    if how["split_batches"]:
        view.conditions.warn("split_batches sizes micro-batches by that number. Turn it off.")
    if source.num_workers > 1 and not source.in_order:
        view.conditions.warn("with in_order=False, batches come as workers finish. Turn it on.")
    if number == 0:
        view.seed = Group.world().broadcast(torch.initial_seed())
    alone = {"num_processes": 1, "process_index": 0, "torch_device_mesh": None}
    alone |= {"dispatch_batches": is_stream, "put_on_device": how["put_on_device"] or is_stream}
    loader = original(source, *args, **how | alone)
    if is_stream:
        # `skip_first_batches` keeps this attribute, for which we have no other use.
        loader.slice_fn = Dealer(view, loader, None, number, even_batches=False)
        return loader
    # GRPO finds its rows among all ranks' by their number, so it needs batches of one size.
    is_grouped = type(get_sampler(source)).__name__ == "RepeatSampler"
    split = view.size > 1 and how["split_batches"]
    division = {"split_batches": split, "even_batches": split or (view.size > 1 and is_grouped)}
    dealer = Dealer(view, loader, getattr(loader, name), number, **division)
    vars(loader.base_dataloader)[name] = dealer  # a DataLoader refuses the assignment
    return loader


def _dealer_of(loader: Any) -> tuple[Dealer | None, int]:
    """Also how many batches its sampler skips."""
    for each in vars(loader).get("slice_fn"), loader.sampler, loader.batch_sampler:
        skipped = 0
        while isinstance(each, SkipBatchSampler):
            each, skipped = each.batch_sampler, skipped + each.skip_batches
        if isinstance(each, Dealer):
            return each, skipped
    return None, 0


def length(original: Call, loader: Any) -> int:
    """Of a stream. accelerate would count peers, and drop a round that doesn't fill."""
    if (dealer := _dealer_of(loader)[0]) is None:
        return int(original(loader))
    return math.ceil(len(loader.base_dataloader) / dealer.num_processes)


def iterate(view: RankView, original: Call, loader: Any) -> Iterator[Any]:
    dealer, skipped = _dealer_of(loader)
    if dealer is None:
        yield from original(loader)
        return
    dealer.epoch = epoch = loader.iteration
    outer, reading, states = view.reading, None, seeding.generator_states()
    is_stream = dealer.batch_sampler is None
    batches = (
        _stream(view, dealer, loader)
        if is_stream
        else _sampled(dealer, loader, original, view.size)
    )
    try:
        for number, (batch, real) in enumerate(batches, skipped + loader.skip_batches):
            seed = dealer.seed("compute", dealing.place_of(number, view.size, view.rank, real))
            unused = reading is not None and not reading.used
            other_real = view.reading.real if view.reading and not view.reading.used else None
            view.reading = reading = Reading(seed, view.size, real, unused, other_real)
            seeding.seed_generators(seed)
            # A loop that breaks off gets a new order the next time, as from a plain loader.
            dealer.loader.iteration, dealer.unfinished = epoch + 1, not loader.end_of_dataloader
            yield batch
    finally:
        if reading is not None:
            reading.real = reading.ranks  # it may be another loader's `outer`
        if view.reading is reading or view.reading is None:
            view.reading = outer
            seeding.restore_generators(states)
    dealer.loader.iteration = loader.iteration = epoch + 1


def _sampled(dealer: Dealer, loader: Any, original: Call, size: int) -> Iterator[tuple[Any, int]]:
    """Each batch, and how many ranks have a real one."""
    for batch in original(loader):
        is_short = loader.end_of_dataloader and not dealer.even_batches
        left = len(dealer.batch_sampler) % dealer.num_processes if is_short else 0
        yield batch, left or size


def _stream(view: RankView, dealer: Dealer, loader: Any) -> Iterator[tuple[Any, int]]:
    """The first rank reads, as in accelerate, since a stream may not repeat its order."""

    def receive() -> Any:
        parts, mine = None, [None]
        if dist.get_rank() == 0:
            batches = next(rounds, [])
            ranks = range(dist.get_world_size())
            shares = [batches and batches[r // view.peers % len(batches)] for r in ranks]
            rows = sum(map(_rows, batches))
            parts = [(share, len(batches), rows) for share in shares]
        dist.scatter_object_list(mine, parts)
        return mine[0]

    loader.begin()
    loader.set_epoch(loader.iteration)
    rounds = dealing.rounds(loader.base_dataloader, view.size, dealer.seed)
    rounds = itertools.islice(rounds, loader.skip_batches, None)
    batch, real, rows = receive()
    while real:
        following = receive()
        loader.end_of_dataloader, loader.remainder = not following[1], rows
        yield send_to_device(batch, loader.state.device), real
        batch, real, rows = following
    loader.end()


def _rows(batch: Any) -> int:
    try:
        return int(find_batch_size(batch))
    except (TypeError, ValueError, IndexError):  # it does not start with a tensor of rows
        return 0


def keep_epochs(accelerator: Accelerator) -> None:
    """Have `save_state` keep each loader's epoch. It stands for the state of the generators."""

    def dealers() -> list[Dealer]:
        return [
            dealer for dealer, _ in map(_dealer_of, accelerator._dataloaders) if dealer is not None
        ]

    def save(models: Any, weights: Any, folder: str) -> None:
        epochs = [each.epoch if each.unfinished else each.loader.iteration for each in dealers()]
        if accelerator.is_main_process:
            Path(folder, _EPOCHS).write_text(json.dumps(epochs))

    def load(models: Any, folder: str) -> None:
        path = Path(folder, _EPOCHS)
        epochs = json.loads(path.read_text()) if path.exists() else []
        for dealer, epoch in zip(dealers(), Group.world().broadcast(epochs), strict=False):
            dealer.loader.iteration, dealer.unfinished = epoch, False

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
