"""Pinned host memory of the size that is asked for.

torch's pinned allocator rounds each block up to a power of two, and never returns it. So large
tensors get pages of their own, which are registered with the driver.
"""

import mmap
import os
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isoshard.runtime import internals
from isoshard.transport import pool

_PORTABLE = 1  # the pages count as pinned for every device


def pinned_zeros(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can read and write while the host goes on."""
    module, nbytes = torch.get_device_module(device), numel * dtype.itemsize
    if internals.faking() or nbytes < pool.SMALLEST_BYTES or not hasattr(module, "cudart"):
        return torch.zeros(numel, dtype=dtype, device="cpu", pin_memory=not internals.faking())
    # Shared pages: a fork, such as a data loader's, would make private ones copy-on-write.
    try:
        array = pin(mmap.mmap(-1, nbytes, flags=mmap.MAP_SHARED), device)
    except MemoryError as error:
        raise RuntimeError(f"offload=True {error}. Use more hosts, or leave offload out.") from None
    # Not a view of bytes: a gradient is known by the base of its views.
    return torch.frombuffer(array, dtype=dtype)


def pin(pages: mmap.mmap, device: torch.device) -> NDArray[np.uint8]:
    """These pages, pinned for as long as the result lives, if the device can pin any."""
    module, array = torch.get_device_module(device), np.frombuffer(pages, np.uint8)
    if not hasattr(module, "cudart"):
        return array
    address = array.ctypes.data
    if code := int(module.cudart().cudaHostRegister(address, len(array), _PORTABLE)):
        raise MemoryError(
            f"could not pin {len(array):,} more bytes of host memory (the driver's error is {code})"
        )
    weakref.finalize(array, _unpin, module, device, address, pages, os.getpid()).atexit = False
    return array


def _unpin(module: Any, device: torch.device, address: int, pages: mmap.mmap, pid: int) -> None:
    """`pages` is passed so that it stays mapped until now."""
    if os.getpid() == pid:  # a forked child may not call the driver
        module.synchronize(device)  # a queued copy may still use the pages
        module.cudart().cudaHostUnregister(address)
