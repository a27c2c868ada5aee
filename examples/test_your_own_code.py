"""Tests of distributed code that isn't isoshard's: `pytest examples/test_your_own_code.py`."""

import pytest
import torch
import torch.distributed as dist

import isoshard


def global_mean(values):
    total = torch.stack([values.sum(), values.new_tensor(len(values))])
    dist.all_reduce(total)
    return total[0] / total[1]


@pytest.mark.ranks(2, 3)
def test_the_mean_weighs_ranks_by_their_counts(rank, world_size, device):
    values = torch.arange(7.0, device=device)
    assert global_mean(values.tensor_split(world_size)[rank]) == 3


def train():
    device = isoshard.init()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(3, 8, 4).to(device):
        model(batch.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_two_ranks_train_as_one_does():
    report = isoshard.check(train, ranks=(2,))
    assert report.ok, report
