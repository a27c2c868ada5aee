"""`exact=True` gives the bits of a plain PyTorch loop."""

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


@pytest.mark.ranks(2)
def test_a_stock_fused_optimizer_warns():
    model = sharded(Stack, exact=True)
    backward(model, 0)
    with pytest.warns(ExactnessWarning, match="ShardedOptimizer"):
        torch.optim.AdamW(model.parameters(), fused=True).step()


@pytest.mark.ranks(2)
def test_different_thread_counts_warn(rank):
    torch.set_num_threads(1 + rank)
    try:
        with pytest.warns(ExactnessWarning, match="thread count"):
            sharded(Stack, exact=True)
    finally:
        torch.set_num_threads(1)
