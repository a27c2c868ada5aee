"""accelerate's data loaders, made to yield one process's batches on any number of ranks.

`Accelerator.gather` leaves fillers out: see Note [Fillers].
"""

import itertools
import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, SkipBatchSampler, get_sampler
from accelerate.utils import send_to_device
from torch.utils.data import BatchSampler, IterableDataset

from isoshard.integrations import dealing
from isoshard.integrations.exact import seed_at
from isoshard.integrations.ranks import RankView
from isoshard.integrations.seams import Call
from isoshard.runtime import seeding
from isoshard.runtime.errors import ExactnessWarning
from isoshard.transport import Group

_EPOCHS = "isoshard_epochs.json"


@dataclass
class Reading:
    """A batch that a loader has yielded."""

    seed: int
    ranks: int
    real: int  # of the batches that the ranks got with it
    earlier_unused: bool  # the loader has yielded again before a backward pass or a gather
    used: bool = False

    def real_batches(self) -> int:
        """If a loop reads ahead we can't tell which batch it computes, and so all count."""
        self.used = True
        return self.ranks if self.earlier_unused else self.real

    def warn_if_ahead(self) -> None:
        if self.earlier_unused and self.ranks > 1:
            warnings.warn(
                "exact=True: this loop took several batches before a backward pass. If it trains "
                "on all of them, random numbers and an epoch's last step depend on the number of "
                "ranks. Take each batch when you need it.",
                ExactnessWarning,
                stacklevel=1,
            )


class Dealer(BatchSamplerShard):  # type: ignore[misc]
    """A rank's batches. A loader from `skip_first_batches` shares it with the original."""

    def __init__(self, view: RankView, loader: Any, source: Any, number: int, **how: bool) -> None:
        super().__init__(source, view.size, view.rank, **how)
        self.loader, self.epoch = loader, 0
        self._key = view.seed, number
        self._generator = getattr(getattr(source, "sampler", None), "generator", None)
        if self._generator is not None:
            self._first_seed = Group.world().broadcast(self._generator.initial_seed())

    def seed(self, *place: int | str) -> int:
        return seed_at(*self._key, self.epoch, *place)

    def __len__(self) -> int:
        if self.even_batches or self.split_batches:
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
        if not (self.even_batches or self.split_batches):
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
    if view.seed is None:
        view.seed = Group.world().broadcast(torch.initial_seed())
    alone = {"num_processes": 1, "process_index": 0, "torch_device_mesh": None}
    alone |= {"dispatch_batches": is_stream, "put_on_device": how["put_on_device"] or is_stream}
    loader = original(source, *args, **how | alone)
    if is_stream:
        # `skip_first_batches` keeps this attribute, for which we have no other use.
        loader.slice_fn = Dealer(view, loader, None, number, even_batches=False)
        return loader
    # GRPO finds its rows among all ranks' by their number, so it needs batches of one size.
    even = not view.exact or type(get_sampler(source)).__name__ == "RepeatSampler"
    division = {"split_batches": how["split_batches"], "even_batches": even}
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
            view.reading = reading = Reading(seed, view.size, real, unused)
            seeding.seed_generators(seed)
            dealer.loader.iteration = epoch + loader.end_of_dataloader  # where a checkpoint resumes
            yield batch
    finally:
        if reading is not None:
            reading.real = reading.ranks  # it may be another loader's `outer`
        if view.reading is reading:
            view.reading = outer
    dealer.loader.iteration = loader.iteration = epoch + 1
    seeding.restore_generators(states)


def _sampled(dealer: Dealer, loader: Any, original: Call, size: int) -> Iterator[tuple[Any, int]]:
    """Each batch, and how many ranks have a real one."""
    is_even = dealer.even_batches or dealer.split_batches
    for batch in original(loader):
        is_short = loader.end_of_dataloader and not is_even and dealer.num_processes > 1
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
            parts = [(share, len(batches)) for share in shares]
        dist.scatter_object_list(mine, parts)
        return mine[0]

    loader.begin()
    loader.set_epoch(loader.iteration)
    rounds = dealing.rounds(loader.base_dataloader, view.size, dealer.seed)
    rounds = itertools.islice(rounds, loader.skip_batches, None)
    batch, real = receive()
    while real:
        following = receive()
        loader.end_of_dataloader = not following[1]
        yield send_to_device(batch, loader.state.device), real
        batch, real = following
    loader.end()


def keep_epochs(accelerator: Accelerator) -> None:
    """Have `save_state` keep each loader's epoch. It stands for the state of the generators."""

    def dealt() -> list[Any]:
        return [each for each in accelerator._dataloaders if _dealer_of(each)[0] is not None]

    def save(models: Any, weights: Any, folder: str) -> None:
        if accelerator.is_main_process:
            Path(folder, _EPOCHS).write_text(json.dumps([each.iteration for each in dealt()]))

    def load(models: Any, folder: str) -> None:
        path = Path(folder, _EPOCHS)
        epochs = json.loads(path.read_text()) if path.exists() else []
        for loader, epoch in zip(dealt(), Group.world().broadcast(epochs), strict=False):
            loader.iteration = epoch

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
