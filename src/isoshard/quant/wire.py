"""The engine's wire formats: a matrix of floats as a matrix of bytes, row by row. Internal.

An encoded row is its e4m3 bytes and then its scales: the four bytes of one fp32 inverse scale for
"fp8", or one E8M0 byte for each 32 elements for "mxfp8", whose last block may be short. Rows are
independent, so the bytes don't depend on how rows are divided between ranks.
"""

import torch
from torch import Tensor

from isoshard.quant.checks import check_float_dtype, check_tensor
from isoshard.quant.formats import BLOCK, E4M3
from isoshard.quant.kernels import kernels_for


def encoded_width(width: int, format: str) -> int:
    """How many bytes a row of `width` elements takes."""
    if format == "fp8":
        return width + torch.float32.itemsize
    if format == "mxfp8":
        return width + (width + BLOCK - 1) // BLOCK
    raise ValueError(f"The wire format must be 'fp8' or 'mxfp8', not {format!r}.")


def encode(rows: Tensor, format: str, *, out: Tensor | None = None) -> Tensor:
    """Encode a contiguous (n, width) matrix as (n, encoded_width) bytes. fp64 goes through fp32."""
    shape = _encoded_shape("rows", rows, format)
    if out is None:
        out = torch.empty(shape, dtype=torch.uint8, device=rows.device)
    _check_bytes("out", out, shape, rows.device)
    rows, width = rows.detach(), rows.shape[1]
    kernels = kernels_for(rows, out)
    if format == "fp8":
        scale_inv = kernels.quantize_rows(rows, out[:, :width], E4M3, None, False)
        out[:, width:] = scale_inv.unsqueeze(1).view(torch.uint8)
    else:
        out[:, width:] = kernels.quantize_blocks(rows, out[:, :width], E4M3, 1, True)
    return out


def decode(data: Tensor, format: str, *, out: Tensor, add: float | None = None) -> None:
    """Write the values into the contiguous (n, width) `out`, or add `add` times them onto it.

    The product is rounded to fp32, and the sum is taken in fp32 (fp64 for an fp64 `out`).
    """
    _check_bytes("data", data, _encoded_shape("out", out, format), out.device)
    out, (n, width) = out.detach(), out.shape
    kernels = kernels_for(data, out)
    if format == "fp8":
        scale_inv = torch.empty((n, 1), dtype=torch.float32, device=out.device)
        scale_inv.view(torch.uint8).copy_(data[:, width:])  # in `data` they may be unaligned
        kernels.dequantize_rows(data[:, :width], scale_inv.view(n), out, E4M3, add)
    else:
        kernels.dequantize_blocks(data[:, :width], data[:, width:], out, E4M3, 1, add)


def _encoded_shape(name: str, matrix: Tensor, format: str) -> tuple[int, int]:
    check_float_dtype(name, matrix.dtype)
    if matrix.ndim != 2 or not matrix.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous matrix, not of shape {tuple(matrix.shape)} with "
            f"strides {matrix.stride()}."
        )
    return matrix.shape[0], encoded_width(matrix.shape[1], format)


def _check_bytes(name: str, data: Tensor, shape: tuple[int, int], device: torch.device) -> None:
    check_tensor(name, data, torch.uint8, shape, device)
    if data.numel() and data.stride(1) != 1:
        raise ValueError(f"Each row of {name} must be contiguous; its strides are {data.stride()}.")
