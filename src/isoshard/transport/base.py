"""The interface of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.runtime import internals
from isoshard.transport.group import Group
from isoshard.transport.pool import Pool

# For each tensor given to `scatter`, the addends of this rank's part.
Consumer = Callable[[list[list[Tensor]]], None]


class Landing(NamedTuple):
    """How the addends of a `scatter` may arrive."""

    pool: Pool
    # One call, with an addend for each rank in rank order. Otherwise they may come summed, in
    # another fixed order, or over several calls.
    ordered: bool = False
    # Tensors that may be overwritten, to serve as the first addends. Ignored if `ordered`.
    blanks: Sequence[Tensor] = ()


class Handle:
    """A transfer in flight. Until `wait` returns, leave its inputs and outputs alone.

    It keeps alive those that it still needs.
    """

    def __init__(self, finish: Callable[[], None] | None = None) -> None:
        self._finish = finish

    def wait(self) -> None:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()


class Transport(ABC):
    """Moves flat, contiguous tensors between the ranks of a group.

    A *whole* is `size` equal *parts*, one for each rank, and a transfer has one whole or more. All
    ranks start the same transfers in the same order, and wait for each of them, in any order.
    """

    def __init__(self, group: Group, purpose: str) -> None:
        self.group = group
        self.size = len(group.ranks)
        self.index = group.index
        self._purpose = purpose

    @abstractmethod
    def gather(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> Handle:
        """Fill each whole with all ranks' parts. A part may be its own place in the whole."""

    @abstractmethod
    def scatter(self, wholes: Sequence[Tensor], consume: Consumer, landing: Landing) -> Handle:
        """Bring all ranks' values for this rank's part of each whole to `consume`.

        The addends are valid only during the call, which is made by `wait` at the latest.
        """

    def all_reduce(self, tensor: Tensor) -> Handle:
        """Replace `tensor` by its sum over the ranks, with the same bits on all."""
        work = self.group.watch(dist.all_reduce, tensor, **self._asynchronous)
        return self._handle([work], [tensor])

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrite `tensor` with that of the rank with index `source`."""
        raw = internals.as_bytes(tensor)  # backends know only the common dtypes
        self.group.watch(dist.broadcast, raw, group=self._process_group, group_src=source)

    def common_memory(self, nbytes: int) -> torch.UntypedStorage | None:
        """Zeroed memory that all the ranks see, if this transport has any. Collective."""
        return None

    @cached_property
    def _process_group(self) -> dist.ProcessGroup:
        return self.group.job.process_group(self.group.ranks, self._purpose)

    @property
    def _asynchronous(self) -> dict[str, Any]:
        return {"group": self._process_group, "async_op": True}

    def _handle(
        self, works: Sequence[Any], inputs: Sequence[Tensor], then: Callable[[], None] | None = None
    ) -> Handle:
        def finish(keep_alive: object = tuple(inputs)) -> None:
            for work in works:
                self.group.watch(work.wait)
            if then is not None:
                then()

        return Handle(finish)


class Alone(Transport):
    """One rank, which has nobody to talk to."""

    def gather(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> Handle:
        for whole, part in zip(wholes, parts, strict=True):
            whole.copy_(part)
        return Handle()

    def scatter(self, wholes: Sequence[Tensor], consume: Consumer, landing: Landing) -> Handle:
        addends = [[whole] for whole in wholes]
        return Handle(lambda: consume(addends))

    def all_reduce(self, tensor: Tensor) -> Handle:
        return Handle()

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        pass
