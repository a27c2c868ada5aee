"""Gradients in a plain per-rank loop, the transfers behind them, and the checks in `shard`."""

import contextlib
import copy
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Block, Stack, Tied, build, data
from support.parity import (
    ADAMW,
    all_transports,
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    backward,
    both_transports,
    sharded,
    train_both,
    whole,
)
from support.traffic import count, turns
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import isoshard
from isoshard.layout import cuts
from isoshard.runtime.errors import MismatchError
from isoshard.sharding.module.managed import state_of
from isoshard.transport import Group


def mean_backward(plain, items, ranks):
    for item in items:
        (plain(data(item)) / ranks).backward()


@pytest.mark.ranks(3)
@all_transports
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_gradients_are_the_mean_over_ranks(stage, transport, rank, monkeypatch):
    monkeypatch.setattr(cuts, "ALONE_BYTES", 64)
    model, plain = sharded(Stack, stage=stage, transport=transport), build(Stack)
    for step in range(2):
        backward(model, 3 * step + rank)
        mean_backward(plain, range(3 * step, 3 * step + 3), 3)
    assert_same_gradients(model, plain)
    assert_trains_alike(Tied, stage=stage, transport=transport, bits=False, train={"items": 5})


@pytest.mark.ranks(2)
@both_transports
@pytest.mark.parametrize("stage", [0, 3])
def test_any_mix_of_backward_no_sync_and_clearing(stage, transport, rank):
    model, plain = sharded(Stack, stage=stage, transport=transport), build(Stack)
    actions = random.Random(0).choices(["sync", "hold", "none", "zero", "drop", "look"], k=60)
    for step, action in enumerate(actions):
        if action in ("sync", "hold"):
            with isoshard.no_sync(model) if action == "hold" else contextlib.nullcontext():
                backward(model, 2 * step + rank)
            mean_backward(plain, [2 * step, 2 * step + 1], 2)
        for each in model, plain:
            if action in ("none", "zero"):
                each.zero_grad(set_to_none=action == "none")
            elif action == "drop":
                each.blocks[1].up.weight.grad = None
        if action in ("sync", "look"):
            assert_same_gradients(model, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "keep",
    [lambda grad: grad, lambda grad: grad.detach(), lambda grad: grad.to_local()[:1]],
    ids=["itself", "alias", "view"],
)
def test_a_gradient_that_the_user_kept_is_not_overwritten(keep, monkeypatch):
    monkeypatch.setattr("isoshard.transport.pool.SMALLEST_BYTES", 0)
    model = sharded(Stack)
    backward(model, 0)
    kept = keep(model.head.weight.grad)
    expected = kept.clone()
    for item in 1, 2:
        model.zero_grad()
        backward(model, item)
    assert torch.equal(kept, expected)


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize(
    "take",
    [torch.UntypedStorage.share_memory_, lambda storage: storage.resize_(0)],
    ids=["as a queue does", "as offloading code does"],
)
def test_a_gradient_whose_memory_the_user_took_is_not_used_again(take):
    model = sharded(Stack)
    backward(model, 0)
    memory = take(model.head.weight.grad.to_local().untyped_storage())
    model.zero_grad()
    backward(model, 1)
    assert model.head.weight.grad.to_local().untyped_storage() is not memory


@pytest.mark.ranks(2, device="cpu")
def test_a_gathered_weight_may_be_sent_to_another_process():
    model = sharded(Stack, transport="p2p", exact=True)
    with isoshard.gathered(model):
        model.head.weight.detach().share_memory_()  # as a queue does
    train_both(model, build(Stack))


@pytest.mark.ranks(2)
def test_gradients_that_nobody_kept_are_used_again():
    model = sharded(Stack)
    backward(model, 0)
    first = weakref.ref(model.head.weight.grad)
    model.zero_grad()
    backward(model, 1)
    assert model.head.weight.grad is first()


@pytest.mark.ranks(2, device="cpu")
@all_transports
def test_zero_grad_frees_large_gradients_unless_weights_need_no_gather(transport):
    model = isoshard.shard(nn.Linear(512, 512, bias=False), transport=transport)
    model(torch.ones(512)).sum().backward()
    gradient = weakref.ref(model.weight.grad)
    model.zero_grad()
    assert (gradient() is not None) == (transport == "shared")


@pytest.mark.ranks(2)
@all_transports
def test_backward_may_run_in_inference_mode(transport, rank):
    model, plain = sharded(Stack, transport=transport), build(Stack)
    for step, inference in enumerate([True, True, False]):
        loss = model(data(2 * step + rank))
        with torch.inference_mode(inference):
            loss.backward()
    mean_backward(plain, range(6), 2)
    assert_same_gradients(model, plain)


@pytest.mark.ranks(4)
@all_transports
def test_meshes_agree_and_replicas_stay_bit_equal(transport, rank):
    plain = build(Stack)
    mean_backward(plain, range(4), 4)
    for replicate in 4, 2, 1:
        mesh = isoshard.mesh(replicate=replicate)
        model = sharded(Stack, mesh=mesh, transport=transport)
        optimizer = ADAMW(model.parameters())
        for step in range(3):
            backward(model, 4 * step + rank)
            if step == 0:
                assert_same_gradients(model, plain)
            optimizer.step()
            optimizer.zero_grad()
            mine = torch.cat([p.detach().to_local().flatten() for p in model.parameters()])
            first = mine.clone()
            dist.broadcast(first, group=mesh.get_group("replicate"), group_src=0)
            assert torch.equal(mine, first)


@pytest.mark.ranks(4)
def test_torchs_own_meshes_mean_what_they_do_to_fsdp(device):
    model, _ = assert_trains_alike(Stack, mesh=init_device_mesh(device.type, (2, 2)))
    assert model.stem.weight.placements == (Replicate(), Shard(0))
    half = init_device_mesh(device.type, (2, 2), mesh_dim_names=("other", "dp"))["dp"]
    model, _ = assert_trains_alike(Stack, mesh=half)
    assert model.stem.weight.device_mesh == half


@pytest.mark.ranks(3)
def test_subgroups_that_the_user_made_do_not_disturb_ours():
    dist.new_group([0, 1])
    assert_trains_alike(Stack, transport="p2p")


@pytest.mark.ranks(1)
def test_one_rank_does_not_communicate():
    names = "all_reduce", "broadcast", "all_gather_object", "batch_isend_irecv", "all_to_all_single"
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(mock.patch.object(dist, name)) for name in names]
        calls.append(stack.enter_context(mock.patch("isoshard.runtime.c10d.new_group")))
        model, _ = assert_trains_alike(Tied)
        isoshard.full_state_dict(model)
    assert not any(call.called for call in calls)


@pytest.mark.ranks(2)
def test_gathers_run_one_unit_ahead_and_reductions_overlap_backward():
    model = sharded(Stack, transport="p2p")
    backward(model, 0)
    with turns() as taken:
        for index, block in enumerate(model.blocks):
            block.register_forward_pre_hook(lambda *_, index=index: taken.append(f"run {index}"))
        backward(model, 0)
    assert taken == [
        *("gather root", "gather blocks.0", "gather blocks.1", "run 0"),
        *("gather blocks.2", "run 1", "run 2"),
        *("gather blocks.2", "gather blocks.1", "reduce blocks.2"),
        *("gather blocks.0", "reduce blocks.1", "reduce blocks.0", "reduce root"),
    ]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("stage", "gathers", "reductions"), [(0, 0, 4), (1, 4, 4), (2, 4, 12), (3, 21, 12)]
)
def test_what_each_stage_sends_for_three_micro_batches(stage, gathers, reductions):
    model = sharded(Stack, stage=stage, transport="p2p")
    for _ in range(2):
        with turns() as taken, isoshard.microbatches(model, range(6)) as share:
            for item in share:
                backward(model, item)
    assert (count(taken, "gather"), count(taken, "reduce")) == (gathers, reductions)


@pytest.mark.ranks(2)
def test_a_steady_step_agrees_four_times_and_small_units_travel_together():
    model = isoshard.shard(build(lambda: Stack(blocks=12)), transport="p2p")
    backward(model, 0)
    with (
        turns() as taken,
        mock.patch.object(Group, "maximum", autospec=True, side_effect=Group.maximum) as agree,
    ):
        backward(model, 0)
    assert agree.call_count == 4
    assert len(taken) == 5


@pytest.mark.ranks(2)
def test_frozen_and_unsynced_gradients_are_not_sent():
    model = sharded(Stack, transport="p2p")
    backward(model, 0)
    model.blocks[1].requires_grad_(False)
    with turns() as taken:
        backward(model, 0)
    assert "reduce blocks.1" not in taken
    assert count(taken, "reduce") == 3
    with turns() as taken, isoshard.no_sync(model):
        backward(model, 0)
    assert count(taken, "reduce") == 0
    with turns() as taken:
        backward(model, 0)
    assert count(taken, "reduce") == 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("frozen", [False, True])
def test_whole_weights_exist_only_around_their_use(frozen):
    model = sharded(lambda: Stack(blocks=6), transport="collective")
    model.blocks.requires_grad_(not frozen)
    leaves = [state_of(block.up.weight) for block in model.blocks]
    most = []

    def look(*_):
        most.append(sum(state.unsharded.untyped_storage().nbytes() > 4 for state in leaves))

    for block in model.blocks:
        block.down.register_forward_hook(lambda m, x, y: (look(), y.register_hook(look), y)[2])
    for _ in range(2):
        backward(model, 0)
    assert max(most) == 1
    look()
    assert most[-1] == 0


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 3])
def test_all_start_from_the_first_ranks_weights_and_buffers(stage, rank):
    def make():
        model = Stack()
        model.register_buffer("noise", torch.randn(3))
        model.register_buffer("rows", torch.randn(3).expand(2, 3))
        model.register_buffer("flag", torch.rand(()) < 2 - 2 * torch.initial_seed(), False)
        return model

    model, first = isoshard.shard(build(make, seed=rank), stage=stage), build(make, seed=0)
    assert_same_weights(model, first, exact=True)
    assert torch.equal(model.noise, first.noise)
    assert torch.equal(model.rows, first.rows)
    assert model.flag


@pytest.mark.ranks(3)
@all_transports
def test_full_state_dict_is_a_whole_tied_copy(transport):
    model, plain = sharded(Tied, transport=transport), build(Tied)
    state = isoshard.full_state_dict(model)
    torch.testing.assert_close(state, plain.state_dict(), rtol=0, atol=0, check_device=False)
    assert state["head.weight"] is state["embed.weight"]
    state["temperature"].zero_()
    assert whole(model.temperature) == plain.temperature


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m: setattr(m, "head", nn.Linear(7, 3)),
            r"`head.weight` of shape \[2, 7\].*\[3, 7\]",
        ),
        (lambda m: m.blocks[1].up.double(), "`blocks.1.up.weight`.*float32.*float64"),
        (lambda m: m.blocks[0].add_module("extra", nn.Linear(1, 1)), "blocks.0.extra.weight"),
        (lambda m: m.register_buffer("count", torch.zeros(1)), "the buffer `count`"),
    ],
)
def test_models_that_differ_name_the_first_difference(change, message, rank):
    model = build(Stack)
    if rank == 1:
        change(model)
    with pytest.raises(MismatchError, match=message):
        isoshard.shard(model)
    assert all(type(param) is nn.Parameter for param in model.parameters())


@pytest.mark.ranks(2)
def test_bad_settings_leave_the_model_alone(rank):
    model = build(Stack)
    for options, error, message in [
        ({"stage": 4}, ValueError, "stage must be one of 0, 1, 2, 3"),
        ({"stage": 2 + rank}, MismatchError, "stage=2.*stage=3"),
        ({"reduce": "avg"}, ValueError, "'mean', 'sum'"),
        ({"transport": "nccl"}, ValueError, "'p2p'"),
        ({"units": [Block()]}, ValueError, "not inside the model"),
        ({"units": nn.Conv2d}, ValueError, "Conv2d"),
        ({"units": "blocks"}, TypeError, "modules"),
        ({"ignore": [nn.Parameter(torch.ones(1))]}, ValueError, "not one of the model's"),
        ({"precision": torch.bfloat16}, TypeError, "isoshard.Precision"),
        ({"mesh": (1, 2)}, TypeError, "isoshard.mesh"),
    ]:
        with pytest.raises(error, match=message):
            isoshard.shard(model, **options)
        assert all(type(param) is nn.Parameter for param in model.parameters())
    with pytest.raises(ValueError, match="does not fit 2 ranks"):
        isoshard.mesh(replicate=3)
    with pytest.raises(ValueError, match="lazy module"):
        isoshard.shard(nn.LazyLinear(3))
    isoshard.shard(model)
    for again in model, model.blocks[0]:
        with pytest.raises(ValueError, match="already sharded"):
            isoshard.shard(again)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [torch.optim.Muon, torch.optim.Adafactor])
def test_optimizers_that_need_whole_tensors_are_pointed_elsewhere(kind):
    optimizer = kind([sharded(Stack).stem.weight])
    with pytest.warns(UserWarning, match=rf"ShardedOptimizer\(params, {kind.__name__}"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_an_optimizer_built_too_early_raises():
    model = build(Stack)
    optimizer = ADAMW(model.parameters())
    backward(isoshard.shard(model), 0)
    with pytest.raises(RuntimeError, match=r"Build the optimizer.*after calling shard"):
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "units", [Block, [nn.Linear, Block], lambda module: isinstance(module, nn.LayerNorm), []]
)
def test_ways_to_choose_units(units):
    assert_trains_alike(Tied, units=units, transport="p2p")


@pytest.mark.ranks(2)
def test_a_child_sharded_first_keeps_its_own_stage():
    def make():
        model = build(Tied)
        isoshard.shard(model.embed, stage=0, exact=True)
        return model

    model = isoshard.shard(make(), exact=True, transport="p2p")
    assert model.head.weight.placements == (Replicate(),)
    train_both(model, build(Tied))


@pytest.mark.ranks(3)
@all_transports
def test_unsharded_weights_are_aligned_as_an_allocator_aligns_them(transport):
    """Matrix kernels choose their code path, and so their rounding, by alignment."""
    model = sharded(Stack, transport=transport)
    with isoshard.gathered(model):
        assert {param.data_ptr() % 64 for param in model.parameters()} == {0}


def in_two_groups(**options):
    """Each pair of ranks has a head of its own, and all ranks share the rest."""
    model = build(Stack)
    pairs = init_device_mesh(isoshard.init().type, (2, 2), mesh_dim_names=("pair", "within"))
    isoshard.shard(model.head, mesh=pairs["within"], **options)
    return isoshard.shard(model, mesh=isoshard.mesh(), **options)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("exact", [False, True])
def test_parts_of_a_model_on_different_groups_of_ranks(exact, rank):
    model, plain = in_two_groups(exact=exact), build(Stack)
    heads = [copy.deepcopy(plain.head) for _ in range(2)]
    with isoshard.microbatches(model, range(8)) as share:
        items = [backward(model, item) or item for item in share]
    for item in range(8):
        plain.head = heads[item % 4 // 2]
        backward(plain, item)
    plain.head = heads[rank // 2]
    assert_same_gradients(model, plain, exact)
    assert isoshard.collect(model, items) == list(range(8))


@pytest.mark.ranks(4)
def test_parts_on_different_groups_refuse_what_would_leave_a_rank_idle():
    model = in_two_groups()
    with pytest.raises(ValueError, match="Pass a multiple of 4, not 6"):
        isoshard.microbatches(model, range(6)).__enter__()
    with pytest.raises(ValueError, match="sharded over different ranks"):
        isoshard.uneven(model).__enter__()
