import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from support.models import build, data
from torch import nn
from torch.nn import functional as F

import isoshard
from isoshard.nn import (
    AllGather,
    AllReduce,
    Copy,
    ReduceScatter,
    Split,
    cross_entropy,
    mark_sharded,
)
from isoshard.runtime.errors import MismatchError


def integers(seed, shape):
    return (data(seed, shape) * 4).round()


@pytest.mark.ranks(1, 3)
def test_forward_and_backward_of_each_module(transport, rank, world_size):
    ranks = range(world_size)
    for dim, shape in (0, (6, 2)), (-1, (2, 7)), (1, (3, 1, 2)):
        xs, gs = ([integers(r + offset, shape) for r in ranks] for offset in (0, 10))
        x_parts, g_parts = (
            [t[r].tensor_split(world_size, dim)[r] for r in ranks] for t in (xs, gs)
        )
        x_share, g_share = (sum(t).tensor_split(world_size, dim)[rank] for t in (xs, gs))
        cases = [
            (AllReduce(), xs[rank], sum(xs), gs[rank], gs[rank]),
            (Copy(process_group=dist.group.WORLD), xs[rank], xs[rank], gs[rank], sum(gs)),
            (AllGather(dim=dim), x_parts[rank], torch.cat(x_parts, dim), gs[rank], g_share),
            (ReduceScatter(dim=dim), xs[rank], x_share, g_parts[rank], torch.cat(g_parts, dim)),
            (Split(dim=dim), xs[rank], x_parts[rank], g_parts[rank], torch.cat(g_parts, dim)),
        ]
        for module, given, expected, upstream, gradient in cases:
            x, sent = given.clone().requires_grad_(), upstream.clone()
            output = copy.deepcopy(module)(x)
            output.backward(sent)
            assert torch.equal(output, expected) and torch.equal(x.grad, gradient), module
            assert torch.equal(x, given) and torch.equal(sent, upstream), module


@pytest.mark.ranks(2)
def test_gathering_unequal_shapes_names_them(rank):
    with pytest.raises(MismatchError, match=r"\[\[2, 3\], \[2, 4\]\]"):
        AllGather()(torch.ones(2, 3 + rank))


@pytest.mark.ranks(3)
def test_a_marked_parameter_is_one_parameter_in_copies_too(rank):
    whole = data(0, (4, 7))
    model = nn.ParameterDict({"w": whole.tensor_split(3, 1)[rank].clone()})
    old, model["w"] = model["w"], mark_sharded(model["w"], -1)
    with pytest.raises(RuntimeError, match="keep the result of mark_sharded"):
        old.sum()
    with pytest.raises(RuntimeError, match=r"to_local\(\)"):
        nn.functional.linear(whole, model["w"])
    twin = copy.deepcopy(copy.deepcopy(model))
    assert isinstance(twin["w"], nn.Parameter)
    assert twin["w"].to_local().data_ptr() != model["w"].to_local().data_ptr()
    assert torch.equal(isoshard.full_state_dict(twin)["w"].cpu(), whole.cpu())
    with pytest.raises(TypeError, match=r"plain nn\.Parameter"):
        mark_sharded(whole, 0)


@pytest.mark.ranks(4)
def test_shard_keeps_marked_slices_apart(rank):
    mesh, dense = isoshard.mesh(tensor=2), build(lambda: nn.Linear(7, 6, bias=False))

    class Column(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight.to_local())

    model = Column(7, 3, bias=False)
    model.weight.data = dense.weight.detach().chunk(2)[rank % 2].clone()
    model.weight = mark_sharded(model.weight, 0, mesh.get_group("tensor"))
    isoshard.shard(model, mesh=mesh)
    for each in model, dense:
        each(data(0, (2, 7))).square().sum().backward()
    torch.testing.assert_close(model.weight.grad.full_tensor(), dense.weight.grad)
    assert torch.equal(isoshard.full_state_dict(model)["weight"].cpu(), dense.weight.cpu())


@pytest.mark.ranks(1, 3)
def test_cross_entropy_over_a_split_vocabulary(rank, world_size):
    target = torch.tensor([[0, 10, 4], [3, 7, 3]])
    for reduction, smoothing, ignored in itertools.product(
        ["mean", "sum", "none"], [0.0, 0.2], [-100, 3]
    ):
        whole = (data(0, (2, 3, 11)).double() * 300).requires_grad_()
        part = whole.detach().tensor_split(world_size, -1)[rank].requires_grad_()
        labels = target.where(target != 3, ignored)
        options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": ignored}
        losses = [
            cross_entropy(part, labels, **options),
            F.cross_entropy(whole.flatten(0, 1), labels.flatten(), **options),
        ]
        torch.testing.assert_close(losses[0].flatten(), losses[1].flatten())
        assert losses[0].shape == (target.shape if reduction == "none" else ())
        for loss in losses:
            loss.square().sum().backward()
        torch.testing.assert_close(part.grad, whole.grad.tensor_split(world_size, -1)[rank])


@pytest.mark.ranks(2)
def test_cross_entropy_at_the_edges(rank):
    whole = data(0, (3, 4)).bfloat16()
    whole[:, 2:] = -torch.inf  # all that rank 1 has
    part, target = whole.chunk(2, 1)[rank], torch.tensor([0, 1, 0])
    torch.testing.assert_close(cross_entropy(part, target), F.cross_entropy(whole.float(), target))
    with pytest.raises(ValueError, match=r"int64 target of shape \[3\]"):
        cross_entropy(part, target[:2])


@pytest.mark.ranks(2, device="cpu")  # on an accelerator it is a device assertion, as in torch
def test_classes_outside_the_vocabulary_fail_on_every_rank():
    for outside in 4, -1:
        with pytest.raises(IndexError):
            cross_entropy(torch.ones(3, 2), torch.tensor([0, 1, outside]))
