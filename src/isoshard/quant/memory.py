"""Outputs that are cheap to fill."""

import ctypes
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from isoshard.runtime.backports import is_compiling

_HUGE_PAGE = 2 << 20


def empty_output(like: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor that the caller fills at once, on huge pages where Linux offers them.

    Faulting in fresh memory 4 KiB at a time takes several times as long as dequantizing into it.
    numpy gives the same advice for its large arrays.
    """
    out = torch.empty(like.shape, dtype=dtype, device=like.device)
    if is_compiling() or type(out) is not Tensor or not out.is_cpu:
        return out
    skip = -out.data_ptr() % _HUGE_PAGE
    size = (out.nbytes - skip) // _HUGE_PAGE * _HUGE_PAGE
    if size > 0:
        with suppress(AttributeError):  # not Linux
            advice = mmap.MADV_HUGEPAGE
            start = ctypes.c_void_p(out.data_ptr() + skip)
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), advice)
    return out
