"""Argument checks that the quantizers, their tensors and the wire codec share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from isoshard.quant.formats import E4M3, E5M2, FORMATS

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_FORMAT_NAMES = {"e4m3": E4M3, "e5m2": E5M2}


def as_fp8_dtype(value: torch.dtype | str) -> torch.dtype:
    dtype = _FORMAT_NAMES.get(value.lower()) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype) or dtype not in FORMATS:
        raise ValueError(
            "fp8_dtype must be torch.float8_e4m3fn, torch.float8_e5m2, 'e4m3' or 'e5m2', "
            f"not {value!r}."
        )
    return dtype


def as_input(tensor: Tensor) -> Tensor:
    """A quantizer's input, contiguous and outside autograd."""
    if not isinstance(tensor, Tensor):
        remedy = " Call its dequantize() first." if hasattr(tensor, "dequantize") else ""
        raise TypeError(f"A quantizer takes a torch.Tensor, not {type(tensor).__name__}.{remedy}")
    if hasattr(tensor, "to_local"):
        raise TypeError("Cannot quantize a DTensor. Pass its to_local() or its full_tensor().")
    if tensor.layout != torch.strided:
        raise TypeError(f"Cannot quantize a {tensor.layout} tensor. Pass its to_dense().")
    if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(
            f"Cannot quantize a {tensor.dtype} tensor. Cast it to float32, bfloat16 or float16."
        )
    return tensor.detach().resolve_neg().contiguous()


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {dtype!r}.")


def check_tensor(
    name: str, tensor: Tensor, dtype: torch.dtype, shape: Sequence[int], device: torch.device
) -> None:
    """The CPU kernels check no bounds, so every buffer passes through here first."""
    if (tensor.dtype, tensor.shape, tensor.device) != (dtype, tuple(shape), device):
        raise ValueError(
            f"{name} must be {dtype} of shape {tuple(shape)} on {device}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
        )
