import pytest
import torch
from support.fp8 import DTYPES, E4M3, assert_same, noise
from torch._subclasses import FakeTensorMode

from isoshard.quant import Float8CurrentScalingQuantizer, MXFP8Quantizer
from isoshard.quant.wire import decode, encode, encoded_width

pytestmark = [
    pytest.mark.usefixtures("each_backend"),
    pytest.mark.parametrize("format", ["fp8", "mxfp8"]),
]


def through_quantizer(row, format):
    """One row's bytes and fp32 values, by way of the public quantizers."""
    row, width = row.float(), len(row)
    if format == "fp8":
        q = Float8CurrentScalingQuantizer(E4M3)(row)
        return torch.cat([q.data, q.scale_inv.view(torch.uint8)]), q.dequantize()
    q = MXFP8Quantizer(E4M3)(torch.nn.functional.pad(row, (0, -width % 32)).expand(32, -1))
    return torch.cat([q.rowwise_data[0, :width], q.rowwise_scale_inv[0]]), q.dequantize()[0, :width]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1), (1, 67), (3, 31), (4, 64), (3, 4133)])
def test_each_row_is_its_own_data_and_then_its_scales(format, dtype, shape):
    rows = (noise(*shape) * 10.0 ** torch.arange(shape[0])[:, None]).to(dtype)
    expected = [through_quantizer(row, format) for row in rows]
    values = torch.stack([row for _, row in expected])

    data = encode(rows, format)
    assert data.shape == (shape[0], encoded_width(shape[1], format))
    assert torch.equal(data, torch.stack([row for row, _ in expected]))

    out = torch.full_like(rows, torch.nan)
    decode(data, format, out=out)
    assert_same(out, values.to(dtype))

    out = noise(*shape, seed=1, dtype=dtype)
    total = (out + values * 0.3).to(dtype)
    decode(data, format, out=out, add=0.3)
    assert_same(out, total)


def test_buffers_may_be_unaligned_parts_of_a_larger_message(format):
    rows = noise(5, 70)[1:]
    message = torch.full((4, encoded_width(70, format) + 3), 7, dtype=torch.uint8)
    part = message[:, 1:-2]
    assert encode(rows, format, out=part) is part
    assert torch.equal(part, encode(rows, format))
    assert (message[:, [0, -2, -1]] == 7).all()
    out, expected = torch.zeros(6, 70), torch.zeros(6, 70)
    decode(part, format, out=out[1:5])
    expected[1:5] = torch.stack([through_quantizer(row, format)[1] for row in rows])
    assert_same(out, expected)


def test_no_rows(format):
    data = encode(torch.empty(0, 70), format)
    assert data.shape == (0, encoded_width(70, format))
    decode(data, format, out=torch.empty(0, 70), add=1.0)


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("add", [None, 0.0, 0.5])
def test_non_finite_values_stay_so_and_in_their_row(format, bad, add):
    rows, out = noise(3, 70), torch.zeros(3, 70)
    rows[1, 69] = bad
    decode(encode(rows, format), format, out=out, add=add)
    assert not out[1, 69].isfinite()
    assert out[[0, 2]].isfinite().all()


def test_parameters_are_read_and_written_and_autograd_notices(format):
    weight = torch.nn.Parameter(noise(2, 64))
    loss = weight.square().sum()
    decode(encode(weight, format), format, out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_nothing_is_read_back_to_the_host(format):
    with FakeTensorMode():
        rows = torch.empty(3, 70, dtype=torch.bfloat16)
        data = encode(rows, format)
        decode(data, format, out=rows, add=0.5)
    assert data.shape == (3, encoded_width(70, format))


def test_buffers_that_do_not_fit_are_refused(format):
    rows = noise(4, 64)
    data = encode(rows, format)
    with pytest.raises(ValueError, match=r"out must be torch\.uint8 of shape \(4, "):
        encode(rows, format, out=data[:3])
    with pytest.raises(ValueError, match=r"data must be torch\.uint8 of shape \(4, "):
        decode(data, format, out=torch.empty(4, 65))
    with pytest.raises(ValueError, match="Each row of data must be contiguous"):
        decode(data.t().contiguous().t(), format, out=rows)
    with pytest.raises(ValueError, match="rows must be a contiguous matrix"):
        encode(rows.t(), format)
    with pytest.raises(TypeError, match="out must be float32"):
        decode(data, format, out=rows.int())
    with pytest.raises(ValueError, match="'fp8' or 'mxfp8'"):
        encode(rows, format.upper())
