"""Choosing the rank that steps a whole tensor, and moving the tensor there and back.

`holders` are the ranks that hold parts or replicas of the parameters. All of them make each call.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum

import torch
from torch import Tensor

from isoshard.layout.boxes import Box
from isoshard.optim.bindings import Owned
from isoshard.runtime import internals, marks
from isoshard.runtime.device import current_device
from isoshard.runtime.marks import this_rank
from isoshard.sharding import gradient_of
from isoshard.transport import Group, open_transport

# For each global rank, the tensors to send to it or to fill from it.
ByRank = dict[int, list[Tensor]]

# An owner has this many bytes of whole weights at a time, or one tensor if that is larger.
ROUND_BYTES = 16 << 20


class OwnerLedger:
    """Gives each tensor to the rank that owns fewest bytes so far. All ranks decide alike."""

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
        """The round of a step in which `owner` has room for this whole tensor."""
        number, used = self._rounds[owner]
        if used and used + nbytes > ROUND_BYTES:
            number, used = number + 1, 0
        self._rounds[owner] = number, used + nbytes
        return number


class Status(IntEnum):
    """Whether a parameter has a gradient. Where ranks differ, the highest value counts."""

    FROZEN = 0
    UNUSED = 1
    DENSE = 2
    SPARSE = 3


def status_of(binding: Owned) -> Status:
    with internals.without_overrides():
        if (gradient := gradient_of(binding.param)) is None:
            return Status.UNUSED if binding.param.requires_grad else Status.FROZEN
        return Status.SPARSE if gradient.is_sparse else Status.DENSE


def gather(holders: Group, bindings: Iterable[tuple[Owned, Status]]) -> None:
    """Give the owners' proxies their whole values and gradients."""
    me = this_rank()
    outgoing: ByRank = defaultdict(list)
    incoming: ByRank = defaultdict(list)
    for binding, status in bindings:
        binding.open()
        if me not in binding.sources or (binding.is_mine and binding.proxy is binding.param):
            continue
        if binding.local.is_meta:
            continue
        parts = [binding.local.detach()]
        if status >= Status.DENSE:
            parts.append(_local_gradient(binding))
        if not binding.is_mine:
            outgoing[binding.owner] += [part[at] for part in parts for _, at in binding.boxes[me]]
        elif not binding.is_copied:
            binding.proxy.grad = aligned(parts[1]) if status >= Status.DENSE else None
        else:
            wholes = [binding.proxy.detach()]
            if status >= Status.DENSE:
                binding.proxy.grad = gradient = torch.empty_like(wholes[0])
                wholes.append(gradient)
            for whole, part in zip(wholes, parts, strict=True):
                for rank in binding.sources:
                    for box, index in binding.boxes[rank]:
                        if rank == me:
                            whole[box.slices] = part[index]
                        else:
                            incoming[rank].append(whole[box.slices])
    _exchange(holders, outgoing, incoming)


def send_back(holders: Group, bindings: Iterable[Owned]) -> None:
    """Give every rank that holds a part of these tensors the owner's values."""
    me = this_rank()
    outgoing: ByRank = defaultdict(list)
    incoming: ByRank = defaultdict(list)
    for binding in bindings:
        local = binding.local.detach()
        if not binding.is_mine:
            incoming[binding.owner] += [local[index] for _, index in binding.boxes[me]]
            continue
        whole = binding.proxy.detach()
        views: dict[Box, Tensor] = {}  # one object for all replicas, so that it is packed once
        for rank, boxes in binding.boxes.items():
            for box, index in boxes:
                if rank != me:
                    outgoing[rank].append(views.setdefault(box, whole[box.slices]))
                elif whole.data_ptr() != local.data_ptr():
                    local[index] = whole[box.slices]
    _exchange(holders, outgoing, incoming)


def lend_gradients(
    holders: Group, bindings: Iterable[tuple[Owned, Status]], lender: int, joined: set[int]
) -> None:
    """Send gradients to owners that have run out of inputs, where DDP no longer writes them."""
    me = this_rank()
    outgoing: ByRank = defaultdict(list)
    incoming: ByRank = defaultdict(list)
    sparse = []
    for binding, status in bindings:
        if binding.owner not in joined:
            continue
        if binding.is_mine:
            binding.param.grad = torch.empty_like(binding.param) if status >= Status.DENSE else None
        if status < Status.DENSE or not binding.param.numel():
            continue
        if me == lender:
            outgoing[binding.owner].append(_local_gradient(binding).to_dense())
        elif binding.is_mine and binding.param.grad is not None:
            incoming[lender].append(binding.param.grad)
            if status is Status.SPARSE:
                sparse.append(binding.param)
    _exchange(holders, outgoing, incoming)
    for param in sparse:
        assert param.grad is not None
        param.grad = param.grad.to_sparse(1)


def _exchange(holders: Group, outgoing: ByRank, incoming: ByRank) -> None:
    transport = open_transport("collective", holders.ranks, current_device(), "optimizer")
    sends, receives = (
        {holders.ranks.index(rank): tensors for rank, tensors in each.items()}
        for each in (outgoing, incoming)
    )
    transport.exchange(sends, receives).wait()


def aligned(gradient: Tensor) -> Tensor:
    """Accelerators order a sum by its input's alignment, so start where a new tensor would."""
    return gradient.clone() if gradient.storage_offset() else gradient


def _local_gradient(binding: Owned) -> Tensor:
    with internals.without_overrides():
        gradient = gradient_of(binding.param)
    if gradient is None:
        return torch.zeros_like(binding.local, requires_grad=False)
    return marks.local(gradient).detach().to_dense()
