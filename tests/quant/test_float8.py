import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fp8 import (
    DTYPES,
    E4M3,
    E5M2,
    FP8_DTYPES,
    assert_same,
    every_value,
    nearest_codes,
    noise,
)

from isoshard.quant import Float8CurrentScalingQuantizer

pytestmark = pytest.mark.usefixtures("each_backend")
each_format = pytest.mark.parametrize("fp8_dtype", FP8_DTYPES)


def unscaled(x, fp8_dtype):
    return Float8CurrentScalingQuantizer(fp8_dtype)(x, amax=torch.zeros(1))


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_rounds_to_nearest_even_or_stays_non_finite(fp8_dtype, dtype):
    x = every_value(dtype)
    q, finite = unscaled(x, fp8_dtype), x.isfinite()
    assert torch.equal(q.data[finite], nearest_codes(x[finite], fp8_dtype))
    assert (q.data[x.isnan()] == 0x7F).all()
    kept = x[~finite] if fp8_dtype == E5M2 else torch.full_like(x[~finite], torch.nan)
    assert_same(q.dequantize()[~finite], kept)


@each_format
def test_fp32_values_next_to_a_tie_round_once(fp8_dtype):
    ties = every_value(torch.bfloat16).float()
    ties = ties[ties.isfinite() & (ties != 0)].view(torch.int32)
    x = torch.cat([ties - 1, ties + 1]).view(torch.float32)
    assert torch.equal(unscaled(x, fp8_dtype).data, nearest_codes(x, fp8_dtype))


@each_format
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_every_byte_dequantizes(fp8_dtype, dtype):
    data, scale_inv = torch.arange(256).to(torch.uint8), torch.tensor([1.37])
    q = dataclasses.replace(unscaled(noise(1), fp8_dtype), data=data, scale_inv=scale_inv)
    assert_same(q.dequantize(dtype=dtype), (data.view(fp8_dtype).float() * scale_inv).to(dtype))


@each_format
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_scale_is_the_maximum_over_the_largest_magnitude(fp8_dtype, values):
    x = torch.tensor(values)
    amax, scale = np.float32(x.abs().max().item()), np.float32(1)
    if amax:
        with np.errstate(over="ignore"):
            scale = min(np.float32(torch.finfo(fp8_dtype).max) / amax, np.finfo(np.float32).max)
    q = Float8CurrentScalingQuantizer(fp8_dtype)(x)
    assert q.scale_inv.tolist() == [np.float32(1) / scale]
    assert torch.equal(q.data, nearest_codes(x * float(scale), fp8_dtype))


@each_format
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_a_non_finite_value_gives_scale_one_and_survives(fp8_dtype, bad):
    quantizer, x = Float8CurrentScalingQuantizer(fp8_dtype), torch.tensor([3.0, bad, -1e9])
    q = quantizer(x)
    assert q.scale_inv.tolist() == [1.0]
    assert q.dequantize().isfinite().tolist() == [True, False, True]
    assert q.dequantize()[[0, 2]].tolist() == [3.0, -torch.finfo(fp8_dtype).max]
    assert quantizer.amax(x).tolist() == [torch.inf]


@pytest.mark.parametrize(
    ("options", "amax", "scale_inv"),
    [
        ({}, 0.0, 1.0),
        ({"force_pow_2_scales": True}, 3.0, 1 / 128),
        ({"force_pow_2_scales": True}, 3.5, 1 / 128),
        ({"force_pow_2_scales": True}, 3.6, 1 / 64),
        ({"force_pow_2_scales": True}, 1e-40, 2.0**-127),
        ({"amax_epsilon": 7.0}, 0.0, 1 / 64),
        ({"amax_epsilon": 7.0}, 14.0, 1 / 32),
        ({"amax_epsilon": 7.0}, torch.nan, 1.0),
    ],
)
def test_scale_options(options, amax, scale_inv):
    q = Float8CurrentScalingQuantizer(E4M3, **options)(torch.tensor([0.0, -amax]))
    assert q.scale_inv.tolist() == [scale_inv]


def test_shards_that_agree_on_amax_give_the_bytes_of_the_whole():
    quantizer, x = Float8CurrentScalingQuantizer(amax_epsilon=1e-3), noise(7, 9)
    shards = x.split([5, 0, 2])
    amax = torch.cat([quantizer.amax(shard) for shard in shards]).max()
    parts, whole = [quantizer(shard, amax=amax) for shard in shards], quantizer(x)
    joined = dataclasses.replace(parts[1], data=torch.cat([part.data for part in parts]))
    assert torch.equal(joined.data, whole.data)
    assert_same(joined.dequantize(), whole.dequantize())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5,), (2, 3, 4)])
def test_any_shape_and_layout_is_kept_with_its_dtype(dtype, shape):
    x = noise(*shape, 2, dtype=dtype)[..., 0].requires_grad_()
    q = Float8CurrentScalingQuantizer("e4m3")(x)
    assert (q.shape, q.data.dtype, q.fp8_dtype) == (shape, torch.uint8, E4M3)
    torch.testing.assert_close(q.dequantize(), x.detach(), rtol=0.07, atol=1e-4)


def test_device_says_where_the_result_lives():
    q = Float8CurrentScalingQuantizer(E4M3, "meta")(noise(3))
    assert q.data.is_meta and q.scale_inv.is_meta and q.dequantize().is_meta


def test_bad_arguments_are_named():
    quantizer = Float8CurrentScalingQuantizer()
    q = quantizer(noise(3))
    for error, message, call in [
        (ValueError, "fp8_dtype must be", lambda: Float8CurrentScalingQuantizer(torch.int8)),
        (ValueError, "amax_epsilon", lambda: Float8CurrentScalingQuantizer(amax_epsilon=-1)),
        (ValueError, "one element", lambda: quantizer(noise(3), amax=noise(2))),
        (TypeError, "Cast it to float32", lambda: quantizer(torch.arange(3))),
        (TypeError, "to_dense", lambda: quantizer(noise(3).to_sparse())),
        (TypeError, r"dequantize\(\) first", lambda: quantizer(q)),
        (TypeError, "dtype must be float32", lambda: q.dequantize(dtype=torch.int32)),
        (ValueError, "scale_inv must be", lambda: dataclasses.replace(q, scale_inv=noise(2))),
    ]:
        with pytest.raises(error, match=message):
            call()
