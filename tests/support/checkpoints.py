"""Models with every kind of state, and comparisons that don't lean on the checkpoint code."""

import torch
import torch.distributed as dist
from support.models import Tied, data
from support.parallel import slice_of
from support.parity import whole
from torch import nn

import isoshard
from isoshard.runtime import marks


class Counting(nn.Module):
    """Extra state, and a buffer of each kind."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("scale", torch.rand(7))
        self.register_buffer("table", torch.empty(7), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.table.copy_(torch.arange(1, 8) / 4)

    def forward(self, x):
        return x * self.scale * self.table

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Rich(Tied):
    def __init__(self):
        super().__init__()
        self.counting = Counting()
        self.unused = nn.Linear(3, 5)
        self.empty = nn.Parameter(torch.zeros(0, 3))

    def forward(self, x):
        return super().forward(self.counting(x))


def on_meta(make):
    with torch.device("meta"):
        return make()


def train(model, optimizer, steps, items=4):
    for step in steps:
        with isoshard.microbatches(
            model, range(step * items, (step + 1) * items), seed=step
        ) as own:
            for item in own:
                model(data(item)).backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_equal(actual, expected, where="value"):
    """Equal to the bit, and in type. Loaded values and whole copies may be on the host."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            whole(actual),
            whole(expected),
            rtol=0,
            atol=0,
            check_device=False,
            msg=lambda m: f"{where}: {m}",
        )
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_equal(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_equal(*pair, f"{where}[{index}]")
    else:
        assert (type(actual), repr(actual)) == (type(expected), repr(expected)), where


def copy_of_state(model):
    state = model.state_dict()
    return {k: whole(v).clone() if isinstance(v, torch.Tensor) else v for k, v in state.items()}


def on_first(action):
    """Edit files while no other rank looks."""
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def split_by_hand(module, key, dim, ranks, sections):
    """Cut a parameter as tensor parallelism would, with a part of each section on each rank."""
    starts = [sum(sections[:index]) for index in range(len(sections))]
    spans = tuple(
        tuple(
            (start + size * index // len(ranks), start + size * (index + 1) // len(ranks))
            for start, size in zip(starts, sections, strict=True)
        )
        for index in range(len(ranks))
    )
    split = marks.Slicing(dim, tuple(ranks), spans)
    setattr(module, key, slice_of(getattr(module, key), split))
