"""Tensor-parallel slices are updated and clipped as the tensors that they are cut from."""

from functools import partial

import pytest
import torch
from support.optimizers import (
    Bag,
    Lamb,
    Sliced,
    assert_same_bits,
    assert_same_state,
    backward,
    train,
)
from torch import optim

import isoshard
from isoshard import ShardedOptimizer

layouts = pytest.mark.parametrize(
    "stage",
    [
        pytest.param(None, marks=pytest.mark.ranks(2)),
        pytest.param(0, marks=pytest.mark.ranks(4)),
        pytest.param(3, marks=pytest.mark.ranks(4)),
    ],
)


def models(stage):
    model = Sliced()
    if stage is not None:
        isoshard.shard(model, mesh=isoshard.mesh(tensor=2), stage=stage, exact=True)
    return model, Bag(Sliced.SHAPES)


@layouts
@pytest.mark.usefixtures("like_nccl")
def test_updates_and_state(stage, rank):
    fused = [] if stage is None else [partial(optim.SGD, lr=0.1, momentum=0.9, fused=True)]
    for kind in (Lamb, optim.Adafactor, optim.AdamW, *fused):
        model, plain = models(stage)
        optimizer, stock = ShardedOptimizer(model.parameters(), kind), kind(plain.parameters())
        train(model, optimizer, [0])
        train(plain, stock, [0])
        optimizer.consolidate_state_dict(to=1)
        if rank == 1:
            assert_same_state(optimizer.state_dict(), stock.state_dict())
        optimizer = ShardedOptimizer(model.parameters(), kind)
        optimizer.load_state_dict(stock.state_dict())
        train(model, optimizer, [1, 2])
        train(plain, stock, [1, 2])
        assert_same_bits(model, plain)


@layouts
def test_each_element_counts_once_in_the_norm(stage):
    model, plain = models(stage)
    for order in (2.0, torch.inf):
        for each in (model, plain):
            backward(each, 0)
        norm = isoshard.clip_grad_norm_(model.parameters(), 1.0, order)
        expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0, order)
        torch.testing.assert_close(norm, expected)


@pytest.mark.ranks(4)
def test_a_mesh_without_the_tensor_axis_is_refused():
    model = isoshard.shard(Sliced(), mesh=isoshard.mesh(tensor=2)["shard"])
    with pytest.raises(ValueError, match="same whole isoshard"):
        ShardedOptimizer(model.parameters(), Lamb)
    with pytest.raises(ValueError, match="same whole isoshard"):
        isoshard.clip_grad_norm_(model.parameters(), 1.0)
