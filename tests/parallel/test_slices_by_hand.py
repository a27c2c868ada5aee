"""Programs that add up or gather tensor-parallel slices themselves count each slice once."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from support.parallel import PLAN, Transformer, assert_close, assert_gradients, backward, twins
from torch import nn
from torch.distributed.tensor import DTensor

import isoshard

# With 4 ranks, the model is sharded too.
with_and_without_shard = pytest.mark.ranks(2, 4)
shares_are_sent = pytest.mark.filterwarnings("ignore:.*own share of it")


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


def accumulated(grads):
    total = torch.zeros(1, dtype=grads[0].dtype, device=grads[0].device)
    for grad in grads:
        total += full(grad.norm()) ** 2
    return total


def buffered(grads):
    buffer = torch.ones(3, dtype=grads[0].dtype, device=grads[0].device)
    buffer[0] = full(grads[0].sum())
    buffer.zero_()
    for grad in grads:
        buffer[1] += full(grad.abs().sum())
        buffer[2] = full((grad > 0).sum())
    return buffer


SUMS = [
    accumulated,
    buffered,
    lambda grads: full(sum(grad.pow(2).sum() for grad in grads)),
    lambda grads: sum(full(grad).pow(2).sum() for grad in grads).clone(),
    lambda grads: full(torch.stack([grad.norm() for grad in grads]).norm() ** 2),
    lambda grads: full(torch.stack(torch._foreach_norm(grads)).square()),
    lambda grads: torch.cat([full(grad).flatten() for grad in grads]).norm().square(),
    lambda grads: full(grads[0].sum(0)),
]


@with_and_without_shard
def test_a_sum_is_right_with_and_without_an_all_reduce_of_the_users():
    model, plain, group = spread()
    for compute in SUMS:
        expected, total = compute(gradients(plain)), compute(gradients(model))
        assert_close(total, expected)
        with pytest.warns(UserWarning, match=r"gate_up\.weight.*own share of it"):
            assert_close(isoshard.comm.allreduce(total, group)[0], expected)
            dist.all_reduce(total, group=group)
        assert_close(total, expected)
        dist.all_reduce(total, group=group)  # it is an ordinary tensor by now
        assert_close(total, 2 * expected)


@pytest.mark.ranks(2)
@shares_are_sent
def test_gathered_norms_and_replicated_terms():
    model, plain, group = spread()
    norm, expected = gradients(model)[0].norm()[None], gradients(plain)[0].norm()
    norms = [torch.empty_like(norm) for _ in range(2)]
    dist.all_gather(norms, norm, group=group)
    assert_close(torch.cat(norms).norm(), expected)
    assert_close(norm[0], expected)
    pairs = list(zip(model.parameters(), plain.parameters(), strict=True))
    total = sum(p.grad.square().sum() / (2 if p.shape == q.shape else 1) for p, q in pairs)
    dist.all_reduce(total, group=group)
    assert_close(total, sum(q.grad.square().sum() for _, q in pairs))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reduce", [False, True])
@shares_are_sent
def test_a_penalty_on_weights(reduce):
    model, plain, group = spread()
    penalty, expected = (sum(w.square().sum() for w in weights(each)) for each in (model, plain))
    penalty = isoshard.nn.AllReduce(group)(penalty) if reduce else penalty
    assert_close(penalty, expected)
    for each in penalty, expected:
        assert_close(torch.autograd.grad(3 * each, each)[0], torch.full_like(expected, 3))
        each.backward()
    assert_gradients(model, plain)


@with_and_without_shard
def test_other_uses_of_a_total_see_an_ordinary_whole_value():
    model, plain, group = spread()
    norm, expected = gradients(model)[0].norm(), gradients(plain)[0].norm()
    assert f"{norm:.6f}" == f"{expected:.6f}"
    assert "Total" not in repr(norm) + repr(full(norm))
    file = io.BytesIO()
    torch.save(full(norm), file)
    assert_close(torch.load(io.BytesIO(file.getvalue())), expected)
    assert_close(full(copy.deepcopy(norm)), expected)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for op in dist.ReduceOp.AVG, dist.ReduceOp.MAX:
            dist.all_reduce(reduced := full(norm).clone(), op, group)
            assert_close(reduced, expected)
    for each, scale in (model, norm), (plain, expected):
        for param in each.parameters():
            param.grad.div_(scale)
    assert_gradients(model, plain)
    assert not any("Total" in type(param.grad).__name__ for param in model.parameters())


@pytest.mark.ranks(4)
def test_a_total_that_other_ranks_have_added_to_is_refused():
    mesh = isoshard.mesh(tensor=2)
    model = isoshard.tensor_parallel(twins(Transformer)[0], mesh=mesh, plan=PLAN)
    total = weights(model)[0].detach().sum()
    dist.all_reduce(total, group=mesh["shard"].get_group())
    with pytest.raises(RuntimeError, match=r"gate_up\.weight.*second collective"):
        dist.all_reduce(total * 2, group=mesh["tensor"].get_group())


@with_and_without_shard
def test_slices_gathered_by_hand_are_ordinary_tensors(rank):
    model, plain, group = spread()
    mine, expected = full(model.blocks[0].attention.out.weight.detach()), plain.blocks[0]
    expected = expected.attention.out.weight.detach()
    parts = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(parts, mine, group=group)
    joined = isoshard.comm.gather_along_dim(mine, group, dim=1)[0]
    if rank == 0:
        for whole in torch.cat(parts, 1), joined:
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
