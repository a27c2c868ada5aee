"""Whether a device can quantize, and whether it can also multiply quantized matrices."""

from collections.abc import Callable

import torch
from torch.nn import functional as F

from isoshard.quant.formats import BLOCK, E4M3
from isoshard.quant.kernels import reference
from isoshard.runtime import internals

Answer = bool | tuple[bool, str]
Device = torch.device | str | None
_Probe = Callable[[torch.device], torch.Tensor]
_SIZE = 128  # the tile that scaled products ask for
_reasons: dict[tuple[_Probe, torch.device], str] = {}


def is_fp8_available(return_reason: bool = False, *, device: Device = None) -> Answer:
    """Whether FP8 quantizing works, as it does on any CPU.

    Args:
        return_reason: Return a pair: the answer, and the reason for a no ("" for a yes).
        device: Defaults to the accelerator, if there is one.
    """
    return _ask(_round_trip, device, return_reason)


def is_mxfp8_available(return_reason: bool = False, *, device: Device = None) -> Answer:
    """Whether MXFP8 quantizing works. The arguments are those of `is_fp8_available`."""
    return _ask(_round_trip, device, return_reason)


def is_fp8_matmul_available(return_reason: bool = False, *, device: Device = None) -> Answer:
    """Whether the hardware multiplies FP8 matrices, through torch's scaled product."""
    return _ask(_fp8_product, device, return_reason)


def is_mxfp8_matmul_available(return_reason: bool = False, *, device: Device = None) -> Answer:
    """Whether the hardware multiplies MXFP8 matrices, through torch's `scaled_mm`."""
    return _ask(_mxfp8_product, device, return_reason)


def _ask(probe: _Probe, device: Device, return_reason: bool) -> Answer:
    """Try the operation once, so that there is no list of devices to go out of date."""
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    device = torch.device(device)
    if (probe, device) not in _reasons:
        try:
            with internals.real_tensors():  # a compiler's fake ones say nothing of the device
                probe(device)
            _reasons[probe, device] = ""
        except Exception as error:  # backends refuse with errors of every type
            _reasons[probe, device] = f"Not supported on {device}: {error}"
    reason = _reasons[probe, device]
    return (not reason, reason) if return_reason else not reason


def _round_trip(device: torch.device) -> torch.Tensor:
    values = torch.ones(1, BLOCK, dtype=torch.float32, device=device)
    data = torch.empty_like(values, dtype=torch.uint8)
    scales = reference.quantize_blocks(values, data, E4M3, 1, True)
    reference.dequantize_blocks(data, scales, values, E4M3, 1, None)
    return values


def _zeros(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        raise NotImplementedError("FP8 matrix products need an accelerator's matrix units.")
    return torch.zeros(_SIZE, _SIZE, dtype=torch.uint8, device=device).view(E4M3)


def _fp8_product(device: torch.device) -> torch.Tensor:
    matrix, scale = _zeros(device), torch.ones(1, dtype=torch.float32, device=device)
    return internals.scaled_mm(matrix, matrix.t(), scale, scale, out_dtype=torch.bfloat16)


def _mxfp8_product(device: torch.device) -> torch.Tensor:
    matrix, recipe = _zeros(device), F.ScalingType.BlockWise1x32
    scales = torch.zeros(_SIZE, _SIZE // BLOCK, dtype=torch.uint8, device=device)
    scales = scales.view(torch.float8_e8m0fnu)

    def product(layout: F.SwizzleType) -> torch.Tensor:
        return F.scaled_mm(matrix, matrix.t(), scales, recipe, scales, recipe, layout, layout)

    try:
        return product(F.SwizzleType.SWIZZLE_32_4_4)
    except (RuntimeError, ValueError):  # vendors differ in how they lay out the scales
        return product(F.SwizzleType.NO_SWIZZLE)
