"""The hosts wait for each other as often in a deep model as in a shallow one."""

import gc
from functools import partial

import pytest
import torch
from support import models
from support.models import data
from support.parallel import (
    PLAN,
    FusedAttention,
    Transformer,
    assert_alike,
    assert_gradients,
    everyone,
    loss,
    twins,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.parallel.oracle import Oracle
from isoshard.transport import Group

PAIR = {"up": "colwise", "down": "rowwise"}


class Recomputing(Transformer):
    reentrant = None

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x, self.rate)
            else:
                x = checkpoint(block, x, self.rate * 1, use_reentrant=self.reentrant)
        return self.head(x)


def spread(layout, blocks):
    options = {"attention": FusedAttention} if layout == "undivided" else {}
    model, plain = twins(partial(Recomputing, blocks=blocks, **options))
    if layout in ("tensor", "sequence", "sharded", "both"):
        mesh = isoshard.mesh(tensor=2, context=2 if layout == "both" else 1)
        isoshard.tensor_parallel(model, mesh=mesh, plan=PLAN, sequence_parallel=layout != "tensor")
    if layout in ("context", "undivided", "both"):
        isoshard.context_parallel(model)
    return isoshard.shard(model) if layout == "sharded" else model, plain


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(layout, marks=pytest.mark.ranks(4 if layout in ("sharded", "both") else 2))
        for layout in ("tensor", "sequence", "context", "undivided", "sharded", "both")
    ],
)
@pytest.mark.filterwarnings("ignore:context_parallel")
def test_agreements_do_not_grow_with_the_blocks(layout, monkeypatch):
    calls, start = [], Group.start_maximum
    monkeypatch.setattr(Group, "start_maximum", lambda *args: calls.append(0) or start(*args))

    monkeypatch.setattr(Oracle, "is_due", lambda *_: False)  # a check has agreements of its own

    def agreements(blocks):
        gc.collect()  # a model that is freed later would make the schedules be learned again
        (model, plain), counts = spread(layout, blocks), []
        assert_alike(model, plain, lengths=(8, 7, 6, 1))
        for model.reentrant in (None, False) if layout == "sharded" else (None, False, True):
            calls.clear()
            for each in model, plain:  # new lengths, and passes that overlap
                first, second, third = (loss(each, length, length) for length in (9, 1, 12))
                first.backward()
                (second + third).backward()
            counts.append(len(calls))
            assert_gradients(model, plain)
        return counts

    assert agreements(2) == agreements(3)


class Picky(nn.Module):
    """Its second region gets something other than the block's tokens."""

    def __init__(self, pick):
        super().__init__()
        self.first, self.second, self.pick = models.Block(), models.Block(), pick
        self.memory = nn.Parameter(torch.randn(4 * 7))

    def forward(self, x):
        x = self.first(x)
        if not self.pick:  # as long as each rank's part of 8 tokens, and the first's of 7
            return x + self.second(self.memory.view(4, 7)).mean(0)
        chosen = x[:, 0] > x[:, 1]
        return x.index_put((chosen,), self.second(x[chosen]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("pick", [False, True], ids=["whole", "selected"])
def test_a_region_that_gets_other_tokens_than_its_block(pick):
    def vector_loss(model, item, length):
        return model(data(item, (length, 7)).double()).square().sum()

    model, plain = twins(lambda: nn.Sequential(Picky(pick), Picky(pick)).double())
    isoshard.tensor_parallel(model, plan=PAIR, sequence_parallel=True)
    assert_alike(model, plain, lengths=(8, 8, 7, 7, 10, 1), loss=vector_loss)


def skip_padding(mlp, x):
    kept = x.detach().any(-1)
    return mlp(x) + x if kept.all() else x.index_put((kept,), mlp(x[kept]), accumulate=True)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = models.Block()

    def forward(self, x):
        return skip_padding(self.mlp, x)


@pytest.mark.ranks(2)
def test_a_selection_that_starts_in_a_later_pass_and_on_one_rank():
    def padded_loss(model, item, padding):
        x = data(item, (8, 7)).double()
        x[8 - padding :] = 0
        return model(x).square().sum()

    model, plain = twins(lambda: nn.Sequential(Skipping(), Skipping()).double())
    isoshard.tensor_parallel(model, plan=PAIR, sequence_parallel=True)
    assert_alike(model, plain, lengths=(0, 0, 2, 0), loss=padded_loss)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.mlp = nn.Dropout(0.5), models.Block()
        self.mlp.norm = nn.Dropout(0.5)

    def forward(self, x):
        return self.mlp(self.own(self.mlp(self.own(x))))


@pytest.mark.ranks(2)
def test_regions_share_new_masks_while_a_rank_has_no_tokens():
    model, draws = nn.Sequential(Twice(), Twice(), Twice()), []
    isoshard.tensor_parallel(model, plan=PAIR, sequence_parallel=True)
    for block in model:
        block.mlp.norm.register_forward_hook(lambda *_: draws.append(torch.rand(()).item()))
    for _ in range(3):
        model(data(0, (1, 7)))
    assert everyone().gather(draws) == [draws] * 2
    assert len(set(draws)) == 18


class Sometimes(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.rare, self.never = models.Block(), nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, x):
        return self.mlp(self.rare(x) if len(x) else x)


@pytest.mark.ranks(2)
def test_a_parameter_that_one_rank_used_and_one_that_none_did():
    model, plain = twins(lambda: nn.Sequential(Sometimes(), Sometimes()).double())
    isoshard.tensor_parallel(model, plan=PAIR, sequence_parallel=True)
    for each in model, plain:
        each(data(0, (1, 7)).double().requires_grad_()).square().sum().backward()
    assert_gradients(model, plain)
