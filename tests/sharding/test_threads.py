"""Passes from several threads take turns, and a pass may hand its parts to other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from support.models import Stack, build, data
from support.parity import assert_same_gradients, sharded

import isoshard
from isoshard.runtime.device import current_job

BF16 = isoshard.Precision(compute=torch.bfloat16)


def in_threads(work, items):
    device = torch.get_default_device()

    def run(item):
        with device:  # the default device is a thread's own
            return work(item)

    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(run, items))


@pytest.mark.ranks(1, 2)
def test_forward_passes_from_threads(rank):
    model = sharded(Stack, precision=BF16, transport="collective")

    @torch.no_grad()
    def work(item):
        return (model.trunk if item % 2 else model)(data(item + rank))

    for got, want in zip(in_threads(work, range(60)), map(work, range(60)), strict=True):
        assert torch.equal(got, want)


@pytest.mark.ranks(1)
def test_training_in_threads_adds_up_every_gradient():
    precision = isoshard.Precision(compute=torch.float64)  # so that weights are gathered and freed
    model, plain = sharded(Stack, precision=precision), build(Stack)
    in_threads(lambda item: model(data(item)).backward(), range(30))
    for item in range(30):
        plain(data(item)).backward()
    assert_same_gradients(model, plain)


class Branches(Stack):
    def forward(self, x):
        hidden = self.stem(x)
        parts = in_threads(
            lambda part: part(hidden), [*self.blocks, self.stem, self.blocks[0].norm]
        )
        return self.head(sum(parts)).square().mean()


@pytest.mark.ranks(2)
def test_a_forward_pass_that_waits_for_threads_of_its_own():
    model, plain = sharded(Branches, transport="collective"), build(Branches)
    for each in model, plain:
        for item in range(5):
            each(data(item)).backward()
    assert_same_gradients(model, plain)


@pytest.mark.ranks(1)
def test_a_part_keeps_its_weights_when_the_pass_that_it_joined_ends():
    model, inside, ended = build(Stack), threading.Event(), threading.Event()
    x, stem, parts = data(0), model.stem, []

    def forward(x):
        if parts:
            inside.set(), ended.wait(60)
        return x.to(stem.weight.dtype) @ stem.weight

    def start_the_part(*_):
        parts.append(None)
        parts.append(threads.submit(stem, x))
        inside.wait(60)

    stem.forward = forward
    isoshard.shard(model, precision=BF16)
    want = stem(x)
    model.head.register_forward_hook(start_the_part)
    with ThreadPoolExecutor(1) as threads:
        model(x)
        ended.set()
        assert torch.equal(parts[1].result(), want)


@pytest.mark.ranks(1)
def test_a_pass_that_waits_for_another_whole_model_is_told_why(monkeypatch):
    model, other = sharded(Stack), sharded(Stack)
    model.head.register_forward_hook(lambda *_: in_threads(other, [data(0)]))
    monkeypatch.setattr(current_job(), "_timeout", timedelta(seconds=0.1))
    with pytest.raises(RuntimeError, match="Sharded models run one at a time"):
        model(data(0))
