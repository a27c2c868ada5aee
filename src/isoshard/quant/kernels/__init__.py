"""Three implementations of the same six kernels, and the choice between them.

`reference` is plain torch and defines the results. `cpu` (numba) and `compiled` (torch.compile)
give the same bytes faster.
"""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from isoshard.quant.kernels import compiled, reference
from isoshard.runtime.backports import is_compiling


class Kernels(Protocol):
    """Float matrices are contiguous. Byte matrices have contiguous rows, perhaps with gaps.

    `fp8` is a key of `FORMATS`: numbers passed as arguments would not compile to constants.
    `dim` is the dimension along which blocks run; along 1, the last block may be short. With `add`,
    a dequantizer adds that multiple of the values onto `out` rather than overwriting it.
    """

    def row_amax(self, x: Tensor) -> Tensor:
        """Each row's largest magnitude in fp32, with NaN counted as Inf."""

    def quantize_rows(
        self, x: Tensor, out: Tensor, fp8: torch.dtype, amax: Tensor | None, power_of_two: bool
    ) -> Tensor:
        """Scale each row by `amax`, or its own, and round it into `out`. Returns `scale_inv`."""

    def quantize_blocks(
        self, x: Tensor, out: Tensor, fp8: torch.dtype, dim: int, ceil: bool
    ) -> Tensor:
        """Scale each block and round it into `out`. Returns the scale bytes."""

    def dequantize_rows(
        self, data: Tensor, scale_inv: Tensor, out: Tensor, fp8: torch.dtype, add: float | None
    ) -> None: ...

    def dequantize_blocks(
        self,
        data: Tensor,
        scales: Tensor,
        out: Tensor,
        fp8: torch.dtype,
        dim: int,
        add: float | None,
    ) -> None: ...

    def transpose(self, data: Tensor) -> Tensor:
        """A contiguous transpose. The rows come in groups, whose size shows their alignment."""


def kernels_for(*tensors: Tensor) -> Kernels:
    """The fastest kernels that can work on these tensors."""
    # Fake tensors and other subclasses have no memory of their own, and must see every operation.
    if is_compiling() or any(
        type(tensor) is not Tensor or tensor.is_meta or tensor.numel() == 0 for tensor in tensors
    ):
        return reference
    return _cpu_kernels() if tensors[0].is_cpu else compiled


@cache
def _cpu_kernels() -> Kernels:
    if find_spec("numba") is None:
        return reference
    try:
        return import_module("isoshard.quant.kernels.cpu")
    except ImportError as error:
        warnings.warn(
            f"numba is installed but does not load, so quantizing will be slower: {error}",
            stacklevel=2,
        )
        return reference
