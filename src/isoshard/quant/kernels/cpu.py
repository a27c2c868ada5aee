"""The kernels for CPU tensors: hands their memory to the numba loops.

The loops read and write fp32 and bf16. Other dtypes go through an fp32 copy.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import increment_version

from isoshard.quant.formats import BLOCK, FORMATS, scale_for
from isoshard.quant.kernels import loops, reference

_BITS = {torch.float32: "int32", torch.bfloat16: "int16"}

transpose = reference.transpose


def row_amax(x: Tensor) -> Tensor:
    amax = x.new_empty(x.shape[0], dtype=torch.float32)
    loops.run(loops.row_amax, _bits(x), _bits(amax), *x.shape)
    return amax


def quantize_rows(
    x: Tensor, out: Tensor, fp8: torch.dtype, amax: Tensor | None, power_of_two: bool
) -> Tensor:
    scale = scale_for(row_amax(x) if amax is None else amax, fp8, power_of_two)
    loops.run(loops.quantize_rows, _bits(x), _bits(scale), _bytes(out), _codec(fp8))
    increment_version(out)
    return scale.reciprocal()


def quantize_blocks(x: Tensor, out: Tensor, fp8: torch.dtype, dim: int, ceil: bool) -> Tensor:
    shape = list(x.shape)
    shape[dim] = (shape[dim] + BLOCK - 1) // BLOCK
    scales = out.new_empty(shape)
    loop = loops.quantize_row_blocks if dim == 1 else loops.quantize_column_blocks
    loops.run(loop, _bits(x), _memory(scales, "uint8"), _bytes(out), _codec(fp8), ceil)
    increment_version(out)
    return scales


def dequantize_rows(
    data: Tensor, scale_inv: Tensor, out: Tensor, fp8: torch.dtype, add: float | None
) -> None:
    _dequantize(loops.dequantize_rows, data, _bits(scale_inv), out, fp8, add)


def dequantize_blocks(
    data: Tensor, scales: Tensor, out: Tensor, fp8: torch.dtype, dim: int, add: float | None
) -> None:
    loop = loops.dequantize_row_blocks if dim == 1 else loops.dequantize_column_blocks
    _dequantize(loop, data, _memory(scales.contiguous(), "uint8"), out, fp8, add)


def _dequantize(
    loop: Callable[..., None],
    data: Tensor,
    scales: NDArray[Any],
    out: Tensor,
    fp8: torch.dtype,
    add: float | None,
) -> None:
    if out.dtype in _BITS:
        alpha = 1.0 if add is None else float(add)
        loops.run(loop, _bits(out), scales, _bytes(data), _codec(fp8), (add is not None, alpha))
        increment_version(out)
        return
    values = torch.empty_like(out, dtype=torch.float32)
    _dequantize(loop, data, scales, values, fp8, None)
    if add is None:
        out.copy_(values)
    else:
        out.add_(values.mul_(add))


def _bits(x: Tensor) -> NDArray[Any]:
    """The values' bits as a flat array of integers, since numpy has no bf16."""
    x = x if x.dtype in _BITS else x.float()
    return _memory(x, _BITS[x.dtype])


def _bytes(data: Tensor) -> loops.Bytes:
    """numba won't vectorize over a strided array."""
    (n, width), stride = data.shape, data.stride(0)
    return _memory(data, "uint8", (n - 1) * stride + width), n, width, stride


def _memory(tensor: Tensor, dtype: str, size: int | None = None) -> NDArray[Any]:
    """A flat view. `Tensor.numpy()` would forbid resizing the storage from then on."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": (size or tensor.numel(),),
        "typestr": np.dtype(dtype).str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, keep_alive=tensor))


def _codec(fp8: torch.dtype) -> loops.Codec:
    return (*FORMATS[fp8],)  # numba takes a plain tuple much faster than a named one
