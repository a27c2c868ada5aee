"""torch's elementwise optimizers step local tensors, with no dispatch. See Note [Local steps]."""

import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from support.optimizers import Bag, Sliced, assert_same_bits, backward, train
from torch import nn, optim

import isoshard
from isoshard.sharding.module.parameter import ShardedParameter
from isoshard.tensor import ShardedTensor
from isoshard.tensor.optimizers import ELEMENTWISE

pytestmark = pytest.mark.ranks(2)

on_each_layout = pytest.mark.parametrize("layout", ["shards", "replicas", "slices"])


def models(layout):
    if layout == "slices":
        return Sliced(), Bag(Sliced.SHAPES)
    return isoshard.shard(Bag(), stage=3 if layout == "shards" else 0, exact=True), Bag()


def dispatched(call):
    calls = []

    def watching(kind):
        original = kind.__torch_function__.__func__

        def watch(cls, func, *rest):
            calls.append(func)
            return original(cls, func, *rest)

        return mock.patch.object(kind, "__torch_function__", classmethod(watch))

    with watching(ShardedTensor), watching(ShardedParameter):
        call()
    return calls


@on_each_layout
def test_every_optimizer_has_the_same_bits_and_no_dispatch(layout):
    for kind in sorted(ELEMENTWISE, key=repr):
        for foreach in False, True:
            model, plain = models(layout)
            ours, stock = (kind(m.parameters(), 0.05, foreach=foreach) for m in (model, plain))
            for each, optimizer in (model, ours), (plain, stock):
                train(each, optimizer, [0], skip={1})
                train(each, optimizer, [1], skip={2})
            backward(model, 2)
            assert not dispatched(ours.step) and not dispatched(ours.zero_grad), kind
            assert all(param.grad is None for param in model.parameters())
            train(plain, stock, [2])
            assert_same_bits(model, plain)


@on_each_layout
def test_closures_momentum_and_state_that_was_edited(layout):
    for kind, key in (
        (optim.AdamW, "exp_avg"),
        (partial(optim.SGD, momentum=0.9), "momentum_buffer"),
    ):
        model, plain = models(layout)
        for each in model, plain:
            optimizer, weight = kind(each.parameters(), lr=0.1), each.weights[1]
            for step in range(4):
                if step == 2:
                    optimizer.state[weight][key] = torch.arange(35.0).view(5, 7)
                optimizer.zero_grad(set_to_none=step != 1)
                optimizer.step(partial(backward, each, step))
            assert set(optimizer.state) == set(each.parameters())
        assert_same_bits(model, plain)


@pytest.mark.parametrize("fused", [False, True])
def test_a_local_step_is_a_write(fused):
    model = isoshard.shard(nn.Linear(4, 4))
    optimizer = optim.AdamW(model.parameters(), fused=fused)
    x = torch.ones(4, requires_grad=True)
    for _ in range(2):
        model(x).sum().backward()
        stale = model(x).sum()
        optimizer.step()
    row = optimizer.state[model.weight]["exp_avg"][3]
    with isoshard.gathered(model), pytest.raises(RuntimeError, match="gathered"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="modified"):
        stale.backward()
    model(x).sum().backward()
    optimizer.step()
    assert row.tolist() == optimizer.state[model.weight]["exp_avg"].full_tensor()[3].tolist()
    reference = weakref.ref(optimizer)
    del optimizer
    assert reference() is None


def test_gradients_kept_back_are_stepped_and_cleared(rank):
    model, plain = isoshard.shard(Bag(), reduce="sum"), Bag()
    ours, stock = optim.AdamW(model.parameters()), optim.AdamW(plain.parameters())
    for step in range(2):
        with isoshard.no_sync(model):
            model(9).backward()
        ours.zero_grad()
        with isoshard.no_sync(model):
            model(2 * step + rank).backward()
        ours.step()
    train(plain, stock, range(2))
    assert_same_bits(model, plain)


def test_a_compiled_step_after_local_ones():
    model, plain = isoshard.shard(Bag([(5, 3)])), Bag([(5, 3)])
    ours, stock = (optim.AdamW(each.parameters(), foreach=True) for each in (model, plain))
    train(model, ours, range(2))
    backward(model, 2)
    torch.compile(ours.step, backend="eager")()
    train(plain, stock)
    torch.testing.assert_close(model.weights[0].detach().full_tensor(), plain.weights[0].detach())
