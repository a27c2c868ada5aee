"""The same scripts on torch's `fully_shard` and `replicate`, and on ours."""

import copy
import inspect
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed.fsdp as fsdp
from support.models import Stack, Tied, build, data
from support.parity import ADAMW, SGD, assert_same_gradients, backward, both_transports, whole
from support.traffic import count, turns
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import isoshard
from isoshard.transport.p2p import PointToPoint

THEIRS = SimpleNamespace(
    fully_shard=fsdp.fully_shard, replicate=replicate, register=fsdp.register_fsdp_forward_method
)


def ours(transport):
    return SimpleNamespace(
        fully_shard=partial(isoshard.fully_shard, transport=transport),
        replicate=partial(isoshard.replicate, transport=transport),
        register=isoshard.register_fsdp_forward_method,
    )


def wrap(apply, model=None, **options):
    model = build(Stack) if model is None else model
    for block in model.blocks:
        apply(block, **options)
    return apply(model, **options)


def gradients(model):
    return [whole(param.grad) for param in model.parameters()]


def registration(model):
    return [
        (name, isinstance(param, DTensor), tuple(param.shape), whole(param).tolist())
        for name, param in model.named_parameters()
    ]


def training(api, rank, kind="fully_shard", **options):
    model = wrap(getattr(api, kind), **options)
    optimizer, seen = SGD(model.parameters()), []
    for step in range(3):
        backward(model, 2 * step + rank)
        seen += [*gradients(model), whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5))]
        optimizer.step()
        optimizer.zero_grad()
    return seen, [whole(value) for value in model.state_dict().values()]


def replicated(api, rank):
    return training(api, rank, "replicate")


def mixed_precision(api, rank):
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    model = build(Stack)
    api.fully_shard(model.head, mp_policy=policy)
    wrap(api.fully_shard, model, mp_policy=policy)
    loss = model(data(rank))
    loss.backward()
    return loss, gradients(model)


def one_forward_one_backward(api, rank):
    model = wrap(api.fully_shard)
    model.set_reshard_after_backward(False)
    losses = [model(data(rank))]
    for index in range(4):
        last = index == 3
        if not last:
            losses.append(model(data(2 * index + 2 + rank)))
        model.set_requires_gradient_sync(last)
        model.set_is_last_backward(last)
        model.set_reshard_after_backward(last)
        losses[index].backward()
    return gradients(model)


def divide_factor(api, rank):
    model = wrap(api.fully_shard)
    for module in model, model.blocks[1]:
        module.set_gradient_divide_factor(8.0)
        module.set_force_sum_reduction_for_comms(True)
    backward(model, rank)
    return gradients(model)


def optimizer_in_hooks(api, rank):
    model = wrap(api.fully_shard)
    optimizers = {param: ADAMW([param]) for param in model.parameters()}

    def step(param):
        optimizers[param].step()
        optimizers[param].zero_grad()

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(step)
    for index in range(2):
        backward(model, 2 * index + rank)
    return [whole(param) for param in model.parameters()]


def gradient_scaler(api, rank):
    model = wrap(api.fully_shard)
    optimizer = SGD(model.parameters())
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=8.0)
    for step in range(3):
        scaler.scale(model(data(2 * step + rank))).backward()
        if step == 1 and rank == 1:
            model.stem.weight.grad.to_local().fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return scaler.get_scale(), [whole(param) for param in model.parameters()]


def lists_ignored_and_methods(api, rank):
    model = build(Stack)
    ignored = {model.blocks[0].up.bias}
    api.fully_shard(list(model.blocks[:2]), ignored_params=ignored)
    api.fully_shard(model, ignored_params=ignored)
    api.register(model, "trunk")
    model.trunk(data(rank)).sum().backward()
    return [whole(param.grad) for param in model.blocks.parameters()]


@pytest.mark.ranks(2)
@both_transports
@pytest.mark.parametrize(
    "script",
    [
        training,
        replicated,
        mixed_precision,
        one_forward_one_backward,
        divide_factor,
        optimizer_in_hooks,
        gradient_scaler,
        lists_ignored_and_methods,
    ],
)
def test_a_script_gives_torchs_result(script, transport, rank):
    torch.testing.assert_close(script(ours(transport), rank), script(THEIRS, rank))


@pytest.mark.ranks(2)
@both_transports
@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("replicate", {})]
    + [("fully_shard", {"reshard_after_forward": r}) for r in (None, True, False)],
)
def test_registration_is_torchs(kind, options, several, transport):
    def script(api):
        apply = partial(getattr(api, kind), **options)
        model = wrap(apply) if several else apply(build(Stack))
        seen = [registration(model)]
        loss = model(data(0))
        seen.append(registration(model))
        loss.backward()
        seen.append(registration(model))
        model(data(0))
        model.reshard()
        seen.append(registration(model))
        model.unshard(async_op=True).wait()
        seen.append(registration(model))
        assert all(isinstance(value, DTensor) for value in model.state_dict().values())
        return seen

    assert script(ours(transport)) == script(THEIRS)


@pytest.mark.ranks(4)
def test_hybrid_accumulation_without_all_reduce(rank, device):
    def script(api):
        mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
        model = wrap(api.fully_shard, mesh=mesh)
        for index in range(3):
            model.set_requires_all_reduce(index == 2)
            backward(model, 4 * index + rank)
        return gradients(model)

    spy = mock.patch.object(
        PointToPoint, "scatter", autospec=True, side_effect=PointToPoint.scatter
    )
    with spy as scatter:
        found = script(ours("p2p"))
    across = [call for call in scatter.call_args_list if rank ^ 2 in call.args[0].group.ranks]
    assert (len(across), scatter.call_count) == (4, 16)
    torch.testing.assert_close(found, script(THEIRS))


def steady_turns(model):
    for _ in range(3):
        with turns() as taken:
            hooks = [
                block.register_forward_pre_hook(lambda *_, i=index: taken.append(f"run {i}"))
                for index, block in enumerate(model.blocks)
            ]
            backward(model, 0)
        for hook in hooks:
            hook.remove()
    return taken


@pytest.fixture
def model():
    return wrap(ours("p2p").fully_shard)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("setter", "gathers", "reductions"),
    [
        (lambda model: None, 7, 4),
        (lambda model: model.set_reshard_after_forward(False), 4, 4),
        (lambda model: model.set_reshard_after_forward(True), 8, 4),
        (lambda model: model.blocks[0].set_reshard_after_forward(False, recurse=False), 6, 4),
        (lambda model: model.set_reshard_after_backward(False), 3, 4),
        (lambda model: model.set_requires_gradient_sync(False), 7, 0),
        (lambda model: model.set_requires_gradient_sync(False, recurse=False), 7, 3),
    ],
)
def test_setters_change_the_number_of_transfers(model, setter, gathers, reductions):
    setter(model)
    taken = steady_turns(model)
    assert (count(taken, "gather"), count(taken, "reduce")) == (gathers, reductions)


@pytest.mark.ranks(2)
def test_explicit_prefetching_changes_their_order(model):
    model.blocks[0].set_modules_to_forward_prefetch(list(model.blocks[1:]))
    model.blocks[2].set_modules_to_backward_prefetch(list(model.blocks[:2]))
    assert steady_turns(model) == [
        *("gather root", "gather blocks.0", "gather blocks.1", "gather blocks.2"),
        *("run 0", "run 1", "run 2", "gather blocks.2", "gather blocks.1", "gather blocks.0"),
        *("reduce blocks.2", "reduce blocks.1", "reduce blocks.0", "reduce root"),
    ]


@pytest.mark.ranks(2)
def test_an_unsharded_unit_is_not_gathered_again_unless_it_changed(model):
    plain = build(Stack)
    model.blocks[1].unshard(async_op=True)
    with turns() as taken, torch.no_grad():
        assert model(data(0)) == plain(data(0))
    assert taken == ["gather root", "gather blocks.0", "gather blocks.2"]
    weights = model.blocks[1].up.weight, plain.blocks[1].up.weight
    model.blocks[1].unshard(async_op=True)
    for weight in weights:
        weight.data.mul_(2)
    assert model(data(0)) == plain(data(0))


@pytest.mark.ranks(2)
def test_the_remaining_setters_act_or_are_refused_by_name(model):
    event = mock.Mock()
    model.set_post_optim_event(event)
    backward(model, 0)
    backward(model, 0)
    assert event.wait.call_count == 1
    with pytest.raises(RuntimeError, match="no `set_all_reduce_hook`"):
        model.set_all_reduce_hook(print)
    with pytest.raises(ValueError, match=r"shard_placement_fn.*`weight`"):
        isoshard.fully_shard(nn.Linear(2, 2), shard_placement_fn=lambda param: Shard(1))
    model.blocks[1].set_unshard_in_backward(False)
    with pytest.raises(RuntimeError, match=r"set_unshard_in_backward\(False\)"):
        backward(model, 0)


@pytest.mark.ranks(2)
@both_transports
def test_stages_mix_and_ties_cross_calls_and_the_model_can_be_copied(transport, rank):
    api, model, plain = ours(transport), build(Tied).eval(), build(Tied).eval()
    api.fully_shard(model.embed)
    api.replicate(model.blocks[0])
    api.fully_shard(model.head)
    api.fully_shard(model)
    assert isinstance(model, fsdp.FSDPModule)
    assert isinstance(model, Tied)
    for item in range(2):
        (plain(data(item)) / 2).backward()
    for each in copy.deepcopy(model), model:
        loss = each(data(rank))
        each.zero_grad()
        loss.backward()
        assert_same_gradients(each, plain)
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, plain)]
    torch.testing.assert_close(whole(norms[0]), norms[1])


def test_signatures_cover_torchs():
    for mine, theirs in (isoshard.fully_shard, fsdp.fully_shard), (isoshard.replicate, replicate):
        assert set(inspect.signature(theirs).parameters) <= set(inspect.signature(mine).parameters)
