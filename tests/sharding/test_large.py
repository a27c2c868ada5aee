"""Building on `meta`, mixed precision and compressed transfers."""

import gc
from functools import partial

import pytest
import torch
from support.models import Block, Stack, Tied, build, data
from support.parity import (
    ADAMW,
    all_transports,
    assert_same_weights,
    backward,
    both_transports,
    sharded,
    train_both,
    whole,
)
from torch import nn

import isoshard
from isoshard import Precision
from isoshard.sharding.module.forms import EditedParameter
from isoshard.transport.collective import CollectiveTransport


class Initialised(Tied):
    def __init__(self):
        super().__init__()
        self.register_buffer("ramp", torch.arange(3.0))

    def reset_parameters(self):
        nn.init.constant_(self.temperature, 0.7)
        nn.init.normal_(self.blocks[1].down.weight, std=0.01)  # reaches into a finished unit
        self.ramp.copy_(torch.arange(3.0))


def on_meta(make):
    with torch.device("meta"):
        return make()


@pytest.mark.ranks(1, 3)
@both_transports
def test_materialized_weights_depend_on_the_seed_alone(transport, rank):
    model = isoshard.shard(on_meta(Initialised), transport=transport, exact=True)
    plain, other = on_meta(Initialised), on_meta(Initialised)
    optimizer = ADAMW(model.parameters())
    with pytest.raises(RuntimeError, match="`temperature` is still on the meta device"):
        model(data(0))
    torch.manual_seed(rank)
    for each, seed in (model, 5), (plain, 5), (other, 6):
        isoshard.materialize(each, seed=seed)
    assert not torch.equal(plain.embed.weight, other.embed.weight)
    assert not torch.equal(plain.blocks[0].up.weight, plain.blocks[1].up.weight)
    assert plain.blocks[1].down.weight.std() < 0.02
    assert model.head.weight is model.embed.weight
    assert model.ramp.tolist() == [0, 1, 2]
    assert optimizer.param_groups[0]["params"][0] is model.temperature
    train_both(model, plain)


@pytest.mark.ranks(2)
def test_materialize_holds_one_module_whole_at_a_time():
    model = isoshard.shard(on_meta(partial(Stack, blocks=4)), transport="p2p")
    counts = []

    def init(module):
        for param in module.parameters(recurse=False):
            nn.init.uniform_(param)
        lent = [x for x in gc.get_objects() if type(x) is EditedParameter]
        counts.append(sum(x.shape == (13, 7) for x in lent))

    gc.collect()
    gc.freeze()
    try:
        isoshard.materialize(model, init=init)
    finally:
        gc.unfreeze()
    assert max(counts) == 1


@pytest.mark.ranks(2)
def test_materialize_keeps_real_weights_and_names_what_it_cannot_fill():
    model, plain = build(Stack), build(Stack)
    model.head = on_meta(partial(nn.Linear, 7, 2))
    isoshard.materialize(isoshard.shard(model))
    assert_same_weights(model.blocks, plain.blocks, exact=True)
    assert whole(model.head.weight).abs().min() > 0
    with pytest.raises(ValueError, match=r"left `temperature` without values.*init="):
        isoshard.materialize(isoshard.shard(on_meta(Tied)))


@pytest.mark.ranks(2)
def test_to_empty_and_reset_parameters_as_under_fsdp(device):
    model, plain = isoshard.shard(on_meta(Stack), exact=True), build(Stack)
    model.to_empty(device=device).load_state_dict(plain.state_dict())
    train_both(model, plain)


def alone(make, **options):
    """The same program on one rank: the reference under `Precision`."""
    mesh = isoshard.mesh(shard=1, tensor=-1)
    return isoshard.shard(build(make), mesh=mesh, exact=True, **options)


def train(model, items=5):
    optimizer = ADAMW(model.parameters())
    for step in range(3):
        with isoshard.microbatches(model, range(items), seed=step) as share:
            for item in share:
                backward(model, item)
        optimizer.step()
        optimizer.zero_grad()
    return [whole(param) for param in model.parameters()]


@pytest.mark.ranks(3)
@both_transports
@pytest.mark.parametrize(
    ("stage", "compute", "reduce"),
    [(3, torch.bfloat16, None), (2, torch.float16, torch.float32), (0, None, torch.bfloat16)],
)
def test_mixed_precision_gives_the_bits_of_one_rank(stage, compute, reduce, transport):
    precision = Precision(compute=compute, reduce=reduce)
    model = sharded(Stack, stage=stage, precision=precision, exact=True, transport=transport)
    found, expected = train(model), train(alone(Stack, precision=precision))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert all(param.dtype == torch.float32 for param in model.parameters())


@pytest.mark.ranks(2)
@both_transports
def test_bf16_compute_equals_a_bf16_model_with_fp32_sums(transport, rank):
    precision = Precision(compute=torch.bfloat16, reduce=torch.float32)
    model = sharded(Stack, precision=precision, transport=transport, reduce="sum")
    backward(model, rank)
    gradients = []
    for item in range(2):
        plain = build(Stack).bfloat16()
        plain(data(item).bfloat16()).backward()
        gradients.append([param.grad.float() for param in plain.parameters()])
    for param, first, second in zip(model.parameters(), *gradients, strict=True):
        assert torch.equal(whole(param.grad), first + second)


class Casting(Stack):
    """Converts a layer as it runs, as the routers of Switch Transformers do."""

    dtype = torch.float32

    def forward(self, x):
        return self.head.to(self.dtype)(self.trunk(x).to(self.dtype)).sum()


@pytest.mark.ranks(2)
def test_a_layer_that_forward_converts():
    wide = Precision(compute=torch.float64)
    model = sharded(Casting, precision=wide)
    with pytest.warns(match="`head.weight` to torch.float32"), pytest.raises(RuntimeError):
        model(data(0))
    model, plain = build(Casting), build(Casting).double()
    isoshard.shard(model, precision={model: wide, model.head: Precision()})
    torch.testing.assert_close(model(data(0)), plain(data(0).double()))
    model, plain = sharded(Casting, precision=wide), build(Casting).double()
    model.dtype = plain.dtype = torch.float64
    torch.testing.assert_close(model(data(0)), plain(data(0).double()))
    assert model.head.weight.dtype == torch.float32


@pytest.mark.ranks(2)
def test_casts_and_overrides():
    model, seen = build(Stack), {}
    half = Precision(compute=torch.bfloat16, output=torch.float64)
    as_is = Precision(compute=torch.float64, cast_inputs=False)
    isoshard.shard(model, precision={model: half, model.blocks[1]: as_is, model.head: as_is})
    for name, module in [("first", model.blocks[0].up), ("second", model.blocks[1].up)]:
        module.register_forward_hook(
            lambda m, x, _, name=name: seen.update({name: (m.weight.dtype, x[0].dtype)})
        )
    assert model(data(0)).dtype == torch.float64
    assert seen == {"first": (torch.bfloat16,) * 2, "second": (torch.float64,) * 2}
    with pytest.raises(RuntimeError, match="dtype"):
        model.head(data(0))
    with pytest.raises(ValueError, match="compute must be one of"):
        Precision(compute=torch.int8)


class Wide(Block):
    def __init__(self):
        super().__init__(hidden=131)
        self.inner = nn.Linear(131, 65)
        self.few_rows = nn.Parameter(torch.randn(2, 65 * 33) / 50)
        self.down = nn.Linear(65, 7)

    def forward(self, x):
        hidden = self.inner(self.up(x).tanh()) + self.few_rows.view(-1, 65).sum(0)
        return x + self.down(hidden.tanh())


WIDE = partial(Stack, blocks=2, block=Wide)


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.ranks(3)
@all_transports
@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_compressed_weights_do_not_depend_on_the_layout(format, transport):
    precision = Precision(gather_format=format)
    model, plain = sharded(WIDE, precision=precision, exact=True, transport=transport), build(WIDE)
    with isoshard.gathered(model):
        block, expected = model.blocks[0], plain.blocks[0]
        assert 0.01 < error(block.inner.weight, expected.inner.weight) < 0.04
        assert 0.01 < error(block.few_rows, expected.few_rows) < 0.04
        assert torch.equal(block.inner.bias, expected.inner.bias)
    assert_same_weights(model, plain, exact=True)
    torch.testing.assert_close(
        train(model), train(alone(WIDE, precision=precision)), rtol=0, atol=0
    )


@pytest.mark.ranks(4)
@both_transports
@pytest.mark.parametrize(("format", "replicate"), [("fp8", 1), ("mxfp8", 2), ("mxfp8", 4)])
def test_compressed_gradients_are_close_and_small_ones_untouched(
    format, replicate, transport, rank
):
    mesh, precision = isoshard.mesh(replicate=replicate), Precision(reduce_format=format)
    model = sharded(WIDE, precision=precision, transport=transport, mesh=mesh, reduce="sum")
    plain = build(WIDE)
    backward(model, rank)
    for item in range(4):
        backward(plain, item)
    block, expected = model.blocks[0], plain.blocks[0]
    assert 0.005 < error(whole(block.inner.weight.grad), expected.inner.weight.grad) < 0.06
    assert 0.005 < error(whole(block.few_rows.grad), expected.few_rows.grad) < 0.06
    torch.testing.assert_close(whole(block.inner.bias.grad), expected.inner.bias.grad)


@pytest.mark.ranks(2)
def test_compression_sends_about_a_quarter_of_the_bytes(monkeypatch):
    sent = []
    for name in "gather", "scatter":

        def counting(self, wholes, *args, original=getattr(CollectiveTransport, name), **kwargs):  # noqa: B008
            sent[-1] += sum(whole.nbytes for whole in wholes)
            return original(self, wholes, *args, **kwargs)

        monkeypatch.setattr(CollectiveTransport, name, counting)
    for format in None, "fp8", "mxfp8":
        precision = Precision(gather_format=format, reduce_format=format)
        make = partial(nn.Linear, 512, 512)
        model = sharded(make, precision=precision, transport="collective")
        sent.append(0)
        model(data(0, (2, 512))).sum().backward()
    assert all(0.25 < nbytes / sent[0] < 0.265 for nbytes in sent[1:])
