import functools
import os
import subprocess
import sys

import pytest
import torch
import torch._inductor.config
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fp8 import DTYPES, E4M3, E5M2, FP8_DTYPES, assert_same, every_value, noise
from torch._subclasses import FakeTensorMode

from isoshard.quant import Float8CurrentScalingQuantizer, MXFP8Quantizer, kernels
from isoshard.quant.formats import scale_for
from isoshard.quant.kernels import compiled, cpu, reference


def with_gaps(x):
    """Room for the bytes of `x`, laid out as on the wire."""
    return torch.zeros(len(x), x.shape[1] + 5, dtype=torch.uint8)[:, :-5]


def by_rows(backend, x, fp8, add):
    amax, data, out = backend.row_amax(x), with_gaps(x), noise(*x.shape, dtype=x.dtype)
    scale = scale_for(amax, fp8)
    backend.quantize_rows(x, scale, data, fp8)
    backend.dequantize_rows(data, scale.reciprocal(), out, fp8, add)
    return amax, data, out


def by_blocks(backend, x, fp8, add, dim, ceil):
    data, out = with_gaps(x), noise(*x.shape, dtype=x.dtype)
    scales = backend.quantize_blocks(x, data, fp8, dim, ceil)
    backend.dequantize_blocks(data, scales, out, fp8, dim, add)
    return scales, data, out


def into_columns(backend, x, fp8):
    data = torch.empty_like(x, dtype=torch.uint8)
    return backend.quantize_blocks(x, data, fp8, 0, False), data


def assert_equals_reference(backend, run, *args):
    for actual, expected in zip(run(backend, *args), run(reference, *args), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    width=st.integers(1, 200),
    fp8=st.sampled_from(FP8_DTYPES),
    add=st.none() | st.floats(-3, 3),
    ceil=st.booleans(),
)
def test_numba_equals_the_reference_on_any_bits(dtype, seed, width, fp8, add, ceil):
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(256, (32, width * dtype.itemsize), generator=generator, dtype=torch.uint8)
    x = torch.cat([bits.view(dtype), noise(32, width, seed=seed, dtype=dtype)])
    assert_equals_reference(cpu, by_rows, x, fp8, add)
    for dim in (0, 1):
        assert_equals_reference(cpu, by_blocks, x, fp8, add, dim, ceil)


@pytest.fixture
def strict_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, fullgraph=True))
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):  # skips a slow self-test
        yield


# Each kernel takes seconds to compile, so these cases share out the branches.
@pytest.mark.filterwarnings("error:torch.compile failed")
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


def test_without_a_compiler_the_reference_runs_after_one_warning(monkeypatch):
    def broken(*args):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: broken)
    row_amax, x = compiled._on_first_call(reference.row_amax), torch.tensor([[1.0, -2.0]])
    with pytest.warns(UserWarning, match="failed on row_amax.*no compiler") as caught:
        assert [row_amax(x).item(), row_amax(x).item()] == [2.0, 2.0]
    assert len(caught) == 1


def test_real_cpu_tensors_alone_go_to_numba():
    real = torch.ones(2)
    assert kernels.kernels_for(real) is cpu
    assert kernels.kernels_for(real.to("meta")) is reference
    assert kernels.kernels_for(real, FakeTensorMode().from_tensor(real)) is reference


@pytest.mark.parametrize("quantizer", [Float8CurrentScalingQuantizer(), MXFP8Quantizer()])
def test_quantizers_trace_into_the_callers_graph_without_a_host_sync(quantizer):
    def round_trip(x):
        return quantizer(x).dequantize()

    x = noise(32, 64)
    assert_same(torch.compile(round_trip, backend="eager", fullgraph=True)(x), round_trip(x))
    with FakeTensorMode() as mode:
        assert round_trip(mode.from_tensor(x)).shape == x.shape


def test_the_default_dtype_and_device_do_not_leak_in():
    x = noise(32, 64)
    quantizers = Float8CurrentScalingQuantizer(), MXFP8Quantizer()
    expected = [quantizer(x).dequantize() for quantizer in quantizers]
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            actual = [quantizer(x).dequantize() for quantizer in quantizers]
            assert_equals_reference(cpu, lambda backend: [backend.row_amax(x)])
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(torch.equal, actual, expected))


def test_numba_is_optional(monkeypatch):
    choose = kernels._cpu_kernels.__wrapped__
    monkeypatch.setitem(sys.modules, "isoshard.quant.kernels.cpu", None)
    with pytest.warns(UserWarning, match="numba is installed but does not load"):
        assert choose() is reference
    monkeypatch.setitem(sys.modules, "numba", None)
    assert choose() is reference


def test_a_new_process_loads_numba_late_from_disk_and_without_threads():
    cpu.row_amax(noise(2, 2))
    program = """
import sys, torch
from isoshard.quant import Float8CurrentScalingQuantizer
assert "numba" not in sys.modules
Float8CurrentScalingQuantizer().amax(torch.ones(2))
import numba
try:
    sys.exit(f"started {numba.threading_layer()}")
except ValueError:
    pass
"""
    env = {**os.environ, "NUMBA_DEBUG_CACHE": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "data loaded" in done.stdout and "data saved" not in done.stdout


def test_large_inputs_and_outputs_stay_ordinary_tensors():
    x = torch.ones(2048, 1024)  # several huge pages
    q = MXFP8Quantizer(columnwise=False)(x)
    out = q.dequantize()
    assert torch.equal(out, x)
    resizable = [tensor.untyped_storage().resizable() for tensor in (x, q.rowwise_data, out)]
    assert resizable == [True] * 3
