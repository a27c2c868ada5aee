"""MXFP8: FP8 with a power-of-two scale for each block of 32 elements."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from isoshard.quant.checks import as_fp8_dtype, as_input, check_float_dtype, check_tensor
from isoshard.quant.formats import BLOCK
from isoshard.quant.kernels import kernels_for
from isoshard.quant.memory import empty_output


@dataclass(frozen=True, init=False)
class MXFP8Quantizer:
    """Quantizes a tensor, seen as a matrix with its leading dimensions merged, block by block.

    A block of zeros has scale byte 0. A block that holds Inf or NaN becomes NaN throughout.

    Args:
        fp8_dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`, or "e4m3" or "e5m2".
        rowwise: Make a copy in blocks of 1×32.
        columnwise: Make a copy in blocks of 32×1, also from the original values.
        scale_rounding: "ceil" takes the smallest scale at which nothing saturates (NVIDIA's
            rule). "floor" matches the block's largest exponent to the format's (the OCP rule).
    """

    fp8_dtype: torch.dtype
    rowwise: bool
    columnwise: bool
    scale_rounding: Literal["ceil", "floor"]

    def __init__(
        self,
        fp8_dtype: torch.dtype | str = torch.float8_e4m3fn,
        rowwise: bool = True,
        columnwise: bool = True,
        *,
        scale_rounding: Literal["ceil", "floor"] = "ceil",
    ) -> None:
        if not (rowwise or columnwise):
            raise ValueError("MXFP8Quantizer needs rowwise=True, columnwise=True or both.")
        if scale_rounding not in ("ceil", "floor"):
            raise ValueError(f"scale_rounding must be 'ceil' or 'floor', not {scale_rounding!r}.")
        vars(self).update(
            fp8_dtype=as_fp8_dtype(fp8_dtype),
            rowwise=rowwise,
            columnwise=columnwise,
            scale_rounding=scale_rounding,
        )

    def __call__(self, tensor: Tensor) -> "MXFP8Tensor":
        """Quantize an fp32, bf16 or fp16 tensor for which `is_quantizable` holds."""
        tensor = as_input(tensor)
        if not self.is_quantizable(tensor):
            raise ValueError(
                f"Cannot quantize a tensor of shape {tuple(tensor.shape)} to MXFP8: it needs two "
                "dimensions or more, with the last and the product of the others both multiples "
                f"of {BLOCK}. Pad it, or use Float8CurrentScalingQuantizer."
            )
        rows, row_scales = self._quantize(tensor, 1) if self.rowwise else (None, None)
        columns, column_scales = self._quantize(tensor, 0) if self.columnwise else (None, None)
        return MXFP8Tensor(rows, row_scales, columns, column_scales, self, tensor.dtype)

    def is_quantizable(self, tensor: Tensor) -> bool:
        """Whether the tensor's shape divides into whole blocks in both directions."""
        shape = tensor.shape
        return len(shape) >= 2 and shape[-1] % BLOCK == 0 and math.prod(shape[:-1]) % BLOCK == 0

    def _quantize(self, tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        matrix = tensor.flatten(0, -2)
        data = torch.empty_like(matrix, dtype=torch.uint8)
        scales = kernels_for(matrix, data).quantize_blocks(
            matrix, data, self.fp8_dtype, dim, self.scale_rounding == "ceil"
        )
        return data.view(tensor.shape), scales


@dataclass(frozen=True, eq=False)
class MXFP8Tensor:
    """MXFP8 bytes and scales. It is not a `torch.Tensor`, and autograd does not see it.

    All four tensors are uint8, and those of a direction that was not made are None. A scale byte
    `b` stands for `2 ** (b - 127)`. Below, the original is M×K with its leading dimensions merged.

    Attributes:
        rowwise_data: In the original shape.
        rowwise_scale_inv: Of shape (M, K / 32).
        columnwise_data: In the original shape too, not transposed.
        columnwise_scale_inv: Of shape (M / 32, K).
        quantizer: The quantizer that made the bytes.
        dtype: The original dtype.
    """

    rowwise_data: Tensor | None
    rowwise_scale_inv: Tensor | None
    columnwise_data: Tensor | None
    columnwise_scale_inv: Tensor | None
    quantizer: MXFP8Quantizer
    dtype: torch.dtype

    def __post_init__(self) -> None:
        check_float_dtype("dtype", self.dtype)
        if not self.quantizer.is_quantizable(self._primary[0]):
            raise ValueError(f"Shape {tuple(self.shape)} does not divide into MXFP8 blocks.")
        m, k = math.prod(self.shape[:-1]), self.shape[-1]
        for name, data, scales, scales_shape in (
            ("rowwise", self.rowwise_data, self.rowwise_scale_inv, (m, k // BLOCK)),
            ("columnwise", self.columnwise_data, self.columnwise_scale_inv, (m // BLOCK, k)),
        ):
            if data is not None and scales is not None:
                check_tensor(f"{name}_data", data, torch.uint8, self.shape, self.device)
                check_tensor(f"{name}_scale_inv", scales, torch.uint8, scales_shape, self.device)
            elif data is not None or scales is not None:
                raise ValueError(f"Give both {name}_data and {name}_scale_inv, or neither.")

    @property
    def fp8_dtype(self) -> torch.dtype:
        return self.quantizer.fp8_dtype

    @property
    def shape(self) -> torch.Size:
        return self._primary[0].shape

    @property
    def device(self) -> torch.device:
        return self._primary[0].device

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The values, computed in fp32 and rounded to `dtype`, by default the original one.

        They come from the rowwise copy if there is one.
        """
        dtype = dtype or self.dtype
        check_float_dtype("dtype", dtype)
        data, scales, dim = self._primary
        matrix = data.contiguous().flatten(0, -2)
        out = empty_output(data, dtype)
        kernels_for(matrix, scales, out).dequantize_blocks(
            matrix, scales, out.view_as(matrix), self.fp8_dtype, dim, None
        )
        return out

    @property
    def _primary(self) -> tuple[Tensor, Tensor, int]:
        """The bytes and scales that stand for the tensor, and the dimension of their blocks."""
        if self.rowwise_data is not None and self.rowwise_scale_inv is not None:
            return self.rowwise_data, self.rowwise_scale_inv, 1
        if self.columnwise_data is not None and self.columnwise_scale_inv is not None:
            return self.columnwise_data, self.columnwise_scale_inv, 0
        raise ValueError("An MXFP8Tensor needs data and scales, rowwise or columnwise.")
