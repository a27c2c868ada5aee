"""`exact=True` gives the bits of a plain PyTorch loop."""

import warnings

import pytest
import torch
from support.models import Stack, Tied, build, data
from support.parity import (
    ADAMW,
    SGD,
    all_transports,
    assert_same_gradients,
    assert_trains_alike,
    backward,
    sharded,
)
from torch import nn

import isoshard
from isoshard.layout import cuts
from isoshard.runtime.errors import ExactnessWarning
from isoshard.tensor.optimizers import ELEMENTWISE


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("optimizer", [SGD, ADAMW], ids=["sgd", "adamw"])
def test_a_hundred_steps_leave_no_weight_different(optimizer):
    train = {"steps": 100, "items": 4, "optimizer": optimizer}
    assert_trains_alike(Tied, train=train, bucket_bytes=1 << 20)


@pytest.mark.ranks(3)
@pytest.mark.usefixtures("collectives_like_nccl")
@all_transports
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_every_stage_and_transport(stage, transport):
    assert_trains_alike(
        Tied, stage=stage, transport=transport, train={"items": 5, "optimizer": SGD}
    )


@pytest.mark.ranks(8)
@pytest.mark.parametrize(
    ("replicate", "stage", "transport"),
    [(1, 3, "auto"), (2, 3, "p2p"), (4, 2, "collective"), (2, 1, "auto"), (1, 0, "p2p")],
)
def test_eight_ranks(replicate, stage, transport):
    mesh = isoshard.mesh(replicate=replicate)
    train = {"items": 11, "steps": 2, "optimizer": ADAMW}
    assert_trains_alike(Tied, mesh=mesh, stage=stage, transport=transport, train=train)


@pytest.mark.ranks(4)
@all_transports
def test_hybrid_with_tensors_that_travel_alone(transport, monkeypatch):
    monkeypatch.setattr(cuts, "ALONE_BYTES", 64)
    mesh = isoshard.mesh(replicate=2)
    assert_trains_alike(Tied, mesh=mesh, transport=transport, train={"items": 6})


@pytest.mark.ranks(3)
@pytest.mark.parametrize("items", [0, 1, 2, 7])
def test_any_number_of_micro_batches(items):
    assert_trains_alike(Stack, transport="p2p", train={"items": items})


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_gradients_add_in_their_own_dtype(dtype):
    def work(model, item):
        model(data(item).to(dtype)).backward()

    assert_trains_alike(
        lambda: Stack().to(dtype), work, train={"items": 7, "steps": 1, "optimizer": ADAMW}
    )


@pytest.mark.ranks(3)
def test_a_plain_loop_that_sums_is_exact_even_under_no_sync(rank):
    model, plain = sharded(Stack, exact=True, reduce="sum"), build(Stack)
    with isoshard.no_sync(model):
        backward(model, rank)
    backward(model, 3 + rank)
    for item in range(6):
        backward(plain, item)
    assert_same_gradients(model, plain, exact=True)


@pytest.mark.ranks(2)
def test_two_gradients_in_one_item_warn_once():
    model = sharded(Stack, exact=True)
    with pytest.warns(ExactnessWarning, match="two gradients") as caught:
        with isoshard.microbatches(model, range(4)) as share:
            for item in share:
                backward(model, item)
                backward(model, item)
    assert len(caught) == 1


@pytest.mark.ranks(2)
def test_state_written_by_forward_warns():
    model = sharded(lambda: nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7)), exact=True)
    with pytest.warns(ExactnessWarning, match="buffer `1."):
        with isoshard.microbatches(model, range(2)) as share:
            for item in share:
                model(data(item)).sum().backward()


def inexact(action):
    with warnings.catch_warnings(record=True, action="always") as seen:
        action()
    return " ".join(str(each.message) for each in seen if each.category is ExactnessWarning)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "options", "dtype", "cause"),
    [
        (torch.optim.AdamW, {"fused": True}, torch.float32, "last elements"),
        (torch.optim.SGD, {}, torch.bfloat16, "last elements"),
        (torch.optim.Adafactor, {}, torch.float32, "each element alone"),
    ],
    ids=["fused", "bf16", "Adafactor"],
)
def test_a_stock_optimizer_that_rounds_by_the_cut_warns(kind, options, dtype, cause, device):
    model = sharded(lambda: nn.Linear(7, 5).to(dtype), exact=True)
    model(data(0).to(dtype)).sum().backward()
    said = inexact(kind(model.parameters(), **options).step)
    is_exact = device.type != "cpu" and cause == "last elements"
    assert not said if is_exact else cause in said and "ShardedOptimizer" in said


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", sorted(ELEMENTWISE, key=str), ids=lambda kind: kind.__name__)
def test_a_stock_optimizer_that_does_not_warn_is_exact(kind, device):
    def make():
        return nn.Sequential(nn.Linear(7, 53), nn.Linear(53, 7))

    options = {"fused": True} if device.type != "cpu" and kind is torch.optim.AdamW else {}
    models = sharded(make, exact=True), build(make)
    for model in models:
        optimizer = kind(model.parameters(), **options)
        for step in range(3):
            with isoshard.microbatches(model, [step]) as share:
                for item in share:
                    model(data(item)).square().mean().backward()
            assert not inexact(optimizer.step)
    ours, plain = map(isoshard.full_state_dict, models)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def clip_by_hand(params):
    norm = sum(param.grad.data.norm().item() ** 2 for param in params) ** 0.5
    for param in params:
        param.grad.data.mul_(0.1 / norm)


def log_and_clip(params):
    print([(param.norm().item(), param.grad.norm().item()) for param in params])
    isoshard.clip_grad_norm_(params, 0.1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("clip", "warns"),
    [
        (lambda params: nn.utils.clip_grad_norm_(params, 0.1), True),
        (lambda params: nn.utils.clip_grad_norm_(params, 0.1, foreach=False), True),
        (clip_by_hand, True),
        (lambda params: nn.utils.clip_grad_norm_(params, 0.1, "inf"), False),
        (log_and_clip, False),
    ],
    ids=["torch", "one by one", "by hand", "largest", "ours"],
)
def test_clipping_that_rounds_by_the_cut_warns(clip, warns):
    model = sharded(Stack, exact=True)
    backward(model, 0)
    clip(list(model.parameters()))
    said = inexact(torch.optim.SGD(model.parameters()).step)
    assert "isoshard.clip_grad_norm_" in said if warns else not said


@pytest.mark.ranks(1, 2)
def test_dropout_with_no_seed_warns():
    model = sharded(lambda: nn.Sequential(nn.Linear(7, 7), nn.Dropout()), exact=True)

    def step(seed):
        isoshard.forward_backward(model, range(2), lambda m, i: m(data(i)).sum(), seed=seed)

    assert not inexact(lambda: step(0))
    assert "no `seed`" in inexact(lambda: step(None))


@pytest.mark.ranks(2)
def test_different_thread_counts_warn(rank):
    torch.set_num_threads(1 + rank)
    try:
        with pytest.warns(ExactnessWarning, match="thread count"):
            sharded(Stack, exact=True)
    finally:
        torch.set_num_threads(1)
