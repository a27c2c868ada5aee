"""FP8 and MXFP8 quantizers, whose bytes don't depend on the device."""

from isoshard.quant.availability import (
    is_fp8_available,
    is_fp8_matmul_available,
    is_mxfp8_available,
    is_mxfp8_matmul_available,
)
from isoshard.quant.float8 import Float8CurrentScalingQuantizer, Float8Tensor
from isoshard.quant.mxfp8 import MXFP8Quantizer, MXFP8Tensor

Quantizer = Float8CurrentScalingQuantizer | MXFP8Quantizer
QuantizedTensor = Float8Tensor | MXFP8Tensor

__all__ = [
    "Float8CurrentScalingQuantizer",
    "Float8Tensor",
    "MXFP8Quantizer",
    "MXFP8Tensor",
    "QuantizedTensor",
    "Quantizer",
    "is_fp8_available",
    "is_fp8_matmul_available",
    "is_mxfp8_available",
    "is_mxfp8_matmul_available",
]
