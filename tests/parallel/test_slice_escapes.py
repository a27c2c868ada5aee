"""Values that leave a slice by other ways than a torch call on it: files, buffers and sizes."""

import copy
import io
import json
import math
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from support import models
from support.parallel import assert_weights, everyone, twins
from torch import nn
from torch.distributed.tensor import DTensor

import isoshard
from isoshard.parallel.slices import mark_of

with_and_without_shard = pytest.mark.ranks(2, 4)


def loss(model):
    return model(models.data(0, (4, 7)).double())


def spread(tensor=2):
    """A model and its one-process twin, with gradients. Ranks beyond `tensor` shard."""
    model, plain = twins(lambda: models.Stack(1).double())
    if tensor > 1:
        plan = {"up": "colwise", "down": "rowwise"}
        isoshard.tensor_parallel(model, mesh=isoshard.mesh(tensor=tensor), plan=plan)
    if dist.get_world_size() > tensor:
        isoshard.shard(model, transport="p2p")
    for each in model, plain:
        loss(each).backward()
    return model, plain


def assert_same(read, pair):
    actual, expected = (torch.tensor([float(x) for x in read(each)]) for each in pair)
    torch.testing.assert_close(actual, expected)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def load(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def round_trips(model):
    up, down = model.blocks[0].up.weight, model.blocks[0].down.weight
    copies = [pickle.loads(pickle.dumps(t)) for t in (up, down.grad, down.grad.abs())]
    copies += load(saved(model.state_dict())).values()
    return [each.detach().clone().norm() for each in copies]


@with_and_without_shard
def test_saved_slices_load_as_slices(rank):
    model, _ = pair = spread()
    assert_same(round_trips, pair)
    weight = model.blocks[0].up.weight
    for dump, restore in (saved, load), (pickle.dumps, pickle.loads):
        for tensor in weight.grad, weight if dump is pickle.dumps else weight.detach():
            other = restore(everyone().gather(dump(tensor))[rank ^ 1])
            for use in torch.norm, weight.grad.add_, lambda t: copy.deepcopy(t).float().sum():
                with pytest.raises(RuntimeError, match=f"rank {rank ^ 1}"):
                    use(other)
    expect = partial(pytest.raises, RuntimeError) if isinstance(weight, DTensor) else pytest.warns
    with expect(match=r"safetensors .*isoshard\.export"):
        safetensors.torch.save({"weight": weight.detach()})


@pytest.mark.ranks(2)
def test_saved_shards_load_as_shards(rank):
    model, _ = pair = spread(tensor=1)
    assert_same(round_trips, pair)
    files = everyone().gather(saved(gradient := model.blocks[0].up.weight.grad))
    with pytest.raises(RuntimeError, match=rf"rank {1 - rank}'s rows of `blocks\.0\.up\.weight`"):
        load(saved(load(files[1 - rank]).float())).norm()
    assert torch.equal(torch.cat([load(f).to_local() for f in files]), gradient.full_tensor())
    with pytest.raises(RuntimeError, match=r"safetensors .*isoshard\.export"):
        safetensors.torch.save(model.state_dict())


@pytest.mark.ranks(2)
def test_the_ranks_files_can_be_joined_and_compared(rank):
    model, plain = spread()
    files, whole = everyone().gather(saved(model.blocks[0].up.weight.grad)), plain.blocks[0].up
    assert b"isoshard." not in files[0]  # no class of ours, so torch alone can load it
    torch.testing.assert_close(torch.cat([load(each) for each in files]), whole.weight.grad)
    torch.testing.assert_close(load(files[1 - rank]), whole.weight.grad.tensor_split(2)[1 - rank])


@with_and_without_shard
@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_resumes_from_its_own_ranks_file_only(rank, foreach, tmp_path):
    model, plain = spread()
    for each in plain, model:
        optimizer = torch.optim.Adam(each.parameters(), foreach=foreach)
        optimizer.step()
        optimizer.load_state_dict(load(file := saved(optimizer.state_dict())))
        if each is model and foreach:  # while the state is still as the file gave it
            isoshard.save(tmp_path, model, optimizer)
            isoshard.load(tmp_path, model, optimizer)
        optimizer.step()
    assert_weights(model, plain)
    weight = model.blocks[0].up.weight
    assert foreach or mark_of(optimizer.state[weight]["exp_avg"]) is mark_of(weight)  # it is quick
    optimizer.load_state_dict(load(everyone().gather(file)[rank ^ 1]))
    with pytest.raises(RuntimeError, match=f"rank {rank ^ 1}"):
        optimizer.step()


@with_and_without_shard
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_constructors():
    def read(model):
        gradient = model.blocks[0].down.weight.grad
        made = [torch.tensor(gradient), torch.as_tensor(data=gradient, dtype=torch.float32)]
        made += [torch.asarray(gradient, copy=True), torch.Tensor(gradient.float())]
        return [each.norm() for each in (*made, torch.autograd.Variable(gradient))]

    assert_same(read, pair := spread())
    with pytest.raises(RuntimeError, match=r"`blocks\.0\.up\.weight` .*vmap"):
        torch.vmap(torch.sum)(pair[0].blocks[0].up.weight.grad)


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_wrapped_constructors_still_serve_other_code():
    def shift(x):
        return x + torch.tensor([1.0, 2.0]) + torch.as_tensor(3.0)

    spread()
    for call in torch.jit.script(shift), torch.compile(shift, backend="aot_eager", fullgraph=True):
        assert call(torch.zeros(2)).tolist() == [4, 5]
    with torch.device("meta"):
        assert all(make([1]).is_meta for make in (torch.tensor, torch.as_tensor, torch.asarray))
    assert pickle.loads(pickle.dumps(torch.tensor)) is torch.tensor
    assert torch.Tensor(2, 3).shape == (2, 3)


def packed(model, write):
    gradients = [param.grad for param in model.parameters()]
    buffer = torch.zeros(sum(g.numel() for g in gradients), dtype=torch.float64)
    buffer = buffer.to(gradients[0].device)
    for _ in range(2):
        start = 0
        for gradient in gradients:
            write(buffer, slice(start, start := start + gradient.numel()), gradient)
    return buffer


@pytest.mark.ranks(2)
def test_buffers_that_slices_were_written_into():
    model, plain = pair = spread()
    for write in (
        lambda buffer, at, g: buffer[at].copy_(g.view(-1)),
        lambda buffer, at, g: buffer[at].view(g.shape).add_(g),
        lambda buffer, at, g: buffer.__setitem__(at, g.flatten()),
        lambda buffer, at, g: torch.mul(g.flatten(), 2, out=buffer[at]),
        lambda buffer, at, g: torch._foreach_copy_([buffer[at]], [g.flatten()]),
    ):
        assert_same(lambda m, w=write: [(b := packed(m, w)).norm(), (b * 2).abs().max()], pair)
    with pytest.raises(RuntimeError, match=r"`blocks\.0\.up\.weight` .* `mean`"):
        packed(model, write).mean()
    for each in pair:
        parts = packed(each, write).div_(3).split([p.numel() for p in each.parameters()])
        with torch.no_grad():
            for param, part in zip(each.parameters(), parts, strict=True):
                param.sub_(part.view_as(param))
    assert_weights(model, plain)

    def history(each):
        gradient = each.blocks[0].down.weight.grad
        rows = torch.zeros(3, *gradient.shape, dtype=gradient.dtype, device=gradient.device)
        rows[0] = gradient
        rows[1].copy_(gradient * 2)
        return rows.norm(), rows[1].sum()

    assert_same(history, pair)
    gradient = model.blocks[0].up.weight.grad
    columns = torch.zeros(len(gradient), 20, dtype=gradient.dtype, device=gradient.device)
    columns[:, :7].copy_(gradient)
    with pytest.raises(RuntimeError, match=r"`blocks\.0\.up\.weight` .* this rank's values"):
        columns.norm()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tensor", [1, 2])
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_weight_norm_after_the_conversion_is_refused(tensor):
    for apply in nn.utils.parametrizations.weight_norm, nn.utils.weight_norm:
        with pytest.raises(RuntimeError, match=r"(?=.*`blocks\.0\.up\.weight`).*weight_norm"):
            apply(spread(tensor)[0].blocks[0].up)


@with_and_without_shard
def test_sizes_stand_for_the_whole_in_ratios_roots_and_draws():
    def read(model):
        found = []
        for weight in model.blocks[0].up.weight, model.blocks[0].down.weight:
            for t in weight, weight.grad:
                rows, columns = t.shape
                found += [t.sum() / t.numel(), t.norm() / math.sqrt(t.nelement())]
                found += [(t > 0).sum().item() / t.numel(), t.mean() * rows * columns]
                found += [(t / (t.size(0) - 1)).sum(), t.size(dim=-1) ** -0.5, columns / t.norm()]
        return found

    model, plain = pair = spread()
    with torch.no_grad():
        assert_same(read, pair)
        for each in pair:
            torch.manual_seed(0)
            up, down = each.blocks[0].up, each.blocks[0].down.weight
            like = {"dtype": down.dtype, "device": down.device}
            down.add_(torch.randn(down.shape, **like) + torch.rand(*down.shape, **like))
            up.weight.add_(torch.normal(0, 1, size=up.weight.size(), **like))
            up.bias[up.bias.size(0) - 2 :] = 1
    assert_weights(model, plain)
    bias = model.blocks[0].up.bias.detach()
    with pytest.raises(RuntimeError, match=r"`blocks\.0\.up\.bias` .* fraction of a slice's size"):
        bias[bias.size(0) // 2 :] = 1


@with_and_without_shard
def test_sizes_are_this_ranks_as_integers(rank):
    model, _ = spread()
    weight, rows = model.blocks[0].up.weight, 7 - rank % 2
    assert weight.shape == (rows, 7) == torch.zeros(weight.shape).shape
    assert json.dumps([weight.shape, weight.numel()]) == json.dumps([(rows, 7), rows * 7])
    assert weight.grad.view(weight.numel()).shape == torch.arange(weight.numel()).shape
    assert load(saved([weight.shape, weight.numel()])) == [(rows, 7), rows * 7]
    assert type(sum(param.numel() for param in model.parameters())) is int
    assert (weight.numel() // len(weight)) ** 0.5 == 7**0.5
    assert float(weight.size(0) * 2) == rows * 2
    assert mark_of(torch.randn(3, weight.shape[0])) is None


@with_and_without_shard
def test_initializers_that_read_the_shape():
    model, plain = pair = spread()
    for each in pair:
        torch.manual_seed(0)
        nn.init.sparse_(each.blocks[0].up.weight, 0.3)
        nn.init.eye_(each.blocks[0].down.weight)
    assert_weights(model, plain)
    with pytest.raises(RuntimeError, match=r"`blocks\.0\.up\.weight`"):
        nn.init.orthogonal_(model.blocks[0].up.weight)
