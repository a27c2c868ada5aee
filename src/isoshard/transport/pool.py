"""Reusable buffers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.runtime import internals

# Below this, malloc reuses memory as well as we could.
SMALLEST_BYTES = 1 << 16

# The arguments of `as_strided`.
Geometry = tuple[Sequence[int], Sequence[int], int]
Usage = tuple[int, bool, int]


def is_worth_keeping(nbytes: int, device: torch.device) -> bool:
    """On the host, large buffers that come and go fault in fresh pages or fragment the heap.

    Accelerators' allocators already cache.
    """
    return nbytes >= SMALLEST_BYTES and device.type == "cpu" and not internals.faking()


def usage(storage: torch.UntypedStorage) -> Usage:
    """What must be as it was for memory to be used again.

    Memory that a queue has shared with another process has readers that no count shows, and
    resizing it crashes. Offloading code empties storages under their tensors.
    """
    return internals.storage_users(storage), storage.is_shared(), storage.nbytes()


class Pool:
    """Hands out flat tensors, and hands memory out again once nothing refers to it."""

    def __init__(self) -> None:
        self._kept: dict[int, list[torch.UntypedStorage]] = defaultdict(list)

    def take(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        nbytes = numel * dtype.itemsize
        if not is_worth_keeping(nbytes, device):
            return torch.empty(numel, dtype=dtype, device=device)
        # Similar sizes share, or a model whose layers all differ would end up here whole.
        kept = self._kept[(nbytes - 1).bit_length()]
        free = next((each for each in kept if internals.storage_users(each) == 1), None)
        if free is None:
            kept.append(free := torch.UntypedStorage(nbytes, device=device))
        elif free.nbytes() < nbytes:
            free.resize_(0)  # or the old bytes would be copied
            free.resize_(nbytes)
        return torch.empty(0, dtype=dtype, device=device).set_(free[:nbytes])

    def like(self, tensor: Tensor, numel: int) -> Tensor:
        return self.take(numel, tensor.dtype, tensor.device)


class Loan(NamedTuple):
    views: list[list[Tensor]]
    storage: torch.UntypedStorage
    own_usage: Usage


class Buffer:
    """Memory that comes and goes under views that stay, since making them costs the host more.

    A loan that is not given back, or that another tensor still uses, is freed as any tensor is.
    """

    def __init__(
        self,
        pool: Pool,
        numel: int,
        dtype: torch.dtype,
        device: torch.device,
        *views: Sequence[Geometry],
    ) -> None:
        """A loan has a list of tensors for each list of `views`."""
        self._pool = pool
        self._kind = numel, dtype, device
        self._nbytes = numel * dtype.itemsize
        self._views = views
        self._emptied: Loan | None = None

    def take(self) -> Loan:
        loan, self._emptied = self._emptied, None
        if loan is not None:
            loan.storage.resize_(self._nbytes)
            return loan
        numel, dtype, device = self._kind
        if is_worth_keeping(self._nbytes // len(self._views[0]), device):
            flat = self._pool.take(numel, dtype, device)
        else:
            flat = torch.empty(numel, dtype=dtype, device=device)
        views = [[flat.as_strided(*geometry) for geometry in each] for each in self._views]
        storage = flat.untyped_storage()
        del flat
        return Loan(views, storage, usage(storage))

    def give_back(self, loan: Loan) -> None:
        """The caller must not touch the loan's tensors again."""
        # The pool's memory can't be resized, and returns to it when the loan goes.
        if loan.storage.resizable() and usage(loan.storage) == loan.own_usage:
            loan.storage.resize_(0)
            self._emptied = loan
