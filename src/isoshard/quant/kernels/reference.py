"""The kernels in plain torch, for every device.

No tensor here has a float8 dtype: torch's casts treat overflow differently by format and version,
and some devices lack them. Nothing reads a value back to the host.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from isoshard.quant.formats import BLOCK, EXPONENT, FORMATS, NAN_CODE, NAN_SCALE, ROUND_UP, Format


def row_amax(x: Tensor) -> Tensor:
    if x.shape[1] == 0:
        return x.new_zeros(x.shape[0], dtype=torch.float32)
    return _amax(x, 1)


def quantize_rows(x: Tensor, scale: Tensor, out: Tensor, fp8: torch.dtype) -> None:
    x, fmt = x.float(), FORMATS[fp8]
    codes = _round(x, scale.unsqueeze(1), fmt)
    if fmt.has_inf:
        codes += x.isinf()  # it saturated, and Inf's code follows the maximum's
    out.copy_(codes.masked_fill_(x.isnan() if fmt.has_inf else ~x.isfinite(), NAN_CODE))


def quantize_blocks(x: Tensor, out: Tensor, fp8: torch.dtype, dim: int, ceil: bool) -> Tensor:
    blocks, fmt = _split(x.float(), dim), FORMATS[fp8]
    amax = _amax(blocks, dim + 1).view(torch.int32).unsqueeze(dim + 1)
    scales = (((amax + ROUND_UP if ceil else amax) >> 23) - fmt.max_exponent).clamp_(min=0)
    factors = ((254 - scales) << 23).view(torch.float32)
    if ceil:
        # As in torchao, a block at the lowest scale is left unscaled, and so rounds to zeros.
        factors = torch.where(scales == 0, 1.0, factors)
    poisoned = amax == EXPONENT
    codes = _round(blocks, factors, fmt).masked_fill_(poisoned, NAN_CODE)
    out.copy_(codes.flatten(dim, dim + 1)[:, : x.shape[1]])
    return scales.masked_fill_(poisoned, NAN_SCALE).squeeze(dim + 1).to(torch.uint8)


def dequantize_rows(
    data: Tensor, scale_inv: Tensor, out: Tensor, fp8: torch.dtype, add: float | None
) -> None:
    _write(_widen(data, FORMATS[fp8]).mul_(scale_inv.unsqueeze(1)), out, add)


def dequantize_blocks(
    data: Tensor, scales: Tensor, out: Tensor, fp8: torch.dtype, dim: int, add: float | None
) -> None:
    # The lowest scale, 2**-127, is subnormal in fp32.
    factors = (scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)
    factors = torch.where(scales == NAN_SCALE, torch.nan, factors)
    factors = factors.repeat_interleave(BLOCK, dim)[:, : data.shape[1]]
    _write(_widen(data, FORMATS[fp8]).mul_(factors), out, add)


def _amax(x: Tensor, dim: int) -> Tensor:
    amax = x.abs().amax(dim).float()
    return torch.where(amax.isnan(), torch.inf, amax)


def _round(x: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    """The codes of `x * scale`, to nearest even and saturating. NaN gives any code."""
    dropped = 23 - fmt.mantissa_bits
    lowest = (128 - fmt.bias) << 23  # the smallest normal value, whose spacing subnormals share
    magnitude = x.abs().mul_(scale).clamp_(max=fmt.max)
    exponent = (magnitude.view(torch.int32) & EXPONENT).clamp_(min=lowest)
    # The anchor's last place is worth one FP8 step, so adding it makes the hardware round, and
    # leaves the number of steps in the low byte of the sum. That byte starts at minus the lowest
    # exponent, so adding the exponent completes the code.
    anchor = (exponent + ((dropped << 23) + (-lowest >> dropped & 0xFF))).view(torch.float32)
    steps = magnitude.add_(anchor).view(torch.int32)
    codes = exponent.bitwise_right_shift_(dropped).add_(steps).bitwise_and_(0x7F)
    return codes.to(torch.uint8).add_(x.signbit(), alpha=0x80)


def _widen(data: Tensor, fmt: Format) -> Tensor:
    """The fp32 values of FP8 codes, looked up in a table of all 256."""
    codes = torch.arange(256, dtype=torch.int32, device=data.device)
    magnitude = codes & 0x7F
    exponent = (magnitude >> fmt.mantissa_bits).clamp(min=1)
    steps = magnitude - ((exponent - 1) << fmt.mantissa_bits)
    table = steps * ((exponent + 127 - fmt.bias - fmt.mantissa_bits) << 23).view(torch.float32)
    is_inf = table == 2.0 ** (fmt.max_exponent + 1)  # e4m3 does not reach this
    table = torch.where(is_inf, torch.inf, torch.where(table > fmt.max, torch.nan, table))
    table = torch.where(codes == magnitude, table, -table)
    return table.index_select(0, data.int().flatten()).view(data.shape)


def _write(values: Tensor, out: Tensor, add: float | None) -> None:
    if add is None:
        out.copy_(values)
    else:
        out.add_(values.mul_(add))  # `alpha=` would fuse the two roundings on some devices only


def _split(matrix: Tensor, dim: int) -> Tensor:
    """Give the blocks a dimension of their own after `dim`, filling a short one with zeros."""
    if dim == 1 and matrix.shape[1] % BLOCK:
        matrix = F.pad(matrix, (0, BLOCK - matrix.shape[1] % BLOCK))
    return matrix.unflatten(dim, (matrix.shape[dim] // BLOCK, BLOCK))
