"""Optimizers that isoshard has never seen, and bags of tensors for them to step."""

import torch
import torch.distributed as dist
from support.parallel import slice_of
from support.parity import assert_same
from torch import nn

import isoshard
from isoshard.runtime import marks

ODD = [(37, 13), (5, 7), (1, 19), (101,), (3,), (), (0, 4), (6, 3, 2, 5), (64, 16)]
MATRICES = [(37, 13), (5, 7), (1, 19), (2, 64), (64, 16)]


class Lamb(torch.optim.Optimizer):
    """Needs whole tensors, keeps a master copy from its constructor, and counts in its groups."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr, "count": torch.tensor(0, device="cpu")})

    def add_param_group(self, group):
        super().add_param_group(group)
        group["count"] = group["count"].clone()
        for param in group["params"]:
            self.state[param].update(master=param.detach().double(), seen=0)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for param in (p for p in group["params"] if p.grad is not None):
                state = self.state[param]
                state["seen"] += 1
                trust = param.norm() / (param.grad.norm() + 1e-6) / group["count"]
                param.copy_(state["master"].sub_(group["lr"] * trust * param.grad))


class Normalized(torch.optim.Optimizer):
    """Divides by the norm of all gradients together."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        params = [p for group in self.param_groups for p in group["params"]]
        self.param_groups[0]["norm"] = norm = torch.stack([p.grad.norm() for p in params]).norm()
        for param in params:
            param.sub_(param.grad * self.param_groups[0]["lr"] / norm)


class Bag(nn.Module):
    """Its gradients are random, and depend on the weights."""

    def __init__(self, shapes=ODD, dtype=torch.float32):
        super().__init__()
        self.shapes = shapes
        self.weights = nn.ParameterList(values.to(dtype) for values in Bag.targets(self, 1000))

    def targets(self, item):
        generator = torch.Generator().manual_seed(item)
        drawn = [torch.randn(shape, generator=generator, device="cpu") for shape in self.shapes]
        return [each.to(torch.get_default_device()) for each in drawn]

    def forward(self, item, skip=()):
        pairs = enumerate(zip(self.weights, self.targets(item), strict=True))
        return sum((w - x.to(w.dtype)).square().sum() for at, (w, x) in pairs if at not in skip)


class Sliced(Bag):
    """A `Bag` whose first three weights are divided between two tensor-parallel `ranks`."""

    SHAPES = ((9, 8), (5, 7), (12, 3), (6, 5), (7,))
    SPANS = (
        (0, (((0, 5),), ((5, 9),))),
        (1, (((0, 2), (4, 5)), ((2, 4), (5, 7)))),
        (0, (((0, 3), (6, 9)), ((3, 6), (9, 12)))),
    )

    def __init__(self):
        super().__init__(self.SHAPES)
        first = dist.get_rank() // 2 * 2
        self.splits = [marks.Slicing(dim, (first, first + 1), x) for dim, x in self.SPANS]
        for index, split in enumerate(self.splits):
            self.weights[index] = slice_of(self.weights[index], split)


def backward(model, step, **kwargs):
    with isoshard.microbatches(model, [2 * step, 2 * step + 1]) as share:
        for item in share:
            model(item, **kwargs).backward()


def train(model, optimizer, steps=range(3), **kwargs):
    """Sharded models divide the items. Plain ones are replicas, which each take all."""
    for step in steps:
        backward(model, step, **kwargs)
        optimizer.step()
        optimizer.zero_grad()


def assert_same_bits(model, plain):
    for index, (mine, theirs) in enumerate(zip(model.weights, plain.weights, strict=True)):
        mine = mine.detach().full_tensor() if marks.split_of(mine) else mine
        assert_same(mine, theirs.detach(), f"weight {index}", exact=True)


def assert_same_state(actual, expected):
    assert list(actual["state"]) == sorted(expected["state"])
    exactly = {"rtol": 0, "atol": 0, "check_device": False}  # consolidated state is on the host
    torch.testing.assert_close(actual["state"], expected["state"], **exactly)
    assert actual["param_groups"] == expected["param_groups"]
