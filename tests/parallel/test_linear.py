import copy
import itertools
from functools import partial

import pytest
import torch
from support.fp8 import E4M3
from support.models import build, data
from support.parallel import everyone
from torch import nn
from torch.nn import functional as F

import isoshard
from isoshard import quant
from isoshard.nn import BasicLinear
from isoshard.parallel import collectives, linear, products
from isoshard.quant import Float8CurrentScalingQuantizer, MXFP8Quantizer
from isoshard.runtime import internals, marks
from isoshard.transport import Handle

MODES = list(itertools.product(["column", "row"], [False, True]))
RECIPES = [
    {
        "input_quantizer": kind("e4m3"),
        "weight_quantizer": kind("e4m3"),
        "grad_output_quantizer": kind("e5m2"),
    }
    for kind in (Float8CurrentScalingQuantizer, MXFP8Quantizer)
]


def run(layer, x, gradient):
    x = x.clone().requires_grad_()
    output = layer(x)
    output.backward(gradient)
    return [output, x.grad, *(marks.local(param.grad) for param in layer.parameters())]


def assert_same_product(actual, expected):
    """FP8 matrix units accumulate with fewer bits than fp32 has."""
    tolerance = {} if actual.is_cpu else {"rtol": 0, "atol": 2e-3 * expected.abs().max().item()}
    torch.testing.assert_close(actual, expected, **tolerance)


def beside(dense, x, gradient, mode, sequence, **options):
    """What the parallel layer gives, and this rank's part of what the dense one does."""
    group, column = everyone(), mode == "column"
    options |= {"tensor_parallel_mode": mode, "sequence_parallel": sequence}
    layer = BasicLinear(dense.in_features, dense.out_features, bias=True, **options)

    def part(tensor, dim):
        return tensor if dim is None else tensor.tensor_split(group.size, dim)[group.index]

    tokens = 0 if sequence else None
    dims = (-1, tokens, 0, 0) if column else (tokens, -1, 1, None)
    layer.load_state_dict(dense.state_dict())
    dense.zero_grad()
    expected = map(part, run(dense, x, gradient), dims)
    return zip(run(layer, part(x, dims[1]), part(gradient, dims[0])), expected, strict=True)


@pytest.mark.ranks(1, 2, 3, 4)
def test_every_mode_equals_dense_math_exactly():
    dense = nn.Linear(11, 14)
    for index, param in enumerate(dense.parameters()):
        param.data = (data(index, param.shape) * 4).round()
    for (mode, sequence), tokens in itertools.product(MODES, [(12,), (7, 2), (1,)]):
        x, gradient = ((data(n, (*tokens, n)) * 4).round() for n in (11, 14))
        for actual, expected in beside(dense, x, gradient, mode, sequence):
            assert torch.equal(actual, expected), (mode, sequence, tokens)


@pytest.mark.ranks(1, 3)
def test_one_seed_gives_slices_of_one_dense_layer():
    dense = build(partial(nn.Linear, 11, 14))
    for mode in None, "column", "row":
        make = partial(BasicLinear, 11, 14, bias=True, tensor_parallel_mode=mode)
        state = isoshard.full_state_dict(copy.deepcopy(build(make)))
        torch.testing.assert_close(state, dense.state_dict(), rtol=0, atol=0, check_device=False)
        filled, reference = make(device="meta"), nn.Linear(11, 14, device="meta")
        isoshard.materialize(filled)
        isoshard.materialize(reference)
        state = isoshard.full_state_dict(filled)
        torch.testing.assert_close(
            state, reference.state_dict(), rtol=0, atol=0, check_device=False
        )


@pytest.mark.ranks(2)
def test_marks_survive_when_torch_replaces_parameters(device):
    layer = BasicLinear(4, 6, tensor_parallel_mode="column", device="meta").to_empty(device=device)
    assert (layer.weight.shape, layer.weight.to_local().shape) == ((6, 4), (3, 4))
    layer.load_state_dict(layer.state_dict(), assign=True)
    assert (layer.weight.shape, layer.weight.to_local().shape) == ((6, 4), (3, 4))
    layer.load_state_dict({"weight": data(0, (6, 4))}, assign=True)
    assert layer.weight.to_local().shape == (3, 4)
    assert torch.equal(layer.weight, data(0, (6, 4)))


@pytest.mark.ranks(2)
def test_backward_keeps_local_tokens_and_overlaps_its_products(monkeypatch):
    layer = BasicLinear(6, 8, tensor_parallel_mode="column", sequence_parallel=True)
    output = layer(torch.ones(5, 6, requires_grad=True))
    assert [tensor.shape for tensor in output.grad_fn.saved_tensors] == [(5, 6), (4, 6)]
    events = []

    def logged(name, start):
        def call(*args):
            events.append(name)
            tensor, handle = start(*args)
            return tensor, Handle(lambda: (events.append("wait"), handle.wait()))

        return call

    for name in "all_gather", "reduce_scatter":
        monkeypatch.setattr(collectives, name, logged(name, getattr(collectives, name)))
    monkeypatch.setattr(linear, "product", lambda *a: events.append("@") or products.product(*a))
    output.sum().backward()
    assert events == ["all_gather", "@", "reduce_scatter", "wait", "@", "wait"]


@pytest.mark.ranks(2)
def test_autocast_frozen_weights_and_edits_in_place(device):
    up = BasicLinear(6, 8, tensor_parallel_mode="column").requires_grad_(False)
    down = BasicLinear(8, 6, bias=True, tensor_parallel_mode="row")
    with torch.autocast(device.type, torch.bfloat16):
        output = down(up(data(0, (2, 3, 6))).relu_()).relu_()
    output.sum().backward()
    assert output.dtype == torch.bfloat16 and down.weight.grad.dtype == torch.float32
    assert up.weight.grad is None
    with pytest.raises(ValueError, match="takes 4 features; got the shape"):
        down(torch.ones(3, 8))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence", [False, True], ids=["whole", "sequence"])
def test_second_derivatives(sequence, rank):
    def penalty(modes, x):
        layer = partial(BasicLinear, bias=True, sequence_parallel=sequence and any(modes))
        up = build(partial(layer, 5, 7, tensor_parallel_mode=modes[0]), seed=1)
        down = build(partial(layer, 7, 3, tensor_parallel_mode=modes[1]), seed=2)
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(down(up(x).tanh()).square().sum(), x, create_graph=True)
        return tuple(map(marks.local, torch.autograd.grad(slope.square().sum(), [x, up.weight])))

    def own(tensor, split=True):
        return tensor.tensor_split(2)[rank] if split else tensor

    x = data(0, (5, 5))
    for_input, for_weight = penalty([None, None], x)
    expected = own(for_input, sequence), own(for_weight)
    torch.testing.assert_close(penalty(["column", "row"], own(x, sequence)), expected)


def test_bad_arguments():
    with pytest.raises(ValueError, match="'column', 'row' or None"):
        BasicLinear(2, 2, tensor_parallel_mode="colwise")
    with pytest.raises(ValueError, match="sequence_parallel needs"):
        BasicLinear(2, 2, sequence_parallel=True)
    with pytest.raises(TypeError, match="weight_quantizer must be"):
        BasicLinear(2, 2, weight_quantizer="fp8")


@pytest.mark.parametrize("recipe", RECIPES, ids=["fp8", "mxfp8"])
def test_quantized_products_multiply_the_rounded_operands(recipe):
    layer, x, gradient = BasicLinear(32, 64, **recipe), data(0, (96, 32)), data(1, (96, 64))
    rows, columns = [], []
    for quantizer, tensor in zip(recipe.values(), (x, layer.weight, gradient), strict=True):
        rows.append(quantizer(tensor).dequantize())
        columns.append(quantizer(tensor.t()).dequantize().t())
    expected = [rows[0] @ rows[1].t(), rows[2] @ columns[1], columns[2].t() @ columns[0]]
    for pair in zip(run(layer, x, gradient), expected, strict=True):
        assert_same_product(*pair)


def test_an_fp8_layer_saves_its_input_as_bytes_and_its_weight_as_it_is():
    layer, saved = BasicLinear(32, 64, **RECIPES[0]), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(data(0, (96, 32)))
    assert [tensor.nbytes for tensor in saved] == [96 * 32, layer.weight.nbytes, 4]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", RECIPES, ids=["fp8", "mxfp8"])
def test_quantized_layers_round_as_one_rank_does_and_gather_fp8(recipe, monkeypatch):
    sent, gather = [], collectives.all_gather
    monkeypatch.setattr(collectives, "all_gather", lambda x, *a: sent.append(x) or gather(x, *a))
    dense = build(partial(BasicLinear, 64, 128, bias=True, **recipe))
    x, gradient = data(0, (64, 64)), data(1, (64, 128))
    for mode, sequence in MODES:
        for actual, expected in beside(dense, x, gradient, mode, sequence, **recipe):
            assert_same_product(actual, expected)
    assert {tensor.dtype for tensor in sent if tensor.numel() > 1} == {torch.uint8}


@pytest.mark.parametrize(
    ("layout", "formats", "scaled_products"),
    [
        ("tensorwise", ("e4m3", "e4m3", "e5m2"), 3),
        ("tensorwise", ("e5m2", "e4m3", "e5m2"), 2),
        ("swizzled", ("e4m3", "e4m3", "e4m3"), 3),
        ("swizzled", ("e4m3", "e4m3", "e5m2"), 1),
        ("plain", ("e5m2", "e4m3", "e4m3"), 1),
    ],
)
def test_a_scaled_product_is_used_where_torch_has_one(
    layout, formats, scaled_products, monkeypatch
):
    """The stand-in has the rules of torch's CUDA kernels, and reads the scales as they do."""
    kind = Float8CurrentScalingQuantizer if layout == "tensorwise" else MXFP8Quantizer
    recipe, calls = dict(zip(RECIPES[0], map(kind, formats), strict=True)), []

    def unpack(codes, scales, swizzle):
        if (swizzle == F.SwizzleType.SWIZZLE_32_4_4) != (layout == "swizzled"):
            raise ValueError("This vendor lays out its scales the other way.")
        assert codes.dtype == E4M3 and scales.is_contiguous()
        scales, (rows, columns) = scales.view(torch.uint8), codes.shape
        if layout == "swizzled":
            order = products.swizzled(torch.arange(1, codes.numel() // 32 + 1).view(rows, -1))
            scales = scales[order > 0][order[order > 0].argsort()].view(rows, columns // 32)
        return codes.float() * (scales.float() - 127).exp2().repeat_interleave(32, 1)

    def check(a, b):
        assert a.is_contiguous() and b.t().is_contiguous() and E4M3 in (a.dtype, b.dtype)
        assert all(size % 16 == 0 for size in b.shape)

    def by_tensor(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
        check(a, b)
        assert not (use_fast_accum and calls)  # gradients are accumulated in full
        assert scale_a.dtype == scale_b.dtype == torch.float32
        calls.append((a.float() * scale_a.item()) @ (b.float() * scale_b.item()))
        return calls[-1].to(out_dtype, copy=True)

    def by_block(a, b, scale_a, kind_a, scale_b, kind_b, *swizzles, output_dtype):
        check(a, b)
        calls.append(unpack(a, scale_a, swizzles[0]) @ unpack(b.t(), scale_b, swizzles[1]).t())
        return calls[-1].to(output_dtype, copy=True)

    layer = BasicLinear(160, 64, bias=True, **recipe)
    x, gradient, results = data(0, (3, 32, 160)), data(1, (3, 32, 64)), []
    monkeypatch.setattr(internals, "scaled_mm", by_tensor)
    monkeypatch.setattr(F, "scaled_mm", by_block)
    for available in False, True:
        monkeypatch.setattr(quant, "is_fp8_matmul_available", lambda device, a=available: a)
        monkeypatch.setattr(quant, "is_mxfp8_matmul_available", lambda device, a=available: a)
        results.append(run(copy.deepcopy(layer), x, gradient))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert len(calls) == scaled_products


def test_torchs_own_scaled_product_takes_our_operands(monkeypatch):
    """The meta device checks the arguments, on any host."""
    monkeypatch.setattr(quant, "is_fp8_matmul_available", lambda device: True)
    quantize = Float8CurrentScalingQuantizer(device="meta")
    tokens, weight = quantize(torch.empty(3, 16, 32)), quantize(torch.empty(64, 32))
    assert products.product(tokens, 1, weight, 1).shape == (48, 64)
    assert products.product(tokens, 0, tokens, 0).shape == (32, 32)


def test_swizzled_scales_match_torchaos():
    from torchao.prototype.mx_formats.utils import to_blocked

    scales = torch.randint(255, (160, 5), dtype=torch.uint8)
    assert torch.equal(products.swizzled(scales), to_blocked(scales))
