"""Reusable buffers."""

from collections import defaultdict, deque

import torch
from torch import Tensor

from isoshard.runtime import internals

# Below this, malloc reuses memory as well as we could.
SMALLEST_BYTES = 1 << 16


class Pool:
    """Hands out flat tensors, and hands one out again once nothing refers to its memory.

    On the host, large buffers that come and go either fault in fresh pages each time or fragment
    the heap. Accelerators' allocators already cache.
    """

    def __init__(self) -> None:
        self._kept: dict[int, deque[torch.UntypedStorage]] = defaultdict(deque)

    def take(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        nbytes = numel * dtype.itemsize
        if device.type != "cpu" or nbytes < SMALLEST_BYTES or internals.faking():
            return torch.empty(numel, dtype=dtype, device=device)
        kept = self._kept[nbytes]
        for _ in range(len(kept)):
            kept.rotate(-1)
            if internals.storage_users(kept[-1]) == 1:
                break
        else:
            kept.append(torch.UntypedStorage(nbytes, device=device))
        return torch.empty(0, dtype=dtype, device=device).set_(kept[-1])

    def like(self, tensor: Tensor, numel: int) -> Tensor:
        return self.take(numel, tensor.dtype, tensor.device)
