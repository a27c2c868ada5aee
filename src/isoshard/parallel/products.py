"""Matrix products whose operands may be quantized, and a linear layer of FP8 products."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isoshard import quant
from isoshard.quant import Float8Tensor, MXFP8Tensor, QuantizedTensor
from isoshard.quant.formats import E4M3, E5M2, FORMATS, divide, scale_for
from isoshard.quant.kernels import kernels_for
from isoshard.quant.kernels.reference import stored
from isoshard.runtime import internals
from isoshard.runtime.backports import is_compiling

Operand = Tensor | QuantizedTensor

# Inputs and weights need precision, and gradients range.
FORWARD = quant.Float8CurrentScalingQuantizer(E4M3)
BACKWARD = quant.Float8CurrentScalingQuantizer(E5M2)

TILE = 16  # scaled products want sizes that are multiples of this


def product(
    left: Operand, left_dim: int, right: Operand, right_dim: int, bias: Tensor | None = None
) -> Tensor:
    """Contract two matrices along these dimensions. Leading dimensions count as dimension 0."""
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        return F.linear(_dense(left, left_dim), _dense(right, right_dim), bias)
    result = _scaled_product(left, left_dim, right, right_dim)
    if result is None:  # round only where the matrix units do: the operands, and the fp32 sum
        a, b = _dense(left, left_dim, torch.float32), _dense(right, right_dim, torch.float32)
        with torch.autocast(left.device.type, enabled=False):
            result = F.linear(a, b).to(left.dtype)
    return result if bias is None else result + bias.to(result.dtype)


# Traced only by AOTAutograd. Through torch 2.11's dynamo, the function would lose its gradient.
@torch.compiler.allow_in_graph
def fp8_linear(
    input: Tensor, weight: Any, codes: Tensor, scale_inv: Tensor, bias: Tensor | None
) -> Tensor:
    """`F.linear` by a weight that `FORWARD` has quantized. `weight` only gets the gradient."""
    if torch.is_autocast_enabled(input.device.type):
        input = input.to(torch.get_autocast_dtype(input.device.type))
    output = _Fp8Linear.apply(as_matrix(input), weight, codes, scale_inv)
    output = output.view(*input.shape[:-1], len(codes))
    return output if bias is None else output + bias.to(output.dtype)


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, codes: Tensor, scale_inv: Tensor
    ) -> Tensor:
        tokens = _quantize(input, FORWARD)
        # Each gradient needs the other operand, so a frozen layer keeps no activation.
        ctx.save_for_backward(
            *((codes, scale_inv) if ctx.needs_input_grad[0] else (None, None)),
            *((tokens.data, tokens.scale_inv) if ctx.needs_input_grad[1] else (None, None)),
        )
        return product(tokens, 1, Float8Tensor(codes, scale_inv, FORWARD, input.dtype), 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "FP8 products have no second derivative. Leave out create_graph, or matmul_format."
            )
        codes, scale_inv, tokens, tokens_scale_inv = ctx.saved_tensors
        upstream, for_input, for_weight = _quantize(gradient, BACKWARD), None, None
        if codes is not None:
            weight = Float8Tensor(codes, scale_inv, FORWARD, gradient.dtype)
            for_input = product(upstream, 1, weight, 0)
        if tokens is not None:
            input = Float8Tensor(tokens, tokens_scale_inv, FORWARD, gradient.dtype)
            for_weight = product(upstream, 0, input, 0)
        return for_input, for_weight, None, None


def _quantize(matrix: Tensor, quantizer: quant.Float8CurrentScalingQuantizer) -> Float8Tensor:
    """The quantizer's bytes. With FP8 units, compiled code gets them from the device's own cast."""
    fused = is_compiling() and quant.is_fp8_matmul_available(device=matrix.device)
    if not fused or matrix.numel() == 0:
        return quantizer(matrix)
    amax = matrix.abs().amax(1).amax().float().view(1)  # by rows, to fuse with a norm before it
    fp8, limit = quantizer.fp8_dtype, FORMATS[quantizer.fp8_dtype].max
    scale = scale_for(amax, fp8, power_of_two=False)
    data = (matrix.float() * stored(scale)).clamp(-limit, limit).to(fp8).view(torch.uint8)
    # The clamp would hide Inf from a check for overflow.
    scale_inv = torch.where(amax < torch.inf, divide(1, scale), torch.nan)
    return Float8Tensor(data, scale_inv, quantizer, matrix.dtype)


def _scaled_product(
    left: QuantizedTensor, left_dim: int, right: QuantizedTensor, right_dim: int
) -> Tensor | None:
    """The product of the FP8 bytes themselves, if the device has a kernel for them."""
    formats = left.fp8_dtype, right.fp8_dtype
    if 0 in (*left.shape, *right.shape) or E4M3 not in formats:  # one may be e5m2, but not both
        return None
    if isinstance(left, Float8Tensor) and isinstance(right, Float8Tensor):
        if not quant.is_fp8_matmul_available(device=left.device):
            return None
        a, b = _codes(left.data, left, left_dim), _codes(right.data, right, right_dim)
        # As in TransformerEngine and torchao, only the forward product accumulates in fewer bits.
        forward = left_dim == right_dim == 1
        result = internals.scaled_mm(
            a, b.t(), left.scale_inv, right.scale_inv, out_dtype=left.dtype, use_fast_accum=forward
        )
        rows = as_matrix(left.data, left_dim).shape[0]
        columns = as_matrix(right.data, right_dim).shape[0]
        return result if result.shape == (rows, columns) else result[:rows, :columns].clone()
    if formats != (E4M3, E4M3) or not quant.is_mxfp8_matmul_available(device=left.device):
        return None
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


def _dense(operand: Operand, contracted: int, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(operand, Tensor):
        return as_matrix(operand, contracted)
    if isinstance(operand, MXFP8Tensor) and contracted == 0 and operand.columnwise_data is not None:
        operand = dataclasses.replace(operand, rowwise_data=None, rowwise_scale_inv=None)
    return as_matrix(operand.dequantize(dtype=dtype), contracted)


def _codes(data: Tensor, operand: QuantizedTensor, contracted: int) -> Tensor:
    """As the kernels take them: in whole tiles, and contiguous along the contracted dimension."""
    matrix = as_matrix(data).contiguous()
    rows, columns = matrix.shape
    if rows % TILE or columns % TILE:
        matrix = F.pad(matrix, (0, -columns % TILE, 0, -rows % TILE))
    if contracted == 0:
        matrix = kernels_for(matrix).transpose(matrix.unflatten(0, (-1, TILE)))
    return matrix.view(operand.fp8_dtype)


def _blocks(operand: QuantizedTensor, contracted: int) -> tuple[Tensor, Tensor] | None:
    """The copy whose blocks run along the contracted dimension, if it was made."""
    if not isinstance(operand, MXFP8Tensor):
        return None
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
