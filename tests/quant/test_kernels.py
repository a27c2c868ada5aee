import functools
import re
import warnings

import pytest
import torch
import torch._inductor.config
from support.fp8 import (
    E4M3,
    E5M2,
    assert_equals_reference,
    assert_same,
    by_blocks,
    by_rows,
    every_value,
    into_columns,
    noise,
    with_gaps,
)
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from isoshard.quant import Float8CurrentScalingQuantizer, MXFP8Quantizer
from isoshard.quant.kernels import compiled, reference
from isoshard.quant.kernels.reference import TILE
from isoshard.runtime.compiling import on_first_call


@pytest.fixture
def strict_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, fullgraph=True))
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):  # skips a slow self-test
        yield


# Each kernel takes seconds to compile, so these cases share out the branches.
@pytest.mark.filterwarnings("error:torch.compile failed", "ignore:bf16 and fp16 are mixed")
@pytest.mark.parametrize(
    ("run", "dtype", "width", "args"),
    [
        (by_rows, torch.float32, 253, (E5M2, 0.3)),
        (by_blocks, torch.bfloat16, 253, (E4M3, 0.3, 1, True)),
        (into_columns, torch.float16, 256, (E5M2,)),
    ],
)
def test_compiled_equals_the_reference(strict_compiler, run, dtype, width, args):
    values = every_value(torch.float16 if dtype == torch.float16 else torch.bfloat16)
    x = torch.cat([values.view(256, 256).to(dtype), noise(32, 256, dtype=dtype)])
    assert_equals_reference(compiled, run, x[:, -width:].contiguous(), *args)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equals_reference(compiled, run, noise(64, width + 64, dtype=dtype), *args)


@pytest.mark.filterwarnings("error:torch.compile failed")
def test_a_large_tensors_compiled_kernel_serves_any_length(strict_compiler, monkeypatch):
    monkeypatch.setattr(compiled, "LARGE", TILE)
    assert_quantizes(compiled.quantize_rows, 1, 3 * TILE)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_quantizes(compiled.quantize_rows, 1, 5 * TILE)


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that the kernels are traced to, which then runs eagerly."""
    found, compile = [], torch.compile

    def record(graph, inputs):
        found.append(graph)
        return graph

    def trace(function, *, dynamic, options):
        return compile(function, backend=record, fullgraph=True, dynamic=dynamic)

    monkeypatch.setattr(torch, "compile", trace)
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch.compile failed")
        yield found
    torch.compiler.reset()


def traced(node):
    return node.meta.get("example_value")


def layouts(graph):
    """The known width and row stride of each matrix that a graph takes; None if symbolic."""
    inputs = map(traced, graph.graph.find_nodes(op="placeholder"))
    matrices = [each for each in inputs if isinstance(each, torch.Tensor) and each.ndim == 2]
    return [
        tuple(int(n) if is_concrete_int(n) else None for n in (each.shape[1], each.stride(0)))
        for each in matrices
    ]


def quantized(kernel, x, fp8=E4M3):
    data = with_gaps(x)
    return kernel(x, data, fp8, None, False), data


def assert_quantizes(kernel, *shape):
    x = noise(*shape)
    for pair in zip(quantized(kernel, x), quantized(reference.quantize_rows, x), strict=True):
        assert_same(*pair)


def test_large_matrices_share_a_kernel_for_their_width_up_to_a_limit(graphs, monkeypatch):
    monkeypatch.setattr(compiled, "LARGE", 100)
    monkeypatch.setattr(compiled, "MAX_WIDTHS", 2)
    kernel = compiled._by_width(reference.quantize_rows, fold=True)
    for shape in (3, 48), (7, 48), (1, 2 * TILE), (1, 5 * TILE), (3, 50), (4, 70), (2, 9):
        assert_quantizes(kernel, *shape)
    expected = [[(48, 48), (48, 53)], [(TILE, TILE)] * 2, [(None, None)] * 2]
    assert [sorted(layouts(graph), key=str) for graph in graphs] == expected


@pytest.mark.parametrize("shape", [(1, 3 * TILE), (2, 2 * TILE + 5)])
def test_no_reduction_is_long_enough_for_the_compiler_to_split(graphs, shape):
    x = noise(*shape)
    x[-1, -1] = -9
    assert_same(on_first_call(reference.row_amax)(x), x.abs().amax(1))
    reductions = graphs[0].graph.find_nodes(op="call_method", target="amax")
    assert [int(traced(node.args[0]).shape[-1]) for node in reductions] == [TILE, 3]


@pytest.mark.parametrize("fp8", [E4M3, E5M2])
def test_compiled_code_neither_negates_nor_divides_fp32(graphs, fp8):
    """Triton's negation loses the sign of zero, and its fp32 division is approximate."""

    def round_trip(x, codes, out):
        scale_inv = reference.quantize_rows(x, torch.empty_like(codes), fp8, None, False)
        reference.dequantize_rows(codes, scale_inv, out, fp8, None)
        return out

    x, codes = noise(64, 256), torch.arange(256).to(torch.uint8).repeat(64, 1)
    actual = on_first_call(round_trip)(x, codes, torch.empty_like(x))
    assert_same(actual, round_trip(x, codes, torch.empty_like(x)))
    inexact = [
        traced(node).dtype
        for node in graphs[0].graph.nodes
        if node.op != "placeholder" and re.search("neg|(?<!floor)div|reciprocal", node.name)
    ]
    assert inexact == [torch.float64] * 2


def test_without_a_compiler_the_reference_runs_after_one_warning(monkeypatch):
    def broken(*args):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: broken)
    row_amax, x = on_first_call(reference.row_amax), torch.tensor([[1.0, -2.0]])
    with pytest.warns(UserWarning, match="failed on row_amax.*no compiler") as caught:
        assert [row_amax(x).item(), row_amax(x).item()] == [2.0, 2.0]
    assert len(caught) == 1


@pytest.mark.parametrize("quantizer", [Float8CurrentScalingQuantizer(), MXFP8Quantizer()])
def test_quantizers_trace_into_the_callers_graph_without_a_host_sync(quantizer):
    def round_trip(x):
        return quantizer(x).dequantize()

    x = noise(32, 64)
    assert_same(torch.compile(round_trip, backend="eager", fullgraph=True)(x), round_trip(x))
    with FakeTensorMode() as mode:
        assert round_trip(mode.from_tensor(x)).shape == x.shape
