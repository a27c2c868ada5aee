"""State leaves and enters any optimizer in terms of whole parameters."""

import copy
from functools import partial

import pytest
import torch
from support.optimizers import Bag, Lamb, Sliced, assert_same_bits, train
from torch import optim

import isoshard
from isoshard import ShardedOptimizer
from isoshard.optim.kinds import options_of
from isoshard.optim.state import Held, held_state, restore_state
from isoshard.runtime import marks

FUSED = partial(optim.AdamW, lr=0.1, fused=True)


def saved_for(model, plain, stock):
    return {
        param: {
            key: Held(value, param) if isinstance(value, torch.Tensor) else value
            for key, value in stock.state.get(twin, {}).items()
        }
        for param, twin in zip(model.parameters(), plain.parameters(), strict=True)
    }


def assert_holds(optimizer, model, plain, stock):
    held = held_state(optimizer)
    for param, twin in zip(model.parameters(), plain.parameters(), strict=True):
        for key, entry in held.get(param, {}).items():
            expected = stock.state[twin][key]
            if isinstance(entry, Held):
                assert type(entry.values) is torch.Tensor
                assert entry.shape == tuple(expected.shape)
                if entry.cut_like_param:
                    expected = marks.cut_out(expected, marks.part_of(param))
                entry = entry.values
            torch.testing.assert_close(entry, expected, rtol=0, atol=0, check_device=False)
    holders = torch.tensor([param in held for param in model.parameters()]).int()
    torch.distributed.all_reduce(holders)
    assert (holders > 0).tolist() == [bool(stock.state.get(p)) for p in plain.parameters()]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["sharded", "sliced", "plain"])
def test_state_goes_in_and_comes_out(layout):
    mesh = isoshard.mesh(tensor=2 if layout == "sliced" else 1)
    for kind, ours in [(optim.NAdam, False), (optim.ASGD, True), (FUSED, True), (Lamb, True)]:
        model, plain = (Sliced(), Bag(Sliced.SHAPES)) if layout == "sliced" else (Bag(), Bag())
        if layout != "plain":
            isoshard.shard(model, mesh=mesh, exact=True)
        make = partial(ShardedOptimizer, optimizer_class=kind) if ours else kind
        optimizer, stock = make(model.parameters()), kind(plain.parameters())
        train(model, optimizer, [0], skip={1})
        train(plain, stock, [0], skip={1})
        assert_holds(optimizer, model, plain, stock)
        optimizer = make(model.parameters())
        optimizer.param_groups[0].update(copy.deepcopy(options_of(stock.param_groups[0])))
        restore_state(optimizer, saved_for(model, plain, stock))
        assert_holds(optimizer, model, plain, stock)
        train(model, optimizer, [1])
        train(plain, stock, [1])
        assert_same_bits(model, plain)
        restore_state(optimizer, {})
        assert held_state(optimizer) == {}


@pytest.mark.parametrize("make", [FUSED, partial(ShardedOptimizer, optimizer_class=FUSED)])
def test_state_takes_the_parameters_dtype_and_strides(make):
    model, plain = Bag(dtype=torch.bfloat16), Bag()
    model.to(memory_format=torch.channels_last)
    stock = optim.AdamW(plain.parameters())
    plain(0).backward()
    stock.step()
    optimizer = make(model.parameters())
    restore_state(optimizer, saved_for(model, plain, stock))
    state, weight = optimizer.state[model.weights[7]], model.weights[7]
    assert (state["exp_avg"].dtype, state["exp_avg"].stride()) == (weight.dtype, weight.stride())
    assert state["step"].dtype == torch.float32
