"""The kernels for CPU tensors: hands their memory to the numba loops.

The loops read and write fp32 and bf16. Other dtypes go through an fp32 copy.
"""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import increment_version

from isoshard.quant.formats import BLOCK, Format
from isoshard.quant.kernels import loops

_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16}


def row_amax(x: Tensor) -> Tensor:
    amax = x.new_empty(x.shape[0], dtype=torch.float32)
    loops.run(loops.row_amax, _bits(x), _bits(amax), *x.shape)
    return amax


def quantize_rows(x: Tensor, scale: Tensor, out: Tensor, fmt: Format) -> None:
    loops.run(loops.quantize_rows, _bits(x), _bits(scale), *_bytes(out), _codec(fmt))
    increment_version(out)


def quantize_blocks(x: Tensor, out: Tensor, fmt: Format, dim: int, ceil: bool) -> Tensor:
    shape = list(x.shape)
    shape[dim] = (shape[dim] + BLOCK - 1) // BLOCK
    scales = out.new_empty(shape)
    loop = loops.quantize_row_blocks if dim == 1 else loops.quantize_column_blocks
    loops.run(loop, _bits(x), scales.view(-1).numpy(), *_bytes(out), _codec(fmt), ceil)
    increment_version(out)
    return scales


def dequantize_rows(
    data: Tensor, scale_inv: Tensor, out: Tensor, fmt: Format, add: float | None
) -> None:
    _dequantize(loops.dequantize_rows, data, _bits(scale_inv), out, fmt, add)


def dequantize_blocks(
    data: Tensor, scales: Tensor, out: Tensor, fmt: Format, dim: int, add: float | None
) -> None:
    loop = loops.dequantize_row_blocks if dim == 1 else loops.dequantize_column_blocks
    _dequantize(loop, data, scales.contiguous().view(-1).numpy(), out, fmt, add)


def _dequantize(
    loop: Callable[..., None],
    data: Tensor,
    scales: NDArray[Any],
    out: Tensor,
    fmt: Format,
    add: float | None,
) -> None:
    if out.dtype in _BITS:
        alpha = 1.0 if add is None else float(add)
        loops.run(loop, _bits(out), scales, *_bytes(data), _codec(fmt), add is not None, alpha)
        increment_version(out)
        return
    values = torch.empty_like(out, dtype=torch.float32)
    _dequantize(loop, data, scales, values, fmt, None)
    if add is None:
        out.copy_(values)
    else:
        out.add_(values.mul_(add))


def _bits(x: Tensor) -> NDArray[Any]:
    """The values' bits as a flat array of integers, since numpy has no bf16."""
    x = x if x.dtype in _BITS else x.float()
    return x.view(_BITS[x.dtype]).view(-1).numpy()


def _bytes(data: Tensor) -> tuple[NDArray[Any], int, int, int]:
    """Flat memory, rows, width and row stride: numba won't vectorize over a strided array."""
    (n, width), stride = data.shape, data.stride(0)
    return data.as_strided(((n - 1) * stride + width,), (1,)).numpy(), n, width, stride


def _codec(fmt: Format) -> tuple[int, int, float, int, bool]:
    return (*fmt,)  # numba takes a plain tuple much faster than a named one
