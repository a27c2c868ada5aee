"""The least training that `isoshard.check` can look at, with a hook at each stage."""

import torch
import torch.distributed as dist
from torch import nn


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def whole_batch(step):
    return torch.randn(8, 5, generator=torch.Generator().manual_seed(step))


def share(step):
    return whole_batch(step).chunk(dist.get_world_size())[dist.get_rank()]


def average(model):
    for param in model.parameters():
        if param.grad is not None:
            dist.all_reduce(param.grad)
            param.grad /= dist.get_world_size()


def adam(params):
    return torch.optim.Adam(params, lr=0.01)


def train(make=network, *, data=share, reduce=average, optimizer=adam, steps=100, after=None):
    model = make()
    stepper = optimizer(model.parameters())
    for step in range(steps):
        model(data(step)).square().mean().backward()
        reduce(model)
        stepper.step()
        stepper.zero_grad()
        if after:
            after(model, step)
