"""The ranks that divide some parameters' state between them, and what they send each other."""

import builtins
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.layout import cuts
from isoshard.runtime import internals
from isoshard.runtime.device import current_device
from isoshard.runtime.errors import MismatchError, PeerError
from isoshard.transport import Group

T = TypeVar("T")
# For each peer, the tensors to send it or to fill from it.
Mail = dict[int, list[Tensor]]

# An owner has this many bytes of whole weights at a time, or one tensor if that is larger.
ROUND_BYTES = 16 << 20


class Ledger:
    """Gives each tensor to the rank that has least so far. Pure, so all ranks decide alike."""

    def __init__(self, ranks: Sequence[int]) -> None:
        # Frozen tensors have no state yet, and must not keep a rank from its share of the rest.
        self._loads = {trainable: [(0, rank) for rank in sorted(ranks)] for trainable in (0, 1)}
        self._rounds = dict.fromkeys(ranks, (0, 0))

    def owner(self, nbytes: int, *, trainable: bool) -> int:
        loads = self._loads[trainable]
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + nbytes, rank))
        return rank

    def round(self, owner: int, nbytes: int) -> int:
        """When `owner` has room to put a tensor together."""
        number, used = self._rounds[owner]
        if used and used + nbytes > ROUND_BYTES:
            number, used = number + 1, 0
        self._rounds[owner] = number, used + nbytes
        return number


class Team:
    """Making one, and every method, is collective."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.ledger = Ledger(ranks)
        self._channel = Group.of(ranks)
        self._device = current_device()
        self._process_group = self._channel.job.process_group(ranks, "optimizer")
        # NCCL wants all of a group's ranks in its first call, and an exchange may leave some out.
        self._channel.watch(
            dist.all_reduce, torch.zeros(1, device=self._device), group=self._process_group
        )

    def highest(self, values: Iterable[int]) -> list[int]:
        return self._channel.maximum(np.array(list(values), np.int32)).tolist()

    def require_equal(self, value: object, what: str) -> None:
        if not self._channel.all_equal(value):
            raise MismatchError(
                f"Ranks gave ShardedOptimizer different {what}. Give it the same parameters, in "
                "the same order, on every rank; or pass the ranks that do as process_group."
            )

    def from_rank(self, rank: int, value: T) -> T:
        """The value that `rank` passes."""
        mine = self.ranks[self._channel.index] == rank
        return self._channel.gather([value] if mine else [])[self.ranks.index(rank)][0]

    def collect(self, value: T, rank: int) -> dict[int, T]:
        """On `rank`, everyone's value. Elsewhere nothing."""
        values: list[Any] = [None] * len(self.ranks)
        mine = self.ranks[self._channel.index] == rank
        group = self._channel.job.process_group(self.ranks, "group", dist.Backend.GLOO)
        self._channel.watch(dist.gather_object, value, values if mine else None, rank, group)
        return dict(zip(self.ranks, values, strict=True)) if mine else {}

    def failure(self, error: Exception | None) -> Exception | None:
        """What this rank should raise, given that any rank may have met an `error`."""
        if not self.highest([error is not None])[0]:
            return None
        reports = self._channel.gather(
            None if error is None else (type(error).__name__, str(error))
        )
        rank, (name, text) = next((r, x) for r, x in zip(self.ranks, reports, strict=True) if x)
        kind = getattr(builtins, name) if name in ("ValueError", "TypeError") else PeerError
        return error or kind(f"The optimizer raised {name} on rank {rank}: {text}")

    def exchange(self, outgoing: Mail, incoming: Mail) -> None:
        """Send and receive. Large tensors go straight to their place, and small ones together."""
        receives, sends, unpack = [], [], []
        for peer, tensors in incoming.items():
            for tag, batch in enumerate(_batches(tensors)):
                if self._travels_as_is(batch):
                    buffer = batch[0]
                else:
                    buffer = batch[0].new_empty(sum(map(Tensor.numel, batch)), device=self._device)
                    unpack.append((batch, buffer))
                receives.append(self._operation(dist.irecv, buffer, peer, tag))
        packed: dict[tuple[int, ...], list[Tensor]] = {}  # replicas all get the same
        for peer, tensors in outgoing.items():
            if (key := tuple(map(id, tensors))) not in packed:
                packed[key] = list(map(self._pack, _batches(tensors)))
            sends += [
                self._operation(dist.isend, x, peer, tag) for tag, x in enumerate(packed[key])
            ]
        if receives or sends:
            for work in self._channel.watch(dist.batch_isend_irecv, receives + sends):
                self._channel.watch(work.wait)
        for batch, buffer in unpack:
            pieces = buffer.split(list(map(Tensor.numel, batch)))
            for tensor, piece in zip(batch, pieces, strict=True):
                tensor.copy_(piece.view_as(tensor))

    def _travels_as_is(self, batch: list[Tensor]) -> bool:
        return len(batch) == 1 and batch[0].is_contiguous() and batch[0].device == self._device

    def _pack(self, batch: list[Tensor]) -> Tensor:
        if self._travels_as_is(batch):
            return batch[0]
        return torch.cat([tensor.flatten().to(self._device) for tensor in batch])

    def _operation(self, way: Callable[..., Any], data: Tensor, peer: int, tag: int) -> dist.P2POp:
        return dist.P2POp(way, internals.as_bytes(data), peer, self._process_group, tag)


def _batches(tensors: list[Tensor]) -> list[list[Tensor]]:
    """One list for each message. Sender and receiver work out the same ones."""
    small: dict[torch.dtype, list[Tensor]] = {}
    large = []
    for tensor in tensors:
        if tensor.nbytes >= cuts.ALONE_BYTES:
            large.append([tensor])
        else:
            small.setdefault(tensor.dtype, []).append(tensor)
    return [*small.values(), *large]
