"""The reference kernels under torch.compile, which fuses their many small passes.

A kernel for all shapes divides each index by the width, and moves one element at a time because
it can't know that rows are aligned. So a large matrix gets a kernel for its width, with any number
of rows. The bytes are the same either way: no kernel adds in an order of its own.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from isoshard.quant.kernels import reference
from isoshard.runtime.compiling import on_first_call

R = TypeVar("R")

LARGE = 1 << 20  # elements; with fewer, the launch takes longer than the kernel
MAX_WIDTHS = 32  # a model has few, but a caller's might change without end
_ALIGNED = 16  # bytes in the widest load


def _by_width(kernel: Callable[..., R], *, fold: bool = False) -> Callable[..., R]:
    """With `fold`, single rows share kernels: a whole tensor's length changes with the batch."""

    @on_first_call
    @wraps(kernel)
    def fixed(folded: bool, *args: Any) -> R:
        for matrix in filter(_is_matrix, args):
            for number in (*matrix.shape[1:], *matrix.stride()):
                guard_scalar(number)
        return kernel(*[a.view(1, -1) if folded and _is_matrix(a) else a for a in args])

    general, widths = on_first_call(kernel), set[int]()

    def run(*args: Any) -> R:
        size, width = args[0].numel(), args[0].shape[-1]
        folded = fold and len(args[0]) == 1
        if folded:
            width = next(each for each in (reference.TILE, _ALIGNED, 1) if size % each == 0)
        if size < LARGE or (width not in widths and len(widths) >= MAX_WIDTHS):
            return general(*args)
        widths.add(width)
        return fixed(folded, *[a.view(-1, width) if folded and _is_matrix(a) else a for a in args])

    return run


def _is_matrix(argument: object) -> bool:
    return isinstance(argument, Tensor) and argument.ndim > 1


row_amax = _by_width(reference.row_amax, fold=True)
quantize_rows = _by_width(reference.quantize_rows, fold=True)
quantize_blocks = _by_width(reference.quantize_blocks)
dequantize_rows = _by_width(reference.dequantize_rows, fold=True)
dequantize_blocks = _by_width(reference.dequantize_blocks)
transpose = _by_width(reference.transpose)
