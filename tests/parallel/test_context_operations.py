"""A torch call on split tokens gives one process's values and gradients."""

import copy
import warnings

import pytest
import torch
from support.models import build, data
from support.parallel import assert_close, assert_gradients, everyone
from torch import nn
from torch.nn import functional as F

import isoshard
from isoshard.nn import attention, attention_mask
from isoshard.parallel.context import SplitTensor
from isoshard.runtime.errors import MismatchError

LENGTH = 25
POSITIONS = [[*range(4), *range(21)], list(range(LENGTH))]


class Net(nn.Module):
    """One block, whose code is given."""

    def __init__(self, code):
        super().__init__()
        self.blocks = nn.ModuleList([Block(code)]).double()

    def forward(self, x):
        return self.blocks[0](x)


class Block(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.first, self.weight, self.code = nn.Linear(4, 4), nn.Parameter(torch.randn(4, 4)), code

    def forward(self, x):
        return self.code(self.first(x), self.weight)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.flatten(0, 1).T @ gradient.flatten(0, 1)


def filled(x, w):
    buffer = x.new_empty(*x.shape[:-1], 4)
    buffer[..., :3].copy_(x[..., 1:])
    buffer[..., 3:].copy_(x[..., :1])
    return Product.apply(buffer, w)


def heads(x):
    return x.view(2, LENGTH, 2, 2).transpose(1, 2)


def attend(x, **options):
    keep = torch.arange(LENGTH) < torch.tensor([[LENGTH], [18]])
    mask = attention_mask(torch.tensor(POSITIONS), keep=keep, **options)
    return attention(heads(x), heads(x.sin())[:, :1], heads(x.cos())[:, :1], mask)


def sdpa(x, **options):
    return F.scaled_dot_product_attention(heads(x), heads(x.sin()), heads(x.cos()), **options)


def writing(write):
    return lambda x, w: (write(x, w), x)[1]


def classes():
    return (torch.arange(2 * LENGTH) % 5).where(torch.arange(2 * LENGTH) % 5 < 4, -100)


LOCAL = {
    "a weight": lambda x, w: F.silu(x * w[0] + w.sum()),
    "positions": lambda x, w: x * torch.arange(x.shape[1])[:, None] * w[0, 0],
    "a whole operand": lambda x, w: (w[0].expand(LENGTH, 4) - x).where(x > 0, 2.0),
    "norms": lambda x, w: F.layer_norm(F.rms_norm(x, [4], w[0]), (4,)) / x.norm(dim=-1)[..., None],
    "over the batch": lambda x, w: x.mean(0) + x.flip(0).softmax(0),
    "top k": lambda x, w: x.gather(-1, x.topk(2).indices) + x.max(-1, keepdim=True).values,
    "joins": lambda x, w: torch.stack([torch.cat(x.chunk(2, -1)[::-1], -1), x], 1),
    "views": lambda x, w: x.permute(1, 2, 0)[None, :, 1:].unsqueeze(2).expand(3, -1, 2, -1, -1),
    "flat tokens": lambda x, w: (
        F.linear(x.view(-1, 4), w).reshape(2, LENGTH, 2, 2).repeat(2, 1, 1, 2)
    ),
    "a run of tokens": lambda x, w: x[:, 1:-1].exp(),
    "an empty cache": lambda x, w: torch.cat([torch.tensor([]), x], -2),
    "complex": lambda x, w: torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (2, 2))) ** 2),
    "in place": writing(lambda x, w: x[..., :2].mul_(2).add_(w[0, :2])),
    "eager attention": lambda x, w: (x @ x.mT).softmax(-1) @ x.sin(),
    "causal": lambda x, w: sdpa(x, is_causal=True, scale=0.3),
    "not causal": lambda x, w: sdpa(x),
    "a bias": lambda x, w: sdpa(x, attn_mask=torch.ones(LENGTH, LENGTH).tril() * w[0, :1]),
    "packed and padded": lambda x, w: attend(x),
    "a window": lambda x, w: attend(x, window=3),
    "both ways": lambda x, w: attend(x, causal=False),
    "sinks": lambda x, w: attention(*[heads(x)] * 3, sinks=w[0, :2], softcap=2.0),
    "a Function": Product.apply,
    "a Function after a write to a view": lambda x, w: (x[..., :2].mul_(2), Product.apply(x, w))[1],
    "a buffer": filled,
    "a lookup": lambda x, w: w[0][x.argsort(-1)] * x,
    "an edited copy of a run": writing(lambda x, w: x[:, :-1].contiguous().mul_(2)),
    "an edited flat run": writing(lambda x, w: x[:, :-1].reshape(-1, 4).mul_(2)),
    "a write to some tokens": writing(lambda x, w: x.__setitem__((0, slice(2, 9)), w[0])),
}
GATHERED = {
    "over tokens": lambda x, w: x.cumsum(1) + x.sum((0, 1)) + x.roll(1, 1),
    "a convolution": lambda x, w: F.conv1d(x.mT, w[..., None]),
    "a selection": lambda x, w: x[x[..., 0] > 0],
    "the last tokens": lambda x, w: x[:, -2:].exp() + x[:, [0, 5]] + x[:, 3, None],
    "a shift": lambda x, w: x[:, 1:] * x[:, :-1],
    "one stride of tokens": lambda x, w: x[:, ::2],
    "a view of the whole": lambda x, w: heads(x).cumsum(2).transpose(1, 2).reshape(2, -1),
    "a write through a view": lambda x, w: (x[:, 4].zero_(), x + 1)[1],
    "a view that is written under": lambda x, w: (x[:, 4], x.mul_(2))[0],
    "a write that another view shows": lambda x, w: (x[:, 1:], x[:, 4].mul_(w[0].detach()))[0] + 1,
    "a write through a view of a view": writing(lambda x, w: x[0][3].mul_(2)),
    "a write without history": writing(lambda x, w: x.detach()[0, 2].zero_()),
    "a view under another's write": lambda x, w: (x[:, 4], x[..., :2].mul_(2))[0],
    "the first of two views": lambda x, w: ((x[:, 4], x[:, 5])[0].zero_(), x + 1)[1],
    "a sum into zeros": lambda x, w: torch.zeros_like(x).index_add_(1, classes()[:2], x[:, :2]),
    "a loss": lambda x, w: F.cross_entropy(x.view(-1, 4), classes(), label_smoothing=0.1),
    "a weighted loss": lambda x, w: F.cross_entropy(x.view(-1, 4), classes(), w[0].detach().exp()),
}


def converted(code, **options):
    plain = build(lambda: Net(code))
    return isoshard.context_parallel(copy.deepcopy(plain), **options), plain


def inputs():
    return data(0, (2, LENGTH, 4)).double().requires_grad_()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("slices", [None, 6])
def test_values_and_gradients(slices):
    for name, code in (LOCAL | GATHERED).items():
        (model, plain), given = converted(code, slices=slices), [inputs(), inputs()]
        stays = name in LOCAL and not name.startswith("a write")
        with warnings.catch_warnings(action="error" if stays else "ignore"):
            found, expected = model(given[0]), plain(given[1])
        assert isinstance(found, SplitTensor) or name not in LOCAL, name
        assert_close(found, expected, name)
        for each in found, expected:
            each.sin().sum().backward()
        assert_close(given[0].grad, given[1].grad, name)
        assert_gradients(model, plain)
        with torch.inference_mode():
            assert_close(model(given[0]), expected.detach(), name)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("slices", [None, 4])
def test_hooks_and_autograd_see_true_gradients(slices):
    found = []
    for each in converted(lambda x, w: x @ w, slices=slices):
        output, seen = each(inputs()), []
        loss = output.sin().sum()
        output.register_hook(seen.append)
        output.register_hook(seen.append).remove()
        output.retain_grad()
        seen += torch.autograd.grad(loss, output, retain_graph=True)
        loss.backward()
        found.append([*seen[-2:], output.grad])
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected)


@pytest.mark.ranks(2)
def test_a_modules_backward_hook():
    model, plain = converted(lambda x, w: x @ w)
    given = [inputs(), inputs()]
    for each, x in zip((model, plain), given, strict=True):
        each.blocks[0].first.register_full_backward_hook(lambda _, own, out: (own[0] + out[0],))
        each(x).sin().sum().backward()
    assert_close(given[0].grad, given[1].grad)


@pytest.mark.ranks(2)
def test_writes_that_cannot_be_followed_raise():
    model, _ = converted(lambda x, w: x)
    x = model(inputs())
    x[:, 0].zero_()
    with pytest.raises(RuntimeError, match="straight to an autograd Function"):
        Product.apply(x, model.blocks[0].weight)
    x = model(inputs())
    for token in x[:, 0], x[..., :2][:, 1]:
        token.zero_()
    with pytest.raises(RuntimeError, match="two views"):
        x.sum()
    with pytest.raises(ValueError, match="read-only"):
        model(inputs()).detach().cpu().numpy()[0] = 0


@pytest.mark.ranks(2)
def test_each_token_has_its_own_dropout_and_the_generators_still_agree():
    model, _ = converted(lambda x, w: F.dropout(torch.ones_like(x).repeat(1, 1, 16)))
    masks = torch.cat([model(inputs()).flatten(0, 1) for _ in range(2)])
    assert len(masks.unique(dim=0)) == len(masks)
    assert len(set(everyone().gather(torch.rand(()).item()))) == 1


@pytest.mark.ranks(2)
def test_a_kernel_that_reads_memory_gets_all_tokens():
    model, plain = converted(lambda x, w: x.cumsum(1) if x.data_ptr() else None)
    assert_close(model(inputs()), plain(inputs()))


class CumulativeLayerNorm(nn.Module):
    def forward(self, x):
        return x - x.cumsum(1)


@pytest.mark.ranks(2)
def test_a_module_that_is_named_as_a_norm_and_mixes_tokens():
    plain = build(lambda: nn.Sequential(nn.Linear(4, 4), CumulativeLayerNorm()).double())
    model = isoshard.context_parallel(copy.deepcopy(plain))
    assert_close(model(inputs()), plain(inputs()))


@pytest.mark.ranks(2)
def test_one_rank_may_read_an_inference_alone_and_not_a_training_pass(rank):
    model, plain = converted(lambda x, w: x)
    with torch.no_grad():
        output = model(inputs())
    assert rank or output.tolist()[0][0] == pytest.approx(plain(inputs()).tolist()[0][0])
    output = model(inputs())
    with pytest.raises(
        MismatchError, match="Do that on every rank" if rank else "all of them must"
    ):
        model(inputs()) if rank else output.tolist()
