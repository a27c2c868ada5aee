"""`Precision(matmul_format="fp8")`, beside one process that rounds with torch's own casts.

It has the bits of the emulation, so most tests stay on CPU: matrix units add in their own way.
"""

import copy
import gc
import weakref
from functools import partial

import peft
import pytest
import torch
import transformers
from support.fp8 import E4M3, E5M2
from support.models import build, data
from support.parity import all_transports, both_transports, train_both, whole
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard import Precision, quant
from isoshard.runtime import internals
from isoshard.sharding.module import fp8
from isoshard.transport.collective import CollectiveTransport

FP8 = partial(Precision, matmul_format="fp8", matmul_min_features=16)
WIDTH, HIDDEN, VOCABULARY = 16, 32, 48


def rounded(x, dtype):
    x, limit = x.detach().float(), torch.tensor(torch.finfo(dtype).max)
    scale = limit / x.abs().max()
    return (x * scale).clamp(-limit, limit).to(dtype).float() * scale.reciprocal()


class RoundedProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.operands = rounded(x, E4M3), rounded(weight, E4M3)
        return F.linear(*ctx.operands).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (x, weight), upstream = ctx.operands, rounded(gradient, E5M2)
        return (upstream @ weight).to(gradient.dtype), (upstream.t() @ x).to(gradient.dtype)


class RoundedLinear(nn.Linear):
    def forward(self, x):
        y = RoundedProducts.apply(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


class Block(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.up, self.down = linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH, bias=False)
        self.gate = nn.Linear(WIDTH, 1)  # too small for FP8

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) * self.gate(x)


class Model(nn.Module):
    def __init__(self, linear=nn.Linear, block=Block, call=lambda block, x: block(x)):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(block(linear) for _ in range(3))
        self.head, self.call = nn.Linear(WIDTH, VOCABULARY), call

    def forward(self, noise):
        x = self.embed((noise.abs() * 5).long() % VOCABULARY)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x).square().mean()


def pair(make=Model, **options):
    options = {"exact": True, "bucket_bytes": 0, "precision": FP8()} | options
    return isoshard.shard(build(make), **options), build(partial(make, RoundedLinear))


@pytest.fixture
def decoded(monkeypatch):
    """The shapes of the weights that were given ordinary values."""
    shapes, make = [], fp8.Float8Tensor
    monkeypatch.setattr(fp8, "Float8Tensor", lambda *a: shapes.append(a[0].shape) or make(*a))
    return shapes


@pytest.mark.ranks(1, 3, device="cpu")
@all_transports
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_any_layout_has_the_bits_of_one_process(transport, stage, decoded):
    train_both(*pair(transport=transport, stage=stage))
    assert not decoded


@pytest.mark.ranks(3)
@pytest.mark.parametrize("offload", [False, True])
def test_on_any_device_shards_have_the_bits_of_replicas(offload):
    replicated, plain = pair(stage=0, transport="collective")
    model, _ = pair(transport="collective", offload=offload)
    for each in model, replicated, plain:
        with isoshard.microbatches(each, range(4)) as share:
            for item in share:
                each(data(item)).backward()
    for params in zip(model.parameters(), replicated.parameters(), plain.parameters(), strict=True):
        actual, same, close = (whole(param.grad).cpu() for param in params)
        assert torch.equal(actual, same) and (actual - close).norm() < 0.1 * close.norm()


@pytest.mark.ranks(2, device="cpu")
def test_blocks_compile_to_one_graph(decoded):
    torch.compiler.reset()
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model, plain = pair(transport="collective")
    for block in model.blocks:
        block.compile(backend=record, fullgraph=True)
    train_both(model, plain)
    assert len(graphs) == 1 and not decoded


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.flatten(0, 1).t() @ x.flatten(0, 1)


class Reading(Block):
    """The reference must read the values that the bytes stand for."""

    def forward(self, x):
        up, down = self.up.weight, self.down.weight
        if isinstance(self.up, RoundedLinear):
            up, down = (rounded(w, E4M3) + (w - w.detach()) for w in (up, down))
        x = x.to(up.dtype) + up[0] * torch.cat([up.t(), down]).norm() / 9
        return super().forward(x) + Stashing.apply(x, up) @ down.t()


def checkpointed(reentrant):
    return partial(Model, call=partial(checkpoint, use_reentrant=reentrant))


def tied(linear=nn.Linear):
    """Two blocks share a layer's weight, and the embedding shares another's."""
    model = Model(linear)
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.blocks[1].extra = nn.Linear(WIDTH, VOCABULARY)
    model.blocks[1].extra.weight = model.embed.weight
    return model


def frozen(linear=nn.Linear):
    model = Model(linear)
    for part in model.embed, model.blocks[0].up, model.blocks[2].down:
        part.requires_grad_(False)
    return model


@pytest.mark.ranks(3, device="cpu")
@both_transports
@pytest.mark.parametrize("make", [checkpointed(False), checkpointed(True), tied, frozen])
def test_checkpointed_tied_and_frozen_layers(transport, make, decoded):
    train_both(*pair(make, transport=transport))
    assert not decoded


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize(("stage", "compiled"), [(2, False), (3, False), (3, True)])
def test_code_that_reads_a_weight_gets_its_rounded_values(stage, compiled):
    model, plain = pair(partial(Model, block=Reading), transport="collective", stage=stage)
    torch.compiler.reset()
    for block in model.blocks if compiled else ():
        block.compile(backend="aot_eager")
    train_both(model, plain, steps=1, exact=False)


@pytest.mark.ranks(4, device="cpu")
def test_a_copy_of_a_model_with_replicas_and_merged_buckets():
    options = {"exact": True, "precision": FP8(), "transport": "collective", "replicate": 2}
    model = isoshard.parallelize(build(Model), **options)
    train_both(copy.deepcopy(model), build(partial(Model, RoundedLinear)), items=6)


@pytest.mark.ranks(2, device="cpu")
def test_a_step_gathers_one_byte_an_element_and_its_scales_once(monkeypatch):
    sent, gather = [], CollectiveTransport.gather

    def recorded(self, wholes, parts):
        sent.extend((whole.dtype, whole.numel()) for whole in wholes)
        return gather(self, wholes, parts)

    monkeypatch.setattr(CollectiveTransport, "gather", recorded)
    model, _ = pair(transport="collective", precision=FP8(compute=torch.bfloat16))
    for _ in range(2):
        sent.clear()
        with isoshard.microbatches(model, range(4)) as share:
            for item in share:
                model(data(item)).backward()
        assert [size for dtype, size in sent if dtype == torch.float32] == [2 * 6]
        sizes = {size for dtype, size in sent if dtype == torch.uint8}
        assert sizes == {WIDTH * HIDDEN}


@pytest.mark.ranks(2, device="cpu")
def test_a_pass_on_one_rank_alone_does_not_ask_for_the_scales(rank):
    model, plain = pair(transport="collective", reduce="sum")
    local = isoshard.shard(build(Model), stage=0, transport="collective")
    loss = model(data(0))
    if rank == 0:
        local(data(0))
    loss.backward()
    plain(data(0)).backward()
    assert torch.equal(model.embed.weight.grad.full_tensor(), 2 * plain.embed.weight.grad)


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
def test_the_scaled_product_takes_any_shape_and_keeps_no_weight(backend, monkeypatch):
    """torch's kernel runs on CPU too. On fake tensors it has the rules of CUDA's."""
    calls, kernel = [], internals.scaled_mm

    def checked(a, b, *scales, use_fast_accum, **options):
        calls.append((a.dtype, b.dtype, use_fast_accum))
        if backend is None:
            with torch._subclasses.FakeTensorMode():
                fakes = [
                    torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda")
                    for t in (a, b, *scales)
                ]
                kernel(*fakes, use_fast_accum=use_fast_accum, **options)
        return kernel(a, b, *scales, use_fast_accum=use_fast_accum, **options)

    monkeypatch.setattr(quant, "is_fp8_matmul_available", lambda device: True)
    monkeypatch.setattr(internals, "scaled_mm", checked)
    torch.compiler.reset()
    model, plain = pair(transport="collective", reduce="sum")
    for block in model.blocks if backend else ():
        block.compile(backend=backend, fullgraph=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        loss = model(data(0, (5, 7)))
    loss.backward()
    plain(data(0, (5, 7))).backward()
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(param.grad.full_tensor(), 2 * expected.grad)
    assert set(calls) == {(E4M3, E4M3, True), (E5M2, E4M3, False)}
    shapes = {tuple(each.shape) for each in kept if each.dtype.itemsize == 1}
    assert shapes and all(max(shape) >= 35 for shape in shapes), shapes  # those of tokens


@pytest.mark.ranks(2, device="cpu")
def test_a_forward_pass_frees_the_bytes_and_a_deleted_model_its_shards():
    model, _ = pair(transport="collective")
    seen = []
    model.blocks[0].up.register_forward_hook(
        lambda layer, *_: seen.append(layer.weight.codes.untyped_storage())
    )
    loss = model(data(0))
    assert seen[0].nbytes() == 0
    loss.backward()
    shard = weakref.ref(model.blocks[0].up.weight.to_local().untyped_storage())
    gc.disable()
    try:
        del model, loss
        assert shard() is None
    finally:
        gc.enable()


@pytest.mark.ranks(2, device="cpu")
def test_gathered_weights_are_rounded_and_can_be_differentiated():
    model, plain = pair(checkpointed(False), transport="collective")
    weight = plain.blocks[1].up.weight
    with isoshard.gathered(model):
        assert torch.equal(model.blocks[1].up.weight, rounded(weight, E4M3))
        actual = torch.autograd.grad(model(data(0)), model.blocks[1].up.weight)
        assert torch.equal(actual[0], torch.autograd.grad(plain(data(0)), weight)[0])
        assert torch.equal(isoshard.full_state_dict(model)["blocks.1.up.weight"], weight)
    with isoshard.gathered(model, write=True), torch.no_grad():
        model.blocks[1].up.weight.mul_(8)
        weight.mul_(8)
    assert model(data(0)) == plain(data(0))


@pytest.mark.ranks(1, device="cpu")
def test_autocast_overflows_and_no_tokens():
    layer = isoshard.shard(build(partial(nn.Linear, WIDTH, HIDDEN)), precision=FP8())
    plain, x = build(partial(RoundedLinear, WIDTH, HIDDEN, bias=False)), data(0, (3, WIDTH))
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer(x)
    assert torch.equal(actual, plain(x.bfloat16()) + layer.bias.full_tensor().bfloat16())
    layer(x[:0]).sum().backward()
    assert not layer.weight.grad.any()
    layer(x).mul(torch.inf).sum().backward()
    assert not layer.weight.grad.isfinite().any()


@pytest.mark.ranks(1, device="cpu")
def test_writes_and_second_derivatives_are_refused():
    model, _ = pair()
    with pytest.raises(RuntimeError, match="no second derivative"):
        model(data(0)).backward(create_graph=True)
    model.blocks[0].up.register_forward_pre_hook(
        lambda up, _: up.weight.data.mul_(2) is None or None
    )
    with pytest.raises(RuntimeError, match=r"blocks.0.up.weight"):
        model(data(0))


def llama(**changes):
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "vocab_size": VOCABULARY}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=2, **sizes, **changes
    )
    return transformers.LlamaForCausalLM(config)


def rounding(model):
    for layer in model.modules():
        if type(layer) is nn.Linear and {*layer.weight.shape} <= {WIDTH, HIDDEN}:
            layer.__class__ = RoundedLinear
    return model


def tokens(item):
    return (data(item).abs() * 9).long() % VOCABULARY


@pytest.mark.ranks(3, device="cpu")
def test_lora_trains_and_generates(decoded):
    def make():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(llama(tie_word_embeddings=True), config)

    model = isoshard.shard(build(make), exact=True, precision=FP8(), transport="p2p")
    plain = rounding(build(make))
    train_both(model, plain, lambda m, item: m(tokens(item), labels=tokens(item)).loss.backward())
    actual, expected = (each.generate(tokens(0), max_new_tokens=3) for each in (model, plain))
    assert torch.equal(actual, expected) and not decoded


@pytest.mark.ranks(4, device="cpu")
def test_a_pipeline_has_the_bits_of_one_process():
    def loss(model, item):
        return model(tokens(item), labels=tokens(item), use_cache=False).loss

    options = {"pipeline": 2, "exact": True, "precision": FP8(), "transport": "collective"}
    model, plain = isoshard.parallelize(build(llama), **options), rounding(build(llama))
    losses = isoshard.forward_backward(model, range(4), loss)
    expected = [loss(plain, item) for item in range(4)]
    for each in expected:
        each.backward()
    assert losses == expected
    for param, reference in zip(model.parameters(), plain.parameters(), strict=True):
        if isinstance(param, DTensor):  # the others are the other stage's
            assert torch.equal(param.grad.full_tensor(), reference.grad)


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("axis", ["tensor", "context"])
@pytest.mark.parametrize("size", [1, 2])
def test_layouts_that_divide_an_operand_are_refused(axis, size):
    model, mesh = build(llama), isoshard.mesh(**{axis: size})
    getattr(isoshard, f"{axis}_parallel")(model, mesh=mesh, slices=2)
    with pytest.raises(ValueError, match=f"q_proj.weight` in FP8: {axis} parallelism"):
        isoshard.shard(model, precision=FP8())
    if size > 1:
        with pytest.raises(ValueError, match=f"{axis} parallelism divides"):
            isoshard.shard(model.model.layers[0], mesh=mesh, precision=FP8())


@pytest.mark.ranks(2, device="cpu")
def test_dispatched_experts_are_refused_if_they_are_linear_layers():
    def make():
        sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "vocab_size": VOCABULARY}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(num_hidden_layers=1, **heads, **sizes)
        return transformers.MixtralForCausalLM(config)

    listed = build(Model)
    with pytest.raises(ValueError, match=r"0.up.weight` in FP8: expert parallelism"):
        isoshard.parallelize(listed, experts=listed.blocks, precision=FP8())
    # Fused experts are no linear layers, so only attention is in FP8.
    model = isoshard.parallelize(build(make), experts=True, exact=True, precision=FP8())
    plain = rounding(build(make))
    train_both(
        model,
        plain,
        lambda m, i: m(tokens(i), labels=tokens(i)).loss.backward(),
        steps=1,
        exact=False,
    )


@pytest.mark.ranks(1, device="cpu")
def test_a_choice_of_no_layer_is_reported():
    with pytest.warns(UserWarning, match="changes nothing here.* 3,072 features"):
        isoshard.shard(build(Model), precision=Precision(matmul_format="fp8"))
    with pytest.raises(ValueError, match="matmul_format must be one of None, 'fp8'"):
        Precision(matmul_format="mxfp8")
    with pytest.raises(ValueError, match="matmul_min_features must be an integer >= 1"):
        FP8(matmul_min_features=0)


@pytest.mark.ranks(2, device="cpu")
def test_memory_that_a_kernel_asks_for_has_the_values_even_beside_another_units_weight():
    model, plain = pair(transport="collective")
    other, seen = model.blocks[2].gate.weight, []

    def read(layer, _):
        seen.append((layer.weight.stride(), torch.cat([layer.weight, other])))

    model.blocks[0].up.register_forward_pre_hook(read)
    model(data(0))
    expected = torch.cat([rounded(plain.blocks[0].up.weight, E4M3), plain.blocks[2].gate.weight])
    assert seen[0][0] == (WIDTH, 1) and torch.equal(seen[0][1], expected)


@pytest.mark.ranks(2, device="cpu")
def test_a_rank_with_no_passes_still_helps_to_find_the_scales(rank):
    model, plain = pair(transport="p2p", reduce="sum")
    with isoshard.uneven(model):
        for item in range(2 * rank):
            assert model(data(item)) == plain(data(item))
