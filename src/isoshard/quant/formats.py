"""The two FP8 element formats, and the rule that gives a tensor or a row its scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.runtime.backports import is_compiling

BLOCK = 32  # elements that share an MXFP8 scale
NAN_CODE = 0x7F  # NaN in both formats; the only NaN we write, since devices differ on its sign
NAN_SCALE = 0xFF  # NaN in E8M0

# Fields of an fp32 value seen as an int32.
MAGNITUDE = 0x7FFFFFFF
EXPONENT = 0x7F800000  # also the bits of Inf
# Added to a magnitude, this raises its exponent if its significand is above 1.75, which is the
# significand of both formats' largest values.
ROUND_UP = 0x1FFFFF


class Format(NamedTuple):
    mantissa_bits: int
    bias: int
    max: int
    max_exponent: int
    has_inf: bool


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORMATS = {
    E4M3: Format(mantissa_bits=3, bias=7, max=448, max_exponent=8, has_inf=False),
    E5M2: Format(mantissa_bits=2, bias=15, max=57344, max_exponent=15, has_inf=True),
}


def scale_for(amax: Tensor, fp8: torch.dtype, power_of_two: bool) -> Tensor:
    """The fp32 factors that take each largest magnitude to the format's maximum."""
    scale = divide(FORMATS[fp8].max, amax).clamp_(max=torch.finfo(torch.float32).max)
    scale = torch.where((amax > 0) & (amax < torch.inf), scale, 1.0)
    if power_of_two:
        scale = (scale.view(torch.int32) & EXPONENT).view(torch.float32)
    return scale


def divide(number: int, by: Tensor) -> Tensor:
    """The correctly rounded fp32 quotient. `number / by` would round a reciprocal first."""
    if is_compiling():
        by = by.double()  # generated GPU code divides fp32 approximately
    return torch.full_like(by, number).div_(by).float()
