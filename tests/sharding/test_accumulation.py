"""Accumulating gradients sends no more than the stage calls for."""

import contextlib
from collections import Counter

import pytest
import torch

import isoshard
from isoshard.sharding.core.executor import Executor


@pytest.fixture
def turns(monkeypatch):
    taken, start = Counter(), Executor.start

    def counting(executor, turn):
        taken[turn.transfer.name.lower()] += 1
        return start(executor, turn)

    monkeypatch.setattr(Executor, "start", counting)
    return taken


def one_bucket(stage, device):
    return isoshard.shard(torch.nn.Linear(4, 4, device=device), stage=stage, transport="p2p")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "reductions"), [(1, 1), (2, 3)])
def test_microbatches_gather_once_below_stage_3(stage, reductions, turns, device):
    model = one_bucket(stage, device)
    for _ in range(3):
        turns.clear()
        with isoshard.microbatches(model, torch.ones(6, 4, device=device)) as share:
            for micro in share:
                model(micro).sum().backward()
        assert turns == {"gather": 1, "reduce": reductions}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_gradients_kept_by_no_sync_go_with_the_next_backward_pass(stage, turns, device):
    model = one_bucket(stage, device)
    for step in range(1, 4):
        for context in isoshard.no_sync(model), contextlib.nullcontext():
            with context:
                model(torch.ones(4, device=device)).sum().backward()
        assert turns["reduce"] == step
        assert model.bias.grad.full_tensor().tolist() == [2 * step] * 4


@pytest.mark.ranks(2)
def test_gradients_that_are_held_back_add_up_in_the_parameters_dtype():
    precision = isoshard.Precision(compute=torch.bfloat16, reduce=torch.float32)
    model = isoshard.shard(torch.nn.Linear(1, 2), precision=precision)
    with isoshard.no_sync(model):
        for value in 256.0, 1.0, 1.0, 1.0:  # in bf16, 256 + 1 is 256
            model(torch.tensor([value])).sum().backward()
    assert model.weight.grad.full_tensor().tolist() == [[259.0], [259.0]]
