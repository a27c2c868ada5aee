"""Programs that add up or gather tensor-parallel slices themselves are right, or are warned."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from support.parallel import PLAN, Transformer, assert_close, backward, twins
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import isoshard
from isoshard.runtime.job import close_job

# With 4 ranks, the model is sharded too.
with_and_without_shard = pytest.mark.ranks(2, 4)


def spread():
    model, plain = twins(Transformer)
    mesh = isoshard.mesh(tensor=2)
    isoshard.tensor_parallel(model, mesh=mesh, plan=PLAN)
    if dist.get_world_size() > 2:
        isoshard.shard(model, transport="p2p")
    for each in model, plain:
        backward(each, 0)
    return model, plain, mesh["tensor"].get_group()


def weights(model):
    return [model.blocks[0].mlp.gate_up.weight, model.blocks[1].mlp.down.weight]


def gradients(model):
    return [weight.grad for weight in weights(model)]


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@with_and_without_shard
def test_a_collective_after_a_whole_result_warns():
    model, plain, group = spread()
    gradient, expected = gradients(model)[0], gradients(plain)[0].norm()
    collectives = [
        lambda x: dist.all_reduce(x, group=group),
        lambda x: dist.all_reduce(torch.tensor(x.item(), device=x.device)),
        lambda x: dist.all_gather_object([None, None], x.item(), group=group),
        lambda x: funcol.all_reduce(x, "sum", group).wait(),
        lambda x: isoshard.comm.allreduce(x, group),
        isoshard.nn.AllReduce(group),
    ]
    for collective in collectives:
        assert_close(norm := full(gradient.norm()), expected)
        with pytest.warns(UserWarning, match=r"gate_up\.weight.*counts the tensor once") as caught:
            collective(norm)
        assert caught[0].filename == __file__
    for read in nn.utils.get_total_norm, lambda g: nn.functional.l1_loss(g, 2 * g):
        result = read(full(gradient))
        with pytest.warns(UserWarning, match="counts the tensor once"):
            dist.all_reduce(result)


@with_and_without_shard
@pytest.mark.filterwarnings("error::UserWarning")
def test_collectives_that_cannot_count_a_slice_twice_do_not_warn():
    model, plain, group = spread()
    own = full(gradients(model)[0]).as_subclass(torch.Tensor).square().sum()
    dist.all_reduce(own, group=group)
    assert_close(own, gradients(plain)[0].square().sum())
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    isoshard.clip_grad_norm_(model.parameters(), 1.0)
    dist.all_reduce(own)
    dist.all_reduce(full(gradients(model)[0].norm()), dist.ReduceOp.MAX)
    backward(model, 1)
    dist.all_reduce(own)


@with_and_without_shard
def test_slices_gathered_by_hand_are_ordinary_tensors(rank):
    model, plain, group = spread()
    mine, expected = full(model.blocks[0].attention.out.weight.detach()), plain.blocks[0]
    expected = expected.attention.out.weight.detach()
    parts = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(parts, mine, group=group)
    joined = isoshard.comm.gather_along_dim(mine, group, dim=1)[0]
    index, received = dist.get_rank(group), torch.empty_like(mine)
    moves = [(dist.send, mine), (dist.recv, received)]
    for move, tensor in reversed(moves) if index else moves:
        move(tensor, dist.get_global_rank(group, 1 - index))
    stacked = DTensor.from_local(mine, DeviceMesh.from_group(group, mine.device.type), [Shard(0)])
    stacked = stacked.full_tensor()
    if rank == 0:
        by_hand = parts, [mine, received], stacked.chunk(2)
        for whole in joined, *(torch.cat(each, 1) for each in by_hand):
            assert torch.equal(whole, expected)
            assert_close(whole.norm(), expected.norm())


@with_and_without_shard
def test_a_whole_sum_over_this_ranks_count_warns():
    def root_mean_square(tensor):
        return tensor.norm() / tensor.numel() ** 0.5

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model, _, _ = spread()  # which counts elements itself
        sum(weight.numel() for weight in weights(model))
        gradients(model)[0].norm()
    for tensor in gradients(model)[0], weights(model)[1]:
        with pytest.warns(UserWarning, match="`root_mean_square` takes both"), torch.no_grad():
            root_mean_square(tensor)


@with_and_without_shard
def test_initializers_that_go_by_the_shape_are_refused():
    model, _, _ = spread()
    for tensor in weights(model)[0], weights(model)[0].data:
        for initialize in nn.init.orthogonal_, lambda w: nn.init.sparse_(w, 0.5):
            with pytest.raises(RuntimeError, match=r"gate_up\.weight.*this rank's shape"):
                initialize(tensor)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_whole_result_of_an_earlier_job_does_not_warn():
    gradients(spread()[0])[0].norm()
    close_job()  # as the plugin does between tests
    assert isoshard.comm.allreduce(torch.ones(()), dist.group.WORLD)[0] == 2
