import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fp8 import DTYPES, FP8_DTYPES, assert_same, every_value, nearest_codes, noise

from isoshard.quant import MXFP8Quantizer, MXFP8Tensor

pytestmark = pytest.mark.usefixtures("each_backend")
each_format = pytest.mark.parametrize("fp8_dtype", FP8_DTYPES)
each_rule = pytest.mark.parametrize("rule", ["ceil", "floor"])


def assert_matches_torchao(x, fp8_dtype, rule):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    mode = ScaleCalculationMode.RCEIL if rule == "ceil" else ScaleCalculationMode.FLOOR
    q = MXFP8Quantizer(fp8_dtype, scale_rounding=rule)(x)
    x = x.float() if x.dtype == torch.float16 else x
    for data, scales, source in [
        (q.rowwise_data, q.rowwise_scale_inv, x),
        (q.columnwise_data.t(), q.columnwise_scale_inv.t(), x.t().contiguous()),
    ]:
        with torch.device("cpu"):  # one oracle for every device
            theirs = to_mx(source.cpu(), fp8_dtype, 32, mode)
        their_scales, their_data = (each.to(x.device) for each in theirs)
        expected = their_data.view(torch.uint8)
        if rule == "floor":  # torchao divides by 2**-126 where its scale byte says 2**-127
            lowest = (scales == 0).repeat_interleave(32, dim=1)
            expected = torch.where(lowest, nearest_codes(source * 2.0**127, fp8_dtype), expected)
        assert torch.equal(scales, their_scales.view(torch.uint8))
        assert torch.equal(data, expected)


@each_format
@each_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_value_matches_torchao(fp8_dtype, rule, dtype):
    # Blocks of neighbours along the rows, and of values up to 2**62 apart down the columns.
    assert_matches_torchao(every_value(dtype).nan_to_num(0, 0, 0).view(256, 256), fp8_dtype, rule)


@each_format
@each_rule
def test_every_finite_bf16_value_as_the_largest_of_a_block_matches_torchao(fp8_dtype, rule):
    largest = every_value(torch.bfloat16)[: 2**15].nan_to_num(0, 0, 0)
    x = largest[:, None] * (-0.7) ** torch.arange(32)
    assert_matches_torchao(x.bfloat16(), fp8_dtype, rule)


@each_format
@each_rule
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32), centre=st.integers(-140, 100), spread=st.integers(0, 6))
def test_fp32_matches_torchao(fp8_dtype, rule, seed, centre, spread):
    exponents = centre + spread * noise(64, 96, seed=seed + 1).clamp(-4, 4)
    x = noise(64, 96, seed=seed) * exponents.exp2()
    # torchao's fp32 log2 misses that these just exceed a scale's range. The next test has them.
    just_over = (x.frexp().mantissa.abs() - 0.875).abs() < 1e-4
    assert_matches_torchao(x.masked_fill(just_over, 0), fp8_dtype, rule)


@each_format
def test_ceil_takes_the_smallest_scale_at_which_nothing_saturates(fp8_dtype):
    # torchao is no oracle here: its fp32 log2 rounds these neighbours together.
    exponents = torch.arange(-112, 112)
    fits = (torch.finfo(fp8_dtype).max * 2.0 ** exponents.double()).float()
    too_large = torch.nextafter(fits, torch.tensor(math.inf))
    x = torch.stack([fits, too_large], dim=1).repeat_interleave(32, dim=1)
    scales = MXFP8Quantizer(fp8_dtype)(x).rowwise_scale_inv
    assert scales.tolist() == [[e + 127, e + 128] for e in exponents.tolist()]


@each_format
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_byte_under_every_scale_dequantizes_as_in_torchao(fp8_dtype, dtype):
    from torchao.prototype.mx_formats.mx_tensor import to_dtype

    data = torch.arange(256).to(torch.uint8).repeat(256, 1)
    scales = data.t()[:, :8].contiguous()
    expected = to_dtype(data.view(fp8_dtype), scales, fp8_dtype, 32, torch.float32).to(dtype)
    quantizer = MXFP8Quantizer(fp8_dtype)
    assert_same(MXFP8Tensor(data, scales, None, None, quantizer, dtype).dequantize(), expected)
    by_column = MXFP8Tensor(None, None, data.t(), scales.t(), quantizer, torch.float32)
    assert_same(by_column.dequantize(dtype=dtype), expected.t())


@each_format
@each_rule
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_a_non_finite_value_turns_its_block_alone_into_nan(fp8_dtype, rule, bad):
    x = torch.zeros(64, 64)
    x[3, 40] = bad
    q = MXFP8Quantizer(fp8_dtype, scale_rounding=rule)(x)
    for data, scales, block, index in [
        (q.rowwise_data, q.rowwise_scale_inv, (3, slice(32, 64)), (3, 1)),
        (q.columnwise_data, q.columnwise_scale_inv, (slice(0, 32), 40), (0, 40)),
    ]:
        assert (data[block] == 0x7F).all() and data.count_nonzero() == 32
        assert scales[index] == 0xFF and scales.count_nonzero() == 1  # zero blocks have byte 0
    assert torch.equal(q.dequantize().isnan(), q.rowwise_data == 0x7F)


@pytest.mark.parametrize("shape", [(2, 16, 96), (0, 32), (32, 0)])
def test_leading_dimensions_merge_and_scales_are_unpadded(shape):
    x = noise(*shape[::-1], dtype=torch.bfloat16).transpose(0, -1).requires_grad_()
    q, flat = MXFP8Quantizer()(x), MXFP8Quantizer()(x.flatten(0, -2))
    m, k = flat.shape
    assert q.rowwise_scale_inv.shape == (m, k // 32)
    assert q.columnwise_scale_inv.shape == (m // 32, k)
    assert torch.equal(q.columnwise_data, flat.columnwise_data.view(shape))
    torch.testing.assert_close(q.dequantize(), x.detach(), rtol=0.07, atol=1e-4)


def test_either_direction_can_be_left_out():
    x = noise(32, 64)
    both = MXFP8Quantizer()(x)
    rows, columns = MXFP8Quantizer(columnwise=False)(x), MXFP8Quantizer(rowwise=False)(x)
    assert rows.columnwise_data is rows.columnwise_scale_inv is None
    assert columns.rowwise_data is columns.rowwise_scale_inv is None
    assert_same(rows.dequantize(), both.dequantize())
    assert_same(columns.dequantize(), MXFP8Quantizer()(x.t()).dequantize().t())


@pytest.mark.parametrize("shape", [(), (1024,), (16, 32), (32, 48), (3, 16, 32)])
def test_shapes_with_partial_blocks_are_refused(shape):
    assert not MXFP8Quantizer().is_quantizable(torch.empty(shape))
    with pytest.raises(ValueError, match="multiples of 32"):
        MXFP8Quantizer()(torch.empty(shape))


def test_bad_arguments_are_named():
    q = MXFP8Quantizer(columnwise=False)(noise(32, 64))
    for message, call in [
        ("or both", lambda: MXFP8Quantizer(rowwise=False, columnwise=False)),
        ("'ceil' or 'floor'", lambda: MXFP8Quantizer(scale_rounding="even")),
        ("needs data and scales", lambda: dataclasses.replace(q, rowwise_data=None)),
        ("or neither", lambda: dataclasses.replace(q, columnwise_data=q.rowwise_data)),
        ("does not divide", lambda: dataclasses.replace(q, rowwise_data=q.rowwise_data[:5])),
        (r"\(32, 2\)", lambda: dataclasses.replace(q, rowwise_scale_inv=q.rowwise_scale_inv[:1])),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
