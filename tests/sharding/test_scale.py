"""An item's gradient counts once, whenever backward runs and whichever model it reaches."""

import collections
import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.models import Stack, Tied, build, data
from support.parity import assert_same_gradients, backward, sharded
from torch import nn

import isoshard
from isoshard.runtime.errors import ExactnessWarning, MismatchError


def after_the_block(model):
    with isoshard.microbatches(model, range(7)) as share:
        losses = [model(data(item)) for item in share]
    sum(losses).backward()


def through_a_hooked_activation(model):
    kept = []
    with model.blocks[1].register_forward_hook(lambda _, x, y: kept.append(y.sum())):
        with isoshard.microbatches(model, range(6)) as share:
            for item in share:
                model(data(item))
    sum(kept).backward()


def around_the_block(model):
    """All ranks compute the first loss, so its mean is the one-process value."""
    early = model(data(9))
    after_the_block(model)
    early.backward()


def from_a_shared_trunk(model):
    hidden = model.trunk(data(9))
    with isoshard.microbatches(model, range(6)) as share:
        for item in share:
            (hidden * data(item)).sum().backward(retain_graph=True)


def from_a_list(model):
    with isoshard.microbatches(model, range(6), seed=0) as share:
        for item in list(share):
            backward(model, item)


def held_back(model):
    with isoshard.no_sync(model):
        after_the_block(model)
    backward(model, 9)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 3])
def test_it_does_not_matter_when_backward_runs(stage):
    for work in (
        after_the_block,
        through_a_hooked_activation,
        around_the_block,
        from_a_shared_trunk,
        from_a_list,
        held_back,
    ):
        model, plain = sharded(Stack, stage=stage), build(Stack)
        work(model), work(plain)
        assert_same_gradients(model, plain)


@pytest.mark.ranks(2)
def test_exact_warns_of_a_backward_pass_after_the_block():
    with pytest.warns(ExactnessWarning, match="got a gradient after `microbatches`"):
        after_the_block(sharded(Stack, exact=True))


@pytest.mark.ranks(2)
def test_a_loss_that_has_no_one_scale_is_refused():
    model = sharded(Stack)
    with isoshard.microbatches(model, range(2)) as share:
        (inside,) = (model(data(item)) for item in share)
    with pytest.raises(RuntimeError, match="mixes forward passes from inside `microbatches`"):
        (inside + model(data(0))).backward()
    model.zero_grad()
    early = model(data(0))
    with pytest.raises(RuntimeError, match="computed before `microbatches`"):
        with isoshard.microbatches(model, range(2)):
            early.backward()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis", ["tensor", "context"])
def test_a_second_model_on_another_mesh(axis):
    """Two ranks compute each item, and the head's own mesh does not say so."""
    plain = build(lambda: nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 2)]))
    body, head = model = copy.deepcopy(plain)
    isoshard.shard(body, mesh=isoshard.mesh(**{axis: 2})), isoshard.shard(head)

    def train(body, head, items):
        with isoshard.microbatches(body, range(items)) as share:
            for item in share:
                head(body(data(item))).square().mean().backward()

    train(body, head, 4), train(*plain, 4)
    assert_same_gradients(model, plain)
    if axis == "tensor":  # ranks without an item would wait in the body's group, and never come
        with pytest.raises(ValueError, match="Pass a multiple of 2, not 3"):
            train(body, head, 3)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("detach", [list, lambda share: sorted(share, reverse=True)])
def test_items_that_would_run_without_their_seeds_are_refused(detach):
    model = sharded(Tied)
    with pytest.raises(RuntimeError, match=r"as after `list\(share\)`"):
        with isoshard.microbatches(model, range(4), seed=0) as share:
            for item in detach(share):
                backward(model, item)


class Slotted:
    __slots__ = ("itself", "value")

    def __init__(self, value):
        self.value, self.itself = value, self


@pytest.mark.ranks(2)
def test_batches_of_any_class_are_compared(rank):
    model = sharded(Stack)
    kinds = [
        lambda n: SimpleNamespace(
            x=torch.full((3,), n, device="cpu"), on=torch.device("cpu", rank)
        ),
        lambda n: Slotted(np.full(3, n)),
        lambda n: Slotted([(each for each in range(rank)), Slotted(n)]),
        lambda n: collections.deque([n]),
        lambda n: {f"{n}", "a", "b"},
        lambda n: Path(f"part-{n}"),
        lambda n: np.array([str(n), None], object),
        lambda n: bytearray([n]),
    ]
    for make in kinds:
        with isoshard.microbatches(model, [make(0), make(1)]) as share:
            assert len(list(share)) == 1
        with pytest.raises(MismatchError, match="different batches"):
            isoshard.microbatches(model, [make(rank), make(2)]).__enter__()
