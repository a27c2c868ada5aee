"""Loops as people write them. Each must resume to the bits that it has without a crash."""

import contextlib
import math
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.runs import CrashError, log_of
from torch import nn

import isoshard
from isoshard.checkpoint import CheckpointError, PerRank, manifest
from isoshard.run.state import _saved_state

pytestmark = pytest.mark.ranks(2)
SOURCES = {"memory": {"snapshot_seconds": 0}, "disk": {"save_every": 2, "snapshot_seconds": 1e9}}
from_both = pytest.mark.parametrize("source", SOURCES)


def layers(*more, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), *more, nn.Linear(6, 2)).to(isoshard.init())
    return isoshard.shard(model, **settings)


def backward(model, rows):
    loss = model(rows.to(isoshard.init())).square().mean()
    loss.backward()
    return loss


def rows_of(step):
    return torch.arange(12.0).view(3, 4).add(step + dist.get_rank()).sin()


def crash_in(run, step):
    if run.step == step:
        torch.zeros(1, device=isoshard.init()).item()  # so that the log's last line is here
        run._snapshots._work.result()
        raise CrashError


def resumed_at(folder, loop, source, crash_at=5):
    """`loop(folder, crash_at, **options)` returns the step that it began at, and its results."""
    with contextlib.suppress(CrashError):
        loop(folder / "broken", crash_at, **SOURCES[source])
    dist.barrier()
    start, *ours = loop(folder / "broken", None, **SOURCES[source])
    _, *expected = loop(folder / "whole", None)
    assert log_of(folder / "broken") == log_of(folder / "whole")
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    return start


@from_both
def test_global_generators_batch_norm_and_two_loops(tmp_path, rank, source):
    def loop(folder, crash_at, **options):
        model = layers(nn.Dropout(0.3), nn.BatchNorm1d(6))
        for seed in torch.manual_seed, random.seed, np.random.seed:
            seed(rank)
        optimizer, total = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.zeros(())
        state = {"a": np.random.default_rng(0), "b": random.Random(0), "sums": {"total": total}}
        with isoshard.Run(folder, model, optimizer, state=state, **options) as run:
            start = run.step
            for end in 2, 4, 8:
                torch.rand(1)  # as `iter(loader)` does
                for _ in run.steps(end):
                    crash_in(run, crash_at)
                    scale = sum(
                        each.random() for each in (random, np.random, *[*state.values()][:2])
                    )
                    optimizer.zero_grad()
                    total += backward(model, torch.randn(3, 4) * scale).item()
                    optimizer.step()
        return start, total, list(model.buffers())

    assert resumed_at(tmp_path, loop, source) == {"memory": 5, "disk": 4}[source]


@pytest.mark.parametrize(
    ("saved", "is_shared", "expected"),
    [
        ((1, "a"), True, ["a", "a"]),
        ((1, "a"), False, ["a", None]),  # Ranks that the script seeds apart stay apart.
        (PerRank([(3, "a"), None, (3, "c")]), True, ["a", None]),
    ],
)
def test_generators_on_another_number_of_ranks(rank, saved, is_shared, expected):
    assert _saved_state(saved, isoshard.transport.Group.world(), is_shared) == expected[rank]


@from_both
def test_gradients_that_accumulate_over_steps(tmp_path, source):
    def loop(folder, crash_at, **options):
        model = layers()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with isoshard.Run(folder, model, optimizer, **options) as run:
            start = run.step
            for step in run.steps(9):
                crash_in(run, crash_at)
                backward(model, rows_of(step))
                if step % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad()
        return (start,)

    assert resumed_at(tmp_path, loop, source) == 3


@from_both
def test_an_average_of_frozen_weights_is_saved_and_the_base_is_not(tmp_path, source):
    def loop(folder, crash_at, **options):
        models = {"model": layers(), "average": layers().requires_grad_(False)}
        models["model"][0].requires_grad_(False)
        ours, average = (each[1].weight for each in models.values())
        optimizer = torch.optim.SGD(models["model"][1].parameters(), 0.1)
        with isoshard.Run(folder, models, optimizer, trainable_only=True, **options) as run:
            start = run.step
            for step in run.steps(6):
                crash_in(run, crash_at)
                backward(models["model"], rows_of(step))
                optimizer.step()
                optimizer.zero_grad()
                if step == 2:
                    average.data.lerp_(ours.data, 0.001)
        return (start,)

    assert resumed_at(tmp_path, loop, source) > 3
    if source == "disk":
        saved = manifest.read(manifest.find(tmp_path / "broken" / "checkpoint"))["tensors"]
        assert {*saved} == {"model/1.weight", "model/1.bias", "average/1.weight"}


def test_state_that_is_left_out_is_noticed(tmp_path, rank):
    model, said = layers(), []
    for crash_at in 3, None:
        options = {"save_every": 2, "snapshot_seconds": math.inf, "say": said.append}
        with contextlib.suppress(CrashError), isoshard.Run(tmp_path, model, **options) as run:
            for position, _ in enumerate(run.steps(5)):
                crash_in(run, crash_at)
                run.log(position)
    warnings = [line for line in said if "Warning" in line]
    assert len(warnings) == (rank == 0)
    assert rank or "step 3 is not as it was before the restart: the data differ" in warnings[0]


def test_a_group_that_was_added_later_is_not_dropped(tmp_path):
    model = layers()
    first, second = (torch.optim.SGD(model[0].parameters(), 0.1) for _ in range(2))
    with isoshard.Run(tmp_path, model, first, save_every=1) as run:
        for _ in run.steps(1):
            first.add_param_group({"params": model[1].parameters()})
    with pytest.raises(CheckpointError, match="Add all groups before"):
        isoshard.Run(tmp_path, model, second)


def test_state_that_cannot_be_saved_fails_in_the_first_step(tmp_path):
    run = isoshard.Run(tmp_path, layers(), state={"places": {"data": tmp_path}})
    with pytest.raises(TypeError, match="Can't save"), run:
        list(run.steps(3))
    assert run.step == 1
