"""FP8 with one scale for the whole tensor, taken from the tensor itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from isoshard.quant.checks import as_fp8_dtype, as_input, check_float_dtype, check_tensor
from isoshard.quant.kernels import kernels_for
from isoshard.quant.memory import empty_output


@dataclass(frozen=True, init=False)
class Float8CurrentScalingQuantizer:
    """Scales a tensor so that its largest magnitude becomes the format's maximum.

    The scale is 1 where that magnitude is 0 or not finite.

    Args:
        fp8_dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`, or "e4m3" or "e5m2".
        device: Where to quantize and keep the result. Defaults to the input's device.
        force_pow_2_scales: Round the scale down to a power of two, so that scaling is exact.
        amax_epsilon: Treat any smaller largest magnitude as this one.
    """

    fp8_dtype: torch.dtype
    device: torch.device | None
    force_pow_2_scales: bool
    amax_epsilon: float

    def __init__(
        self,
        fp8_dtype: torch.dtype | str = torch.float8_e4m3fn,
        device: torch.device | str | None = None,
        *,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
    ) -> None:
        if not 0 <= amax_epsilon <= torch.finfo(torch.float32).max:
            raise ValueError(f"amax_epsilon must be 0 or more and fit fp32, not {amax_epsilon!r}.")
        vars(self).update(
            fp8_dtype=as_fp8_dtype(fp8_dtype),
            device=None if device is None else torch.device(device),
            force_pow_2_scales=force_pow_2_scales,
            amax_epsilon=amax_epsilon,
        )

    def __call__(self, tensor: Tensor, *, amax: Tensor | None = None) -> "Float8Tensor":
        """Quantize an fp32, bf16 or fp16 tensor of any shape.

        Args:
            amax: A largest magnitude to use in place of the tensor's own, such as the maximum of
                `amax()` over the shards of a larger tensor. Finite values above it saturate.
        """
        row = self._as_row(tensor)
        if amax is None and self.amax_epsilon:
            amax = self.amax(row)
        if amax is not None:
            if not isinstance(amax, Tensor) or amax.numel() != 1:
                raise ValueError("amax must be a tensor of one element, like the result of amax().")
            amax = amax.detach().to(row.device, torch.float32).view(1).clamp(min=self.amax_epsilon)
        data = torch.empty_like(row, dtype=torch.uint8)
        kernels = kernels_for(row, data) if amax is None else kernels_for(row, data, amax)
        scale_inv = kernels.quantize_rows(row, data, self.fp8_dtype, amax, self.force_pow_2_scales)
        return Float8Tensor(data.view(tensor.shape), scale_inv, self, tensor.dtype)

    def amax(self, tensor: Tensor) -> Tensor:
        """The largest magnitude, as fp32 of shape (1,); 0 for an empty tensor.

        NaN counts as Inf, which gives the same scale and, unlike NaN, survives a MAX reduction.
        """
        row = self._as_row(tensor)
        return kernels_for(row).row_amax(row)

    def is_quantizable(self, tensor: Tensor) -> bool:
        """Whether the tensor's shape suits this quantizer. Every shape does."""
        return True

    def _as_row(self, tensor: Tensor) -> Tensor:
        return as_input(tensor).to(self.device).view(1, tensor.numel())


@dataclass(frozen=True, eq=False)
class Float8Tensor:
    """FP8 bytes and their scale. It is not a `torch.Tensor`, and autograd does not see it.

    Attributes:
        data: uint8, in the original shape. `data.view(fp8_dtype)` gives the scaled values.
        scale_inv: fp32 of shape (1,): what to multiply those by.
        quantizer: The quantizer that made the bytes.
        dtype: The original dtype.
    """

    data: Tensor
    scale_inv: Tensor
    quantizer: Float8CurrentScalingQuantizer
    dtype: torch.dtype

    def __post_init__(self) -> None:
        check_float_dtype("dtype", self.dtype)
        check_tensor("data", self.data, torch.uint8, self.shape, self.device)
        check_tensor("scale_inv", self.scale_inv, torch.float32, (1,), self.device)

    @property
    def fp8_dtype(self) -> torch.dtype:
        return self.quantizer.fp8_dtype

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The values, computed in fp32 and rounded to `dtype`, by default the original one."""
        dtype = dtype or self.dtype
        check_float_dtype("dtype", dtype)
        row = self.data.contiguous().view(1, self.data.numel())
        out = empty_output(self.data, dtype)
        kernels_for(row, self.scale_inv, out).dequantize_rows(
            row, self.scale_inv.detach(), out.view_as(row), self.fp8_dtype, None
        )
        return out
