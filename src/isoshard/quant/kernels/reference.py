"""The kernels in plain torch, for every device.

No tensor here has a float8 dtype: torch's casts treat overflow differently by format and version,
and some devices lack them. Nothing reads a value back to the host.

Float matrices are contiguous. Byte matrices have contiguous rows, perhaps with gaps. `fp8` is a key
of `FORMATS`: numbers passed as arguments would not compile to constants. Blocks run along `dim`;
along 1, the last may be short. With `add`, a dequantizer adds that multiple of the values to `out`.
"""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from isoshard.quant.formats import (
    BLOCK,
    EXPONENT,
    FORMATS,
    NAN_CODE,
    NAN_SCALE,
    ROUND_UP,
    Format,
    divide,
    scale_for,
)
from isoshard.runtime.backports import is_compiling

TILE = 8192  # the longest reduction that inductor never splits


def row_amax(x: Tensor) -> Tensor:
    """Each row's largest magnitude in fp32, with NaN counted as Inf."""
    if x.shape[1] == 0:
        return x.new_zeros(x.shape[0], dtype=torch.float32)
    if is_compiling() and x.shape[1] > TILE:
        # Inductor would choose a split for the first shape that it sees, and keep it for all.
        x = _split(x, 1, TILE).abs().amax(2)
    return _amax(x, 1)


def quantize_rows(
    x: Tensor, out: Tensor, fp8: torch.dtype, amax: Tensor | None, power_of_two: bool
) -> Tensor:
    """Scale each row by `amax`, or its own, and round it into `out`. Returns `scale_inv`."""
    scale = scale_for(row_amax(x) if amax is None else amax, fp8, power_of_two)
    x, fmt = x.float(), FORMATS[fp8]
    codes = _round(x, stored(scale).unsqueeze(1), fmt)
    if fmt.has_inf:
        codes += x.isinf()  # it saturated, and Inf's code follows the maximum's
    out.copy_(codes.masked_fill_(x.isnan() if fmt.has_inf else ~(x.abs() < torch.inf), NAN_CODE))
    return divide(1, scale)


def quantize_blocks(x: Tensor, out: Tensor, fp8: torch.dtype, dim: int, ceil: bool) -> Tensor:
    """Scale each block and round it into `out`. Returns the scale bytes."""
    blocks, fmt = _split(x.float(), dim, BLOCK), FORMATS[fp8]
    if dim == 0 and is_compiling():
        # In deterministic mode, a reduction down the columns would get one column at a time.
        candidates = stored(reduce(torch.maximum, blocks.abs().split(1, 1)))
    else:
        candidates = blocks
    amax = _amax(candidates, dim + 1).view(torch.int32).unsqueeze(dim + 1)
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


def transpose(data: Tensor) -> Tensor:
    """The rows come in groups, whose size shows a compiler their alignment."""
    return data.flatten(0, 1).t().contiguous()


def _amax(x: Tensor, dim: int) -> Tensor:
    amax = x.abs().amax(dim).float()
    return torch.where(amax.isnan(), torch.inf, amax)


def stored(values: Tensor) -> Tensor:
    """Make inductor store these, where it would compute them again for each element."""
    return values.as_strided(values.shape, values.stride())


def _round(x: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    """The codes of `x * scale`, to nearest even and saturating. NaN gives any code."""
    dropped = 23 - fmt.mantissa_bits
    lowest = (128 - fmt.bias) << 23  # the smallest normal value, whose spacing subnormals share
    largest = ((127 + fmt.max_exponent) << 23) + (3 << 21)  # the significand is 1.75
    # As integers, magnitudes keep their order, and comparing them needs no test for NaN.
    magnitude = x.abs().mul_(scale).view(torch.int32).clamp_(max=largest)
    exponent = (magnitude & EXPONENT).clamp_(min=lowest)
    # The anchor's last place is worth one FP8 step, so adding it makes the hardware round, and
    # leaves the number of steps in the low byte of the sum. That byte starts at minus the lowest
    # exponent, so adding the exponent completes the code.
    anchor = (exponent + ((dropped << 23) + (-lowest >> dropped & 0xFF))).view(torch.float32)
    steps = anchor.add_(magnitude.view(torch.float32)).view(torch.int32)
    codes = exponent.bitwise_right_shift_(dropped).add_(steps).bitwise_and_(0x7F)
    return codes.to(torch.uint8).add_(x.signbit(), alpha=0x80)


def _widen(data: Tensor, fmt: Format) -> Tensor:
    """The fp32 values of FP8 codes. Unless the passes are fused, a table of all 256 is faster."""
    if is_compiling():
        return _values(data.int(), fmt)
    table = _values(torch.arange(256, dtype=torch.int32, device=data.device), fmt)
    return table.index_select(0, data.int().flatten()).view(data.shape)


def _values(codes: Tensor, fmt: Format) -> Tensor:
    """Move each code's fields to their places in an fp16, and correct for its bias of 15."""
    magnitude = codes & 0x7F
    # The sign is set as a bit, because Triton negates by subtracting from 0, which loses -0.
    bits = (magnitude << (10 - fmt.mantissa_bits)) | ((codes & 0x80) << 8)
    values = bits.short().view(torch.float16).float()
    if not fmt.has_inf:
        values = torch.where(magnitude == NAN_CODE, torch.nan, values)
    return values * 2.0 ** (15 - fmt.bias)


def _write(values: Tensor, out: Tensor, add: float | None) -> None:
    if add is None:
        out.copy_(values)
    else:
        out.add_(values.mul_(add))  # `alpha=` would fuse the two roundings on some devices only


def _split(matrix: Tensor, dim: int, size: int) -> Tensor:
    """Give the blocks a dimension of their own after `dim`, filling a short one with zeros."""
    blocks = (matrix.shape[dim] + size - 1) // size
    if dim == 1 and matrix.shape[1] % size:
        matrix = F.pad(matrix, (0, blocks * size - matrix.shape[1]))
    return matrix.unflatten(dim, (blocks, size))
