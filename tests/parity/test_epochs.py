"""The ranks must divide a data set, though the first steps would agree whatever they took."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import toys
from torch.utils import data as D

import isoshard

DATA = torch.randn(201, 5, generator=torch.Generator().manual_seed(0))
LARGE = torch.linspace(0, 1, 25_000).view(-1, 5)
BLANKS = torch.cat([DATA, torch.ones(20, 5)])


def augment(x):
    return x + torch.randn_like(x)


class Rolled(D.Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        return DATA[0] + (index + 9_000 * dist.get_rank()) % len(self) / 1e4


class Augmented(D.Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return augment(DATA[index])


class Jittered(Augmented):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(dist.get_rank())

    def __getitem__(self, index):
        return DATA[index] + torch.randn(5, generator=self.generator)


class Stream(D.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


def shuffled(rows=DATA):
    return rows[torch.randperm(len(rows))]


def weighted(count):
    return D.DataLoader(DATA, 4, sampler=D.WeightedRandomSampler([1] * len(DATA), count))


def shard():
    return torch.cat([DATA[:1], DATA[1:].split(64)[dist.get_rank()]])


def mine(rows):
    return rows[dist.get_rank() :: dist.get_world_size()]


def sampled(data, drop_last=False, **options):
    return D.DataLoader(data, 4, sampler=D.DistributedSampler(data, **options), drop_last=drop_last)


def streamed(samples, size=4):
    return D.DataLoader(Stream(samples), size)


def forever(make):
    return itertools.chain.from_iterable(make() for _ in itertools.count())


def train(make_loader):
    model = toys.network()
    optimizer = toys.adam(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    with torch.no_grad():  # Every rank may validate on everything.
        held_out = iter(D.DataLoader(DATA, 4, shuffle=True))
        model(next(held_out))
    for batch in make_loader():
        model(batch).square().mean().backward()
        toys.average(model)
        optimizer.step()
        optimizer.zero_grad()


WRONG = {
    "shuffles": ("same-data", lambda: D.DataLoader(DATA, 4, shuffle=True)),
    "shuffles a large set": ("same-data", lambda: D.DataLoader(LARGE, 4, shuffle=True)),
    "augments": ("same-data", lambda: D.DataLoader(Augmented(), 4)),
    "augments in a worker": (
        "same-data",
        lambda: D.DataLoader(Augmented(), 4, num_workers=1, multiprocessing_context="fork"),
    ),
    "augments by a generator": ("data", lambda: D.DataLoader(Jittered(), 4)),
    "seeds its sampler": ("same-data", lambda: sampled(DATA, seed=dist.get_rank())),
    "shuffles before its sampler": ("same-data", lambda: sampled(shuffled())),
    "shuffles a stream": ("same-data", lambda: streamed(shuffled)),
    "shuffles an endless stream": ("same-data", lambda: streamed(partial(forever, shuffled))),
    "shuffles its own batches": ("same-data", lambda: streamed(lambda: shuffled().split(4), None)),
    "shuffles a stream with blanks": ("same-data", lambda: streamed(partial(shuffled, BLANKS))),
    "shuffles an endless stream with blanks": (
        "same-data",
        lambda: streamed(partial(forever, partial(shuffled, BLANKS))),
    ),
    "shuffles a doubled stream": (
        "same-data",
        lambda: streamed(lambda: shuffled(DATA.repeat(2, 1))),
    ),
    "shuffles a doubled stream before dividing": (
        "same-data",
        lambda: streamed(lambda: mine(shuffled(DATA.repeat(2, 1)))),
    ),
    "draws a whole epoch": ("same-data", lambda: weighted(len(DATA))),
    "augments a stream": ("same-data", lambda: streamed(lambda: map(augment, LARGE))),
    "augments a stream beforehand": ("data", lambda: streamed(lambda: augment(DATA))),
    "shuffles a large set beforehand": ("data", lambda: sampled(Rolled(), shuffle=False)),
    "divides twice": ("skipped-data", lambda: sampled(mine(DATA))),
}
RIGHT = {
    "pads": lambda: sampled(Augmented()),
    "drops": lambda: sampled(DATA[:23], drop_last=True),
    "has repeated samples": lambda: sampled(DATA[:20].repeat(10, 1)),
    "has its data twice": lambda: sampled(D.ConcatDataset([DATA[:101]] * 2), shuffle=False),
    "has its stream twice": lambda: streamed(lambda: mine(DATA[:101].repeat(2, 1))),
    "divides a cycle": lambda: streamed(
        lambda: itertools.islice(
            itertools.cycle(DATA[:200]), dist.get_rank(), None, dist.get_world_size()
        )
    ),
    "loads its own shard": lambda: D.DataLoader(shard(), 4),
    "draws its part of an epoch": lambda: weighted(len(DATA) // dist.get_world_size()),
    "divides by hand": lambda: D.DataLoader(mine(DATA), 4, shuffle=True),
    "divides a stream": lambda: streamed(lambda: mine(DATA)),
    "divides its own batches": lambda: streamed(lambda: map(mine, DATA[:200].split(12)), None),
    "makes data for the ranks": lambda: sampled(torch.randn(20 * dist.get_world_size(), 5)),
    "makes up a stream": lambda: streamed(lambda: (torch.randn(5) for _ in range(99))),
    "makes up blocks": lambda: streamed(partial(forever, lambda: torch.randn(300, 5))),
    "draws with replacement": lambda: D.DataLoader(
        DATA, 4, sampler=D.RandomSampler(DATA, replacement=True, num_samples=10**10)
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_ranks_that_do_not_divide_the_data_set(name):
    cause, make_loader = WRONG[name]
    report = isoshard.check(partial(train, make_loader), steps=1)
    assert (report.finding and report.finding.cause) == cause, str(report)


@pytest.mark.parametrize("name", RIGHT)
def test_ranks_that_do(name):
    report = isoshard.check(partial(train, RIGHT[name]), ranks=3, steps=1)
    assert report.ok, str(report)


@pytest.mark.parametrize(("odd_rank", "steps"), [(0, 1), (0, 5), (1, 5)])
def test_one_rank_may_make_passes_that_the_others_do_not(odd_rank, steps):
    def train():
        model = toys.network()
        optimizer = toys.adam(model.parameters())
        loader, held_out = D.DataLoader(mine(DATA[:16]), 4), D.DataLoader(DATA[16:24], 4)
        if odd := dist.get_rank() == odd_rank:
            next(iter(loader))
        for _ in range(3):
            for batch in loader:
                model(batch).square().mean().backward()
                toys.average(model)
                optimizer.step()
                optimizer.zero_grad()
            if odd:
                with torch.no_grad():
                    [model(batch) for batch in held_out]

    report = isoshard.check(train, steps=steps)
    assert report.ok, str(report)


def test_a_pass_that_fills_a_cache_is_not_taken_for_the_training(tmp_path):
    def make_loader():
        if dist.get_rank() == 0 and not (tmp_path / "mean").exists():
            torch.save(sum(x.sum() for x in D.DataLoader(DATA, 64)), tmp_path / "mean")
        return sampled(DATA)

    report = isoshard.check(partial(train, make_loader), steps=2)
    assert report.ok, str(report)


def test_passes_that_cannot_be_told_apart_prove_no_difference():
    def make_loader():
        if dist.get_world_size() > 1:
            list(sampled(DATA[:8]))
            return sampled(DATA)
        return D.DataLoader(DATA, 4)

    report = isoshard.check(partial(train, make_loader), steps=2)
    assert (report.verdict, report.finding.cause) == ("inconclusive", "data"), str(report)
