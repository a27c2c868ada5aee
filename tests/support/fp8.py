"""Inputs and slow, obvious answers for the FP8 tests."""

import torch

from isoshard.quant.kernels import reference

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8_DTYPES = [E4M3, E5M2]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def every_value(dtype):
    """All 65,536 bit patterns of a 16-bit dtype, in order of magnitude within each sign."""
    return torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)


def noise(*shape, seed=0, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(torch.get_default_device(), dtype)


def nearest_codes(scaled, fp8_dtype):
    """Search the format's values for the nearest one, taking the even code in a tie."""
    grid = torch.arange(128, dtype=torch.uint8, device=scaled.device).view(fp8_dtype).double()
    grid = grid[grid.isfinite()]
    midpoints, magnitude = (grid[1:] + grid[:-1]) / 2, scaled.double().abs().contiguous()
    low = torch.bucketize(magnitude, midpoints)
    high = torch.bucketize(magnitude, midpoints, right=True)
    return (torch.where(low % 2 == 0, low, high) + 128 * scaled.signbit()).to(torch.uint8)


def assert_same(actual, expected):
    """Equal, down to the sign of zero. All NaNs count as one."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    numbers = ~expected.isnan()
    assert torch.equal(actual[numbers].signbit(), expected[numbers].signbit())


def with_gaps(x):
    """Room for the bytes of `x`, laid out as on the wire."""
    return torch.zeros(len(x), x.shape[1] + 5, dtype=torch.uint8, device=x.device)[:, :-5]


def by_rows(backend, x, fp8, add):
    data, out = with_gaps(x), noise(*x.shape, dtype=x.dtype)
    scale_inv = backend.quantize_rows(x, data, fp8, None, False)
    backend.dequantize_rows(data, scale_inv, out, fp8, add)
    return scale_inv, data, out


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
