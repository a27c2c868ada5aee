"""`ZeroRedundancyOptimizer`: plain parameters that every rank has."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support.optimizers import (
    Bag,
    Lamb,
    Normalized,
    assert_same_bits,
    assert_same_state,
    train,
)
from torch import nn, optim
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from isoshard import ZeroRedundancyOptimizer
from isoshard.layout import cuts
from isoshard.optim.owners import OwnerLedger
from isoshard.runtime.errors import MismatchError

MOMENTUM = partial(optim.SGD, lr=0.1, momentum=0.9)


def mixed():
    bag = Bag()
    for index, dtype in enumerate([torch.bfloat16, torch.float64, torch.float16]):
        bag.weights[index].data = bag.weights[index].data.to(dtype)
    bag.weights[7].data = bag.weights[7].data.to(memory_format=torch.channels_last)
    return bag


def both(kind, make=mixed, **options):
    model, plain = make(), make()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, **options)
    return model, optimizer, plain, kind(plain.parameters())


def owned(optimizer):
    return [param for group in optimizer.optim.param_groups for param in group["params"]]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("make", [mixed, partial(Bag, [(5, 3)])], ids=["mixed", "one-tensor"])
def test_weights_and_state_equal_the_plain_optimizers(make, rank, world_size, monkeypatch):
    monkeypatch.setattr(cuts, "ALONE_BYTES", 512)
    for kind in (MOMENTUM, partial(optim.AdamW, fused=True), optim.NAdam, optim.Adagrad, Lamb):
        model, optimizer, plain, stock = both(kind, make, parameters_as_bucket_view=True)
        train(model, optimizer)
        train(plain, stock)
        assert_same_bits(model, plain)
        optimizer.consolidate_state_dict(to=world_size - 1)
        if rank == world_size - 1:
            assert_same_state(optimizer.state_dict(), stock.state_dict())


def test_one_process_needs_no_process_group():
    model, optimizer, plain, stock = both(optim.Adam)
    for each, stepper in ((model, optimizer), (plain, stock)):
        stepper.step(lambda each=each: each(0).backward())
    optimizer.consolidate_state_dict()
    assert_same_bits(model, plain)
    assert_same_state(optimizer.state_dict(), stock.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("like_nccl")
def test_state_loads_both_ways():
    model, optimizer, plain, stock = both(optim.Adam, Bag)
    train(model, optimizer, [0])
    train(plain, stock, [0])
    for to in range(2):
        optimizer.consolidate_state_dict(to)
        if to == dist.get_rank():
            ours = optimizer.state_dict()
    theirs = copy.deepcopy(stock.state_dict())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=5.0)
    stock = optim.Adam(plain.parameters(), lr=5.0)
    optimizer.load_state_dict(theirs)
    stock.load_state_dict(ours)
    train(model, optimizer, [1])
    train(plain, stock, [1])
    assert_same_bits(model, plain)
    assert optimizer.param_groups[0]["lr"] == 1e-3
    assert all(state["step"] == 1 for state in theirs["state"].values())  # copied, not adopted
    assert len(optimizer.state) == len(owned(optimizer)) < len(stock.state)


@pytest.mark.ranks(2)
def test_state_that_is_not_consolidated_or_is_stale_is_refused(rank):
    model, optimizer, _, _ = both(optim.Adam)
    optimizer.consolidate_state_dict(0)
    if rank == 0:
        assert optimizer.state_dict()["state"] == {}
        with pytest.raises(ValueError, match="from 0 to 1"):
            optimizer.consolidate_state_dict(2)
    train(model, optimizer, [0])
    with pytest.raises(RuntimeError, match="not consolidated"):
        optimizer.state_dict()
    with pytest.raises(MismatchError, match="to=1"):
        optimizer.consolidate_state_dict(rank)


@pytest.mark.ranks(2)
def test_state_of_the_wrong_shape_changes_nothing():
    model, optimizer, plain, stock = both(optim.Adam)
    train(model, optimizer, [0])
    train(plain, stock, [0])
    wrong = copy.deepcopy(stock.state_dict())
    wrong["state"][3]["exp_avg"] = torch.zeros(2)
    wrong["param_groups"][0]["lr"] = 9.0
    with pytest.raises(ValueError, match=r"`exp_avg` has shape \(2,\)"):
        optimizer.load_state_dict(wrong)
    train(model, optimizer, [1])
    train(plain, stock, [1])
    assert_same_bits(model, plain)


@pytest.mark.ranks(3)
def test_the_partition_is_balanced_whatever_is_frozen_or_added():
    frozen = torch.zeros(1000)
    params = [torch.zeros(size, requires_grad=True) for size in (11, 6, 4, 2) * 3]
    groups = [{"params": [frozen, *params[:3]]}, {"params": params[3:-1]}]
    optimizer = ZeroRedundancyOptimizer(groups, optim.SGD)
    optimizer.add_param_group({"params": params[-1]})
    assert sum(param.numel() for param in owned(optimizer) if param is not frozen) == 23


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 1000), min_size=1), st.integers(1, 9))
def test_loads_differ_by_at_most_one_tensor(sizes, ranks):
    ledger, loads = OwnerLedger(range(ranks)), [0] * ranks
    for size in sizes:
        loads[ledger.owner(size, trainable=True)] += size
    assert max(loads) - min(loads) <= max(sizes)


@pytest.mark.ranks(3)
@pytest.mark.usefixtures("like_nccl")
def test_late_groups_schedules_and_freezing():
    models = Bag(), Bag()
    makers = partial(ZeroRedundancyOptimizer, optimizer_class=optim.AdamW), optim.AdamW
    for model, make in zip(models, makers, strict=True):
        params = list(model.parameters())
        params[0].requires_grad_(False)
        optimizer = make([{"params": params[:1], "lr": 0.2}, {"params": params[1:4]}], lr=0.1)
        optimizer.add_param_group({"params": params[4:], "weight_decay": 0.5})
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, [0.2, 0.1, 0.3], total_steps=9)
        for step in range(4):
            params[0].requires_grad_(step % 2 == 1)
            train(model, optimizer, [step])
            schedule.step()
    assert_same_bits(*models)


@pytest.mark.ranks(2)
def test_closures_keywords_hooks_and_options_that_a_step_writes():
    class Unusual(optim.SGD):
        def step(self, *, log=None):
            if log is not None:
                log.append("step")
            self.param_groups[0]["note"] = 7
            self.state["calls"] = self.state.get("calls", 0) + 1
            super().step()

    param, log = torch.ones(2, requires_grad=True), []
    optimizer = ZeroRedundancyOptimizer([param], Unusual, lr=0.25)
    optimizer.register_step_post_hook(lambda *_: log.append("hook"))

    def closure():
        log.append("closure")
        (loss := param.sum()).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure, log=log) == 2
    assert log == ["closure", "step", "hook"]
    assert param.tolist() == [0.75, 0.75]
    assert optimizer.param_groups[0]["note"] == 7
    optimizer.consolidate_state_dict(0)
    if dist.get_rank() == 0:
        assert optimizer.state_dict()["state"] == {"calls": 1}


@pytest.mark.ranks(2)
def test_an_optimizer_that_couples_tensors():
    with pytest.warns(UserWarning, match="all parameters at once"):
        model, optimizer, plain, stock = both(Normalized, Bag)
    train(model, optimizer)
    train(plain, stock)
    assert_same_bits(model, plain)


@pytest.mark.ranks(4)
def test_subgroups_train_apart(rank):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    model, optimizer, plain, stock = both(MOMENTUM, process_group=groups[rank % 2])
    steps = range(1 + rank % 2)
    train(model, optimizer, steps)
    train(plain, stock, steps)
    assert_same_bits(model, plain)
    optimizer.consolidate_state_dict(to=1)
    if rank >= 2:
        assert_same_state(optimizer.state_dict(), stock.state_dict())
    with pytest.raises(ValueError, match=f"group that rank {rank} is in"):
        both(MOMENTUM, process_group=groups[1 - rank % 2])


@pytest.mark.ranks(2)
def test_grad_scaler_under_ddp(rank, device):
    models = Bag(), Bag()
    makers = partial(ZeroRedundancyOptimizer, optimizer_class=MOMENTUM), MOMENTUM
    for model, make in zip(models, makers, strict=True):
        ddp, optimizer = DistributedDataParallel(model), make(model.parameters())
        scaler = torch.amp.GradScaler(device.type, init_scale=8.0)
        for step in range(3):
            loss = ddp(2 * step + rank) * (torch.inf if (step, rank) == (1, 1) else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 4.0
    assert_same_bits(*models)


@pytest.mark.ranks(3)
def test_ranks_that_have_joined_keep_stepping_their_parameters(rank):
    models = Bag(), Bag()
    makers = partial(ZeroRedundancyOptimizer, optimizer_class=MOMENTUM), MOMENTUM
    for model, make in zip(models, makers, strict=True):
        ddp, optimizer = DistributedDataParallel(model), make(model.parameters())
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with Join([ddp, optimizer] if make is not MOMENTUM else [ddp]):
            for step in range([1, 4, 2][rank]):
                ddp(3 * step + rank).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
    assert_same_bits(*models)


@pytest.mark.ranks(2)
def test_sparse_gradients():
    models = [nn.Embedding.from_pretrained(torch.ones(5, 3), False, sparse=True) for _ in range(2)]
    makers = partial(ZeroRedundancyOptimizer, optimizer_class=optim.SparseAdam), optim.SparseAdam
    for model, make in zip(models, makers, strict=True):
        model(torch.tensor([1, 3, 1])).sum().backward()
        make(model.parameters()).step()
    assert torch.equal(models[0].weight, models[1].weight)
    assert models[0].weight[1, 0] < 1


@pytest.mark.ranks(2)
def test_different_parameters_are_refused_and_the_optimizer_survives(rank):
    model, optimizer, plain, stock = both(MOMENTUM)
    with pytest.raises(MismatchError, match="different parameters"):
        optimizer.add_param_group({"params": torch.zeros(1 + rank)})
    train(model, optimizer)
    train(plain, stock)
    assert_same_bits(model, plain)


@pytest.mark.ranks(2)
def test_a_group_that_one_rank_refuses_is_added_on_none():
    class Picky(optim.SGD):
        def add_param_group(self, group):
            if any(param.ndim == 5 for param in group["params"]):
                raise ValueError("too many dimensions")
            super().add_param_group(group)

    model, optimizer, plain, stock = both(Picky)
    with pytest.raises(ValueError, match="too many dimensions"):
        optimizer.add_param_group({"params": [torch.zeros([1] * 5), torch.zeros(3)]})
    assert len(optimizer.param_groups) == len(optimizer.optim.param_groups) == 1
    train(model, optimizer)
    train(plain, stock)
    assert_same_bits(model, plain)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((optim.LBFGS,), {}, ValueError, "LBFGS needs all parameters"),
        ((lambda groups: optim.LBFGS(groups),), {}, ValueError, "LBFGS needs all parameters"),
        ((optim.SGD([torch.zeros(1)]),), {}, TypeError, "not an instance of SGD"),
        ((list,), {}, TypeError, "must make a torch.optim.Optimizer"),
        ((lambda groups: optim.SGD([*groups, {"params": []}]),), {}, ValueError, "rearranges"),
        ((optim.SGD,), {"overlap_with_ddp": True}, ValueError, "overlap_with_ddp"),
        ((optim.SGD,), {"differentiable": True}, ValueError, "differentiable"),
        ((optim.SGD,), {"lr": -1}, ValueError, "learning rate"),
    ],
)
def test_bad_arguments(arguments, options, error, words):
    with pytest.raises(error, match=words):
        ZeroRedundancyOptimizer([torch.zeros(1)], *arguments, **options)


def test_edits_that_would_lose_state_are_refused():
    optimizer = ZeroRedundancyOptimizer([torch.zeros(1)], optim.SGD)
    optimizer.step()
    with pytest.raises(TypeError, match="can't be pickled"):
        pickle.dumps(optimizer)
    optimizer.param_groups[0]["params"].append(torch.zeros(1))
    with pytest.raises(RuntimeError, match="add_param_group"):
        optimizer.step()
