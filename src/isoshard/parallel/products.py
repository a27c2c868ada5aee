"""Matrix products whose operands may be quantized."""

import dataclasses
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from isoshard import quant
from isoshard.quant import Float8Tensor, MXFP8Tensor, QuantizedTensor
from isoshard.quant.formats import E4M3
from isoshard.quant.kernels import kernels_for

Operand = Tensor | QuantizedTensor

_TILE = 16  # scaled products want every size to be a multiple of this


def product(
    left: Operand, left_dim: int, right: Operand, right_dim: int, bias: Tensor | None = None
) -> Tensor:
    """Contract two matrices along these dimensions. Leading dimensions count as dimension 0."""
    result = _scaled_product(left, left_dim, right, right_dim)
    if result is None:
        return F.linear(_dense(left, left_dim), _dense(right, right_dim), bias)
    return result if bias is None else result.add_(bias)


def _scaled_product(left: Operand, left_dim: int, right: Operand, right_dim: int) -> Tensor | None:
    """The product of the FP8 bytes themselves, if the device has a kernel for them."""
    if not _has_scaled_product(left, right):
        return None
    if isinstance(left, Float8Tensor) and isinstance(right, Float8Tensor):
        a, b = _codes(left.data, left, left_dim), _codes(right.data, right, right_dim)
        recipe = F.ScalingType.TensorWise
        scales = left.scale_inv, recipe, right.scale_inv, recipe
        # As in TransformerEngine and torchao, only the forward product accumulates in fewer bits.
        forward = left_dim == right_dim == 1
        return F.scaled_mm(a, b.t(), *scales, output_dtype=left.dtype, use_fast_accum=forward)
    assert isinstance(left, MXFP8Tensor) and isinstance(right, MXFP8Tensor)
    blocks = _blocks(left, left_dim), _blocks(right, right_dim)
    return _block_product(*blocks[0], *blocks[1], left.dtype) if blocks[0] and blocks[1] else None


def as_matrix(tensor: Tensor, contracted: int = 1) -> Tensor:
    """Merge the leading dimensions, and put the contracted dimension last."""
    matrix = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    return matrix if contracted == 1 else matrix.t()


def swizzled(scales: Tensor) -> Tensor:
    """Block scales in tiles of 128×4, each laid out as 32×4×4, which NVIDIA's kernels read."""
    scales = F.pad(scales, (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    return scales.reshape(len(scales) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten()


def _has_scaled_product(left: Operand, right: Operand) -> bool:
    if isinstance(left, Tensor) or isinstance(right, Tensor) or type(left) is not type(right):
        return False
    sizes = [size for x in (left, right) for size in (math.prod(x.shape[:-1]), x.shape[-1])]
    if any(size % _TILE or not size for size in sizes):
        return False
    formats = {left.fp8_dtype, right.fp8_dtype}
    if isinstance(left, Float8Tensor):  # one operand may be e5m2, but not both
        return E4M3 in formats and bool(quant.is_fp8_matmul_available(device=left.device))
    # torch's block-scaled product takes only e4m3.
    return formats == {E4M3} and bool(quant.is_mxfp8_matmul_available(device=left.device))


def _dense(operand: Operand, contracted: int) -> Tensor:
    if isinstance(operand, MXFP8Tensor) and contracted == 0 and operand.columnwise_data is not None:
        operand = dataclasses.replace(operand, rowwise_data=None, rowwise_scale_inv=None)
    return as_matrix(operand if isinstance(operand, Tensor) else operand.dequantize(), contracted)


def _codes(data: Tensor, operand: QuantizedTensor, contracted: int) -> Tensor:
    matrix = as_matrix(data).contiguous()
    if contracted == 0:
        matrix = kernels_for(matrix).transpose(matrix.unflatten(0, (-1, _TILE)))
    return matrix.view(operand.fp8_dtype)


def _blocks(operand: MXFP8Tensor, contracted: int) -> tuple[Tensor, Tensor] | None:
    """The copy whose blocks run along the contracted dimension, if it was made."""
    data, scales = operand.rowwise_data, operand.rowwise_scale_inv
    if contracted == 0:
        data, scales = operand.columnwise_data, operand.columnwise_scale_inv
    if data is None or scales is None:
        return None
    return _codes(data, operand, contracted), as_matrix(scales, contracted).contiguous()


def _block_product(
    left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    recipe = F.ScalingType.BlockWise1x32

    def multiply(layout: F.SwizzleType, scales: list[Tensor]) -> Tensor:
        a, b = (each.view(torch.float8_e8m0fnu) for each in scales)
        return F.scaled_mm(
            left, right.t(), a, recipe, b, recipe, layout, layout, output_dtype=dtype
        )

    try:
        return multiply(F.SwizzleType.SWIZZLE_32_4_4, [*map(swizzled, (left_scales, right_scales))])
    except (RuntimeError, ValueError):  # vendors differ in how they lay out the scales
        return multiply(F.SwizzleType.NO_SWIZZLE, [left_scales, right_scales])
