"""Training a sharded model beside the same model in plain PyTorch."""

import warnings
from functools import partial

import pytest
import torch
from support.models import build, data, manual_seed
from torch.distributed.tensor import DTensor

import isoshard

SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.01)
# The default, since DTensor takes milliseconds to plan each new operation and shape.
STATELESS = partial(SGD, momentum=0)
ADAMW = partial(torch.optim.AdamW, lr=0.01)

ON_CPU = pytest.mark.ranks(device="cpu")
SHARED = pytest.param("shared", marks=ON_CPU)
all_transports = pytest.mark.parametrize("transport", [SHARED, "p2p", "collective"])
both_transports = pytest.mark.parametrize("transport", [SHARED, "collective"])


def whole(tensor):
    """Through DTensor's own gather, so that it doesn't lean on the code under test."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same(actual, expected, name, exact):
    """Each rank compares the rows that it should hold, which is far quicker than gathering."""
    assert actual.shape == expected.shape, name
    actual = actual.detach()
    if isinstance(actual, DTensor):
        mesh = actual.device_mesh
        for axis, placement in enumerate(actual.placements):
            assert not placement.is_partial(), name
            if placement.is_shard():
                dim = placement.dim
                parts = [*expected.chunk(mesh.size(axis), dim), expected.narrow(dim, 0, 0)]
                expected = parts[min(mesh.get_local_rank(axis), len(parts) - 1)]
        actual = actual.to_local()
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(actual, expected, msg=lambda m: f"{name}: {m}", **tolerance)


def pairs(model, plain):
    mine, theirs = dict(model.named_parameters()), dict(plain.named_parameters())
    assert list(mine) == list(theirs)
    return [(name, mine[name], theirs[name]) for name in mine]


def assert_same_gradients(model, plain, exact=False):
    for name, param, expected in pairs(model, plain):
        assert (param.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            assert_same(param.grad, expected.grad.to_dense(), f"the gradient of {name}", exact)


def assert_same_weights(model, plain, exact=False):
    for name, param, expected in pairs(model, plain):
        assert_same(param, expected.detach(), name, exact)


def sharded(make, **options):
    """Tiny units would all merge into one bucket, and so hide any mistake of order."""
    return isoshard.shard(build(make), **{"bucket_bytes": 0, **options})


def backward(model, item):
    model(data(item)).backward()


def train_both(
    model,
    plain,
    work=backward,
    *,
    steps=2,
    items=4,
    exact=True,
    optimizer=STATELESS,
    each_step=None,
):
    """Run `work(model, item)` over the same items, and compare gradients and weights."""
    optimizers = [optimizer(each.parameters()) for each in (model, plain)]
    for step in range(steps):
        batch = list(range(step * items, (step + 1) * items))
        for index, item in enumerate(batch):
            manual_seed(step * 1_000_003 + index)
            work(plain, item)
        with warnings.catch_warnings():
            warnings.filterwarnings("error" if exact else "ignore", "exact=True")
            with isoshard.microbatches(model, batch, seed=step) as share:
                for item in share:
                    work(model, item)
        if step < 3:
            assert_same_gradients(model, plain, exact)
        for each in optimizers:
            each.step()
            each.zero_grad()
        if each_step is not None:
            each_step(model, step)
            each_step(plain, step)
    assert_same_weights(model, plain, exact)


def assert_trains_alike(make, work=backward, *, bits=True, train=None, **options):
    """With `bits` the model is sharded with exact=True, and must match to the last bit."""
    model, plain = sharded(make, exact=bits, **options), build(make)
    train_both(model, plain, work, exact=bits, **(train or {}))
    return model, plain
