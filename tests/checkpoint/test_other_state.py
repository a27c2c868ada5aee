"""Quantized optimizer state, schedule-free optimizers, and sharded tensors in `extra`."""

import pytest
import torch
from support.parity import whole
from torch import nn

import isoshard
from isoshard.checkpoint import CheckpointError
from isoshard.runtime import subclasses


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 68))


def train(model, optimizer, steps):
    for step in steps:
        batches = torch.arange(2 * 64).view(2, 1, 64).add(step).sin()
        with isoshard.microbatches(model, batches) as share:
            for batch in share:
                model(batch).square().mean().backward()
        with torch.device("cpu"):  # torchao's step counter would follow the default device
            optimizer.step()
        optimizer.zero_grad()


def assert_same(model, plain):
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    assert all(torch.equal(whole(ours), theirs) for ours, theirs in pairs)


@pytest.mark.ranks(2)
@torch.compiler.set_stance("force_eager")  # torchao would compile its step
def test_quantized_optimizer_state(rank, tmp_path, monkeypatch):
    from torchao.optim import Adam4bit, Adam8bit

    def sharded(kind, **options):
        model = isoshard.shard(build(), exact=True, **options)
        return model, isoshard.ShardedOptimizer(model.parameters(), kind)

    for kind in Adam8bit, Adam4bit:
        plain = build()
        train(plain, kind(plain.parameters()), range(4))
        model, optimizer = sharded(kind)
        train(model, optimizer, range(2))
        isoshard.save(tmp_path, model, optimizer)
        fresh = build()
        for resumed in sharded(kind, stage=0), (fresh, kind(fresh.parameters())):
            isoshard.load(tmp_path, *resumed)
            train(*resumed, range(2, 4))
            assert_same(resumed[0], plain)
        for target in range(2):
            optimizer.consolidate_state_dict(to=target)
            if target == rank:
                state = optimizer.state_dict()
        optimizer = isoshard.ShardedOptimizer(model.parameters(), kind)
        optimizer.load_state_dict(state)
        train(model, optimizer, range(2, 4))
        assert_same(model, plain)
    monkeypatch.setattr(subclasses, "named", lambda name: None)
    with pytest.raises(CheckpointError, match=r"OptimState4bit.*Import its library"):
        isoshard.load(tmp_path, model, optimizer)
    assert_same(model, plain)


@pytest.mark.ranks(1, 2)
def test_schedule_free_switches_and_resumes(tmp_path):
    kind = pytest.importorskip("schedulefree").AdamWScheduleFree
    plain = build()
    model, resumed = (isoshard.shard(build(), exact=True) for _ in range(2))
    theirs = kind(plain.parameters())
    ours, later = (isoshard.ShardedOptimizer(m.parameters(), kind) for m in (model, resumed))
    for each, optimizer in (plain, theirs), (model, ours):
        optimizer.train()
        train(each, optimizer, range(3))
        optimizer.eval()
    assert_same(model, plain)
    isoshard.save(tmp_path, model, ours)
    isoshard.load(tmp_path, resumed, later)
    for each, optimizer in (plain, theirs), (resumed, later):
        optimizer.train()
        train(each, optimizer, range(3, 5))
    assert_same(resumed, plain)
    assert not hasattr(isoshard.ShardedOptimizer(model.parameters(), torch.optim.SGD), "train")


@pytest.mark.ranks(3)
def test_a_moving_average_in_extra(tmp_path):
    def average_of(model):
        return {name: (2 * param.detach()).double() for name, param in model.named_parameters()}

    model = isoshard.shard(build())
    isoshard.save(tmp_path, model, extra={"ema": average_of(model), "step": 3})
    with torch.device("meta"):
        blank = build()
    for target in model, isoshard.shard(blank, stage=0), build():
        loaded = isoshard.load(tmp_path, target)["ema"]
        for name, expected in average_of(target).items():
            assert getattr(loaded[name], "placements", 0) == getattr(expected, "placements", 0)
            assert torch.equal(whole(loaded[name]).cpu(), whole(expected).cpu())
    with pytest.raises(TypeError, match=r"extra\['0.weight'\], a DTensor.*Pass its model"):
        isoshard.save(tmp_path, {}, extra=average_of(model))


def test_what_a_module_derives_after_load_state_dict_is_renewed(tmp_path):
    def renew(layer, keys):
        layer.total = layer.weight.sum().item()

    saved, model = (torch.nn.Sequential(torch.nn.Linear(3, 2)) for _ in range(2))
    model[0].register_load_state_dict_post_hook(renew)
    isoshard.save(tmp_path, saved)
    isoshard.load(tmp_path, model)
    assert model[0].total == saved[0].weight.sum().item()


class Derives(nn.Linear):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self.total = whole(self.weight).sum().item()


@pytest.mark.ranks(2)
def test_pre_hooks_and_overrides_see_what_is_loaded(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(Derives(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))

    def edit(module, state, prefix, *unused):
        state[prefix + "weight"] = 2 * state[prefix + "weight"]
        del state[prefix + "bias"]

    def hooked(model):
        model[2].register_load_state_dict_pre_hook(edit)
        return model

    saved, expected = make(0), hooked(make(1))
    saved(torch.eye(3))
    expected.load_state_dict(saved.state_dict(), strict=False)
    isoshard.save(tmp_path, saved)
    with torch.device("meta"):
        blank = isoshard.shard(make(1))
    for model in hooked(make(1)), isoshard.shard(hooked(make(1))), blank:
        isoshard.load(tmp_path, model)
        assert_same(model, saved if model is blank else expected)
        assert model[0].total == expected[0].total
        assert torch.equal(model[1].running_mean, saved[1].running_mean)
