"""Tensor parallelism with `shard`, clipping, optimizers and checkpoints."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from support.models import build, data
from support.parallel import (
    PLAN,
    Transformer,
    assert_alike,
    assert_close,
    assert_gradients,
    assert_weights,
    backward,
    train,
    twins,
)
from support.parity import ADAMW, SGD
from torch import nn

import isoshard
from isoshard.nn import BasicLinear

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def train_both(model, plain, optimizer):
    train(model, optimizer, [0, 1], isoshard.clip_grad_norm_)
    train(plain, SGD(plain.parameters()), [0, 1], nn.utils.clip_grad_norm_)
    assert_weights(model, plain)


@pytest.mark.ranks(8)
@pytest.mark.parametrize("axis", ["replicate", "context"])
def test_three_axes(axis):
    model, plain = twins(Transformer)
    mesh = isoshard.mesh(shard=2, tensor=2, **{axis: 2})
    isoshard.tensor_parallel(model, mesh=mesh, plan=PLAN, sequence_parallel=True)
    isoshard.shard(isoshard.context_parallel(model))
    train_both(model, plain, SGD(model.parameters()))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("sequence", "options"),
    [
        (False, {"stage": 0}),
        (True, {"stage": 2, "transport": "p2p"}),
        (False, {"transport": "collective", "units": [nn.RMSNorm], "bucket_bytes": 0}),
        (True, {"transport": "p2p", "units": [nn.LayerNorm, nn.Linear], "bucket_bytes": 0}),
    ],
    ids=["replicated", "stage2", "norm-units", "leaf-units"],
)
@pytest.mark.usefixtures("like_nccl")
def test_any_stage_and_units(sequence, options):
    model, plain = twins(Transformer)
    mesh = isoshard.mesh(tensor=2)
    isoshard.tensor_parallel(model, mesh=mesh, plan=PLAN, sequence_parallel=sequence)
    model = copy.deepcopy(isoshard.shard(model, **options))
    train_both(model, plain, SGD(model.parameters()))


@pytest.mark.ranks(2, 4)
@pytest.mark.usefixtures("like_nccl")
def test_sharded_optimizer(world_size):
    model, plain = twins(Transformer)
    isoshard.tensor_parallel(model, mesh=isoshard.mesh(tensor=2), plan=PLAN)
    if world_size == 4:
        isoshard.shard(model)
    optimizer = isoshard.ShardedOptimizer(model.parameters(), torch.optim.SGD, **SGD.keywords)
    train_both(model, plain, optimizer)


@pytest.mark.ranks(2)
def test_shard_on_a_mesh_that_is_all_tensor_and_in_bf16():
    model, plain = twins(lambda: Transformer().float())
    isoshard.tensor_parallel(model, plan=PLAN, sequence_parallel=True)
    assert_alike(isoshard.shard(copy.deepcopy(model)), plain, lengths=[7])
    isoshard.shard(model, precision=isoshard.Precision(compute=torch.bfloat16))
    for each in model, plain:
        backward(each, 0)
    gradients = [each.blocks[0].first_norm.weight.grad for each in (model, plain)]
    assert (gradients[0].full_tensor() - gradients[1]).norm() < 0.1 * gradients[1].norm()


@pytest.mark.ranks(4)
def test_resuming_and_exporting_across_tensor_parallel_sizes(tmp_path):
    plain = build(Transformer)
    reference = ADAMW(plain.parameters())
    for step, tensor in enumerate([2, 4, 1]):
        model = build(Transformer, seed=step)
        isoshard.tensor_parallel(model, mesh=isoshard.mesh(tensor=tensor), plan=PLAN)
        optimizer = ADAMW(isoshard.shard(model).parameters())
        if step:
            isoshard.load(tmp_path / "run", model, optimizer)
        train(model, optimizer, [step])
        train(plain, reference, [step])
        isoshard.save(tmp_path / "run", model, optimizer)
        isoshard.export(tmp_path / f"weights{step}", model)
        exported = load_file(tmp_path / f"weights{step}" / "model.safetensors")
        assert exported.keys() == plain.state_dict().keys()
        for name, values in exported.items():
            assert_close(values, plain.get_parameter(name), name)


@pytest.mark.ranks(4)
def test_basic_linear_under_shard():
    def make(first, second, group=None):
        layer = partial(BasicLinear, bias=True, tensor_parallel_group=group)
        layers = layer(7, 9, tensor_parallel_mode=first), layer(9, 7, tensor_parallel_mode=second)
        return nn.Sequential(layers[0], nn.Tanh(), layers[1])

    mesh = isoshard.mesh(tensor=2)
    model = build(partial(make, "column", "row", mesh.get_group("tensor")))
    plain = build(partial(make, None, None))
    for each in isoshard.shard(model, mesh=mesh, transport="p2p", bucket_bytes=0), plain:
        with isoshard.microbatches(each, range(3)) as share:
            for item in share:
                each(data(item)).square().sum().backward()
    assert_gradients(model, plain)
