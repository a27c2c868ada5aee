"""What can be done to a sharded model between passes: each thing works, or says why not."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.models import Block, Stack, Tied, build, data
from support.parity import (
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    backward,
    both_transports,
    sharded,
    train_both,
    whole,
)
from torch import nn
from torch.distributed.tensor import DTensor

import isoshard

pytestmark = [pytest.mark.ranks(2), both_transports]


@pytest.fixture
def model(transport):
    return sharded(Stack, transport=transport, exact=True)


@pytest.fixture
def plain():
    return build(Stack)


def test_parameters_are_dtensors_outside_forward_and_plain_inside(model):
    seen = []
    model.blocks[0].register_forward_pre_hook(lambda m, _: seen.append(m.up.weight.clone()))
    backward(model, 0)
    assert type(seen[0]) is torch.Tensor
    assert torch.equal(seen[0], whole(model.blocks[0].up.weight))
    assert all(isinstance(p, DTensor) and isinstance(p, nn.Parameter) for p in model.parameters())
    assert type(model.stem) is nn.Linear


def test_attributes_and_hooks_survive(transport):
    def make():
        model = Stack()
        model.stem.weight.no_decay = True
        model.stem.weight.register_hook(lambda gradient: gradient * 3)
        return model

    model, plain = sharded(make, transport=transport, exact=True), build(make)
    for each in model, plain:
        each.head.bias.register_hook(lambda gradient: gradient * 5)
    train_both(model, plain)
    assert model.stem.weight.no_decay
    with isoshard.gathered(model):
        assert model.stem.weight.no_decay


def test_freezing_and_unfreezing(transport):
    def make():
        model = Stack()
        model.blocks[0].requires_grad_(False)
        return model

    def change(model, step):
        model.blocks[0].up.weight.requires_grad = step == 0
        model.blocks[1].requires_grad_(step == 1)

    assert_trains_alike(make, transport=transport, train={"steps": 4, "each_step": change})


def test_freezing_inside_an_item_that_an_idle_rank_never_sees(model, plain):
    def work(model, item):
        model.blocks[1].requires_grad_(item % 2 == 1)
        backward(model, item)

    train_both(model, plain, work, items=3)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_edits_through_data_are_seen(stage, transport):
    def edit(model, step):
        model.stem.weight.data.mul_(0.5)
        model.blocks[0].up.weight.data = model.blocks[0].up.weight.data * 2
        model.blocks[1].up.weight.data = data(step, (13, 7))
        model.head.bias.data[:] = 0.25
        nn.init.constant_(model.blocks[2].up.bias, 0.1)

    assert_trains_alike(Stack, stage=stage, transport=transport, train={"each_step": edit})


@pytest.mark.parametrize(
    "misuse",
    [
        lambda weight: F.linear(data(0), weight).sum().backward(),
        lambda weight: weight.full_tensor().sum().backward(),
        lambda weight: weight.square().sum().backward(),
    ],
)
def test_a_use_that_would_go_wrong_names_the_weight_and_the_remedy(model, plain, misuse):
    with pytest.raises(RuntimeError, match=r"`blocks.1.up.weight` is sharded.*isoshard.gathered"):
        misuse(model.blocks[1].up.weight)
    assert_same_weights(model, plain, exact=True)


def test_autograd_grad_of_parameters_raises_or_works_gathered(model, plain):
    with pytest.raises(RuntimeError, match=r"`stem.weight`.*backward\(inputs"):
        torch.autograd.grad(model(data(0)), list(model.parameters()), allow_unused=True)
    with isoshard.gathered(model):
        found = torch.autograd.grad(model(data(0)), list(model.parameters()))
    expected = torch.autograd.grad(plain(data(0)), list(plain.parameters()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize(
    "write",
    [lambda w: w.data.mul_(2), lambda w: w.detach().zero_(), lambda w: setattr(w, "data", w * 2)],
)
def test_writing_a_weight_during_forward_raises(model, write):
    def hook(module, inputs):
        write(module.up.weight)

    model.blocks[1].register_forward_pre_hook(hook)
    with pytest.raises(RuntimeError, match=r"`blocks.1.up.weight` was written to"):
        model(data(0))


def test_stepping_or_clearing_inside_microbatches_raises(model):
    with isoshard.microbatches(model, range(2)) as share:
        model.zero_grad()
        for item in share:
            backward(model, item)
            with pytest.raises(RuntimeError, match="incomplete until the `microbatches` block"):
                model.zero_grad()
            with pytest.raises(RuntimeError, match="written to inside `microbatches`"):
                model.stem.weight.data.zero_()


def test_gathered_shows_whole_weights_of_children(model, plain):
    with isoshard.gathered(model.blocks):
        assert torch.equal(model.blocks[2].up.weight, plain.blocks[2].up.weight)
        assert isinstance(model.stem.weight, DTensor)
    assert isinstance(model.blocks[2].up.weight, DTensor)


def test_a_read_only_gathered_refuses_edits(model):
    with pytest.raises(RuntimeError, match="write=True"), isoshard.gathered(model):
        model.stem.bias.data.zero_()


def test_gathered_for_writing_keeps_the_first_ranks_edits(model, plain, rank):
    for each in model, plain:
        with isoshard.gathered(each, write=True), torch.no_grad():
            each.stem.weight[5] += 1 + (rank if each is model else 0)
            each.head.weight.data = data(0, (2, 7))
            assert each.head(data(1)).equal(F.linear(data(1), data(0, (2, 7)), each.head.bias))
            each.head.bias = nn.Parameter(torch.ones(2))
    train_both(model, plain)


def test_edits_are_dropped_when_the_block_fails(model, plain):
    with pytest.raises(KeyError), isoshard.gathered(model, write=True):
        model.stem.weight.data.zero_()
        raise KeyError
    assert_same_weights(model, plain, exact=True)


def test_apply_sees_whole_weights(model, plain):
    def initialize(module):
        if type(module) is nn.Linear:
            assert not isinstance(module.weight, DTensor)
            nn.init.orthogonal_(module.weight)
        if isinstance(module, Block):
            nn.init.normal_(module.down.weight, std=0.1)

    for each in model, plain:
        torch.manual_seed(1)
        each.apply(initialize)
    assert_same_weights(model, plain, exact=True)


def test_a_copy_is_sharded_and_independent_and_serves_as_an_average(transport):
    model, plain = sharded(Tied, transport=transport, exact=True), build(Tied)
    model.embed.weight.tag = "kept"
    copies = {each: copy.deepcopy(each) for each in (model, plain)}

    def average(each, step):
        with torch.no_grad():
            for mean, param in zip(copies[each].parameters(), each.parameters(), strict=True):
                mean.lerp_(param, 0.25)

    train_both(model, plain, each_step=average)
    twin = copies[model]
    assert twin.head.weight is twin.embed.weight
    assert twin.embed.weight.tag == "kept"
    assert twin.embed.weight.to_local().untyped_storage().nbytes() <= 6 * 7 * 4
    train_both(twin, copies[plain])
    assert_same_weights(model, plain, exact=True)


def test_torchs_averaged_model(model, plain):
    averages = {each: torch.optim.swa_utils.AveragedModel(each) for each in (model, plain)}
    train_both(model, plain, each_step=lambda each, _: averages[each].update_parameters(each))
    torch.testing.assert_close(averages[model](data(0)), averages[plain](data(0)))


def test_to_float64_keeps_parameters_and_gradients(model, plain, device):
    before = list(model.parameters())
    for each in model, plain:
        backward(each, 0)
        each.to(torch.float64).to(device)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert_same_gradients(model, plain, exact=True)
    train_both(model, plain, lambda each, item: each(data(item).double()).backward())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("source", ["sharded", "whole"])
def test_load_state_dict(model, transport, source, assign):
    other = build(Stack, seed=1)
    donor = (
        isoshard.shard(build(Stack, seed=1), transport=transport) if source == "sharded" else other
    )
    model.load_state_dict(donor.state_dict(), assign=assign)
    train_both(model, other)


def test_torch_save_takes_only_this_ranks_shards(model):
    state = model.state_dict()
    assert state["blocks.0.up.weight"].to_local().untyped_storage().nbytes() <= 7 * 7 * 4
    torch.save(state, io.BytesIO())
    with pytest.raises(TypeError, match=r"isoshard\.save"):
        torch.save(model, io.BytesIO())


def test_a_shard_moved_by_share_memory_still_trains(model, plain):
    model.state_dict()["stem.weight"].to_local().share_memory_()
    train_both(model, plain)


def test_a_parameter_added_after_sharding_is_refused(model):
    backward(model, 0)
    model.blocks[1].up = nn.Sequential(model.blocks[1].up, nn.Linear(13, 13))
    with pytest.raises(RuntimeError, match=r"`weight` of a Linear in `blocks.1` was added"):
        backward(model, 0)


def test_deleting_the_model_frees_it_without_the_collector(transport):
    gc.collect()
    gc.disable()
    try:
        model = sharded(Tied, transport=transport)
        backward(model, 0)
        model(data(0))
        param = model.blocks[0].up.weight
        watched = [
            weakref.ref(x)
            for x in (model, param, param.grad, param.detach().to_local().untyped_storage())
        ]
        del model, param
        assert [reference() for reference in watched] == [None] * 4
    finally:
        gc.enable()


def test_ignored_parameters_stay_whole_and_apart(transport, rank):
    model = build(Stack)
    model.head = nn.Linear(7, 2 + rank)
    plain = copy.deepcopy(model)
    isoshard.shard(model, ignore=[model.head], transport=transport)
    backward(model, rank)
    backward(plain, rank)
    assert type(model.head.weight) is nn.Parameter
    assert torch.equal(model.head.weight.grad, plain.head.weight.grad)


@pytest.mark.parametrize("affine", [True, False])
def test_sync_batch_norm_equals_one_large_batch(transport, rank, affine):
    def make():
        return nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5, affine=affine), nn.Linear(5, 1))

    plain, batch = build(make), data(0, (7, 7))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(build(make))
    isoshard.shard(model, transport=transport, reduce="sum")
    model(batch.tensor_split(2)[rank]).sin().sum().backward()
    plain(batch).sin().sum().backward()
    assert_same_gradients(model, plain)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
