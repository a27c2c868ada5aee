"""The kernels that only CPUs have."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fp8 import DTYPES, FP8_DTYPES, assert_equals_reference, by_blocks, by_rows, noise
from torch._subclasses import FakeTensorMode

from isoshard.quant import Float8CurrentScalingQuantizer, MXFP8Quantizer, kernels
from isoshard.quant.kernels import cpu, reference


@pytest.fixture
def device():
    return torch.device("cpu")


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


def test_real_cpu_tensors_alone_go_to_numba():
    real = torch.ones(2)
    assert kernels.kernels_for(real) is cpu
    assert kernels.kernels_for(real.to("meta")) is reference
    assert kernels.kernels_for(real, FakeTensorMode().from_tensor(real)) is reference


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
