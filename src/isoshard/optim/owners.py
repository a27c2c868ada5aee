"""Moving tensors to their owners and back."""

from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum

import torch
from torch import Tensor

from isoshard.layout.boxes import Box
from isoshard.optim.pieces import Owned
from isoshard.optim.team import Mail, Team
from isoshard.runtime import internals, marks
from isoshard.runtime.marks import this_rank


class Status(IntEnum):
    """A parameter's, on the rank where it is highest."""

    FROZEN = 0
    UNUSED = 1
    DENSE = 2
    SPARSE = 3


def status_of(piece: Owned) -> Status:
    with internals.without_overrides():
        if (gradient := piece.param.grad) is None:
            return Status.UNUSED if piece.param.requires_grad else Status.FROZEN
        return Status.SPARSE if gradient.is_sparse else Status.DENSE


def bring(team: Team, pieces: Iterable[tuple[Owned, Status]]) -> None:
    """Give the owners' proxies their whole values and gradients."""
    me = this_rank()
    outgoing: Mail = defaultdict(list)
    incoming: Mail = defaultdict(list)
    for piece, status in pieces:
        piece.open()
        if me not in piece.sources or (piece.is_mine and piece.proxy is piece.param):
            continue
        if piece.local.is_meta:
            continue
        parts = [piece.local.detach()]
        if status >= Status.DENSE:
            parts.append(_local_gradient(piece))
        if not piece.is_mine:
            outgoing[piece.owner] += [part[at] for part in parts for _, at in piece.boxes[me]]
        elif not piece.is_copied:
            piece.proxy.grad = parts[1] if status >= Status.DENSE else None
        else:
            wholes = [piece.proxy.detach()]
            if status >= Status.DENSE:
                piece.proxy.grad = gradient = torch.empty_like(wholes[0])
                wholes.append(gradient)
            for whole, part in zip(wholes, parts, strict=True):
                for rank in piece.sources:
                    for box, index in piece.boxes[rank]:
                        if rank == me:
                            whole[box.slices] = part[index]
                        else:
                            incoming[rank].append(whole[box.slices])
    team.exchange(outgoing, incoming)


def send_back(team: Team, pieces: Iterable[Owned]) -> None:
    """Give every rank that holds a part of these tensors the owner's values."""
    me = this_rank()
    outgoing: Mail = defaultdict(list)
    incoming: Mail = defaultdict(list)
    for piece in pieces:
        local = piece.local.detach()
        if not piece.is_mine:
            incoming[piece.owner] += [local[index] for _, index in piece.boxes[me]]
            continue
        whole = piece.proxy.detach()
        views: dict[Box, Tensor] = {}  # one object for all replicas, so that it is packed once
        for rank, boxes in piece.boxes.items():
            for box, index in boxes:
                if rank != me:
                    outgoing[rank].append(views.setdefault(box, whole[box.slices]))
                elif whole.data_ptr() != local.data_ptr():
                    local[index] = whole[box.slices]
    team.exchange(outgoing, incoming)


def lend_gradients(
    team: Team, pieces: Iterable[tuple[Owned, Status]], lender: int, joined: set[int]
) -> None:
    """Send gradients to owners that have run out of inputs, where DDP no longer writes them."""
    me = this_rank()
    outgoing: Mail = defaultdict(list)
    incoming: Mail = defaultdict(list)
    sparse = []
    for piece, status in pieces:
        if piece.owner not in joined:
            continue
        if piece.is_mine:
            piece.param.grad = torch.empty_like(piece.param) if status >= Status.DENSE else None
        if status < Status.DENSE or not piece.param.numel():
            continue
        if me == lender:
            outgoing[piece.owner].append(_local_gradient(piece).to_dense())
        elif piece.is_mine and piece.param.grad is not None:
            incoming[lender].append(piece.param.grad)
            sparse += [piece.param] * (status is Status.SPARSE)
    team.exchange(outgoing, incoming)
    for param in sparse:
        assert param.grad is not None
        param.grad = param.grad.to_sparse(1)


def _local_gradient(piece: Owned) -> Tensor:
    with internals.without_overrides():
        gradient = piece.param.grad
    if gradient is None:
        return torch.zeros_like(piece.local, requires_grad=False)
    return marks.local(gradient).detach().to_dense()
