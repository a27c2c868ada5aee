"""The reference kernels under torch.compile, which fuses their many small passes."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from isoshard.quant.kernels import reference

P = ParamSpec("P")
R = TypeVar("R")

# Keeps every rounding of the reference: in particular, no fused multiply-add.
_OPTIONS: dict[str, str | int | bool] = {"emulate_precision_casts": True}


def _compile(kernel: Callable[P, R]) -> Callable[P, R]:
    """Compile at the first call. Where the device has no working compiler, run `kernel` itself."""
    chosen: Callable[P, R] | None = None

    @wraps(kernel)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal chosen
        try:
            chosen = chosen or torch.compile(kernel, dynamic=True, options={**_OPTIONS})
            with torch.no_grad():  # or forward and backward passes would each compile a copy
                return chosen(*args, **kwargs)
        except Exception as error:
            if chosen is kernel or isinstance(error, torch.OutOfMemoryError):
                raise
            # If this fails too, the compiler was not at fault.
            result, chosen = kernel(*args, **kwargs), kernel
            warnings.warn(
                f"torch.compile failed on {kernel.__name__}, so quantizing will be slower: {error}",
                stacklevel=2,
            )
            return result

    return run


row_amax = _compile(reference.row_amax)
quantize_rows = _compile(reference.quantize_rows)
quantize_blocks = _compile(reference.quantize_blocks)
dequantize_rows = _compile(reference.dequantize_rows)
dequantize_blocks = _compile(reference.dequantize_blocks)
