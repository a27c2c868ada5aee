"""Collectives on tensors of any shape, outside autograd.

None writes to its input or returns a view of it. `lengths` lists every rank's length along `dim`.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_job
from isoshard.runtime.errors import MismatchError
from isoshard.runtime.marks import Slicing, Span
from isoshard.transport import Addends, Group, Handle, Landing, Pool, Transport, open_transport

# A result that holds its values once the handle has been waited for.
Pending = tuple[Tensor, Handle]


def ranks_of(group: dist.ProcessGroup | None) -> tuple[int, ...]:
    """The global ranks of a `group` argument, in order."""
    group = current_job().world if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            "group must be a process group that has this rank, such as "
            f"mesh.get_group('tensor'), or None for all ranks; got {group!r}."
        )
    return tuple(dist.get_process_group_ranks(group))


def transport(group: Group, device: torch.device, via: str = "auto") -> Transport:
    opened: dict[object, Transport] = group.job.once("parallel transports", dict)
    if (key := (group.ranks, device.type, via)) not in opened:
        opened[key] = open_transport(via, group.ranks, device, "parallel")
    return opened[key]


def divide(length: int, parts: int) -> list[int]:
    """Lengths that differ by one at most, the longer ones first."""
    return [length // parts + (index < length % parts) for index in range(parts)]


def split_between(ranks: tuple[int, ...], dim: int, sections: Sequence[Sequence[int]]) -> Slicing:
    """The cut that gives `ranks[r]` the length `sections[i][r]` of each section i of `dim`."""
    edges = itertools.accumulate(itertools.chain(*sections), initial=0)
    spans: list[Span] = list(itertools.pairwise(edges))
    return Slicing(dim, ranks, tuple(tuple(spans[r :: len(ranks)]) for r in range(len(ranks))))


@never_compiled
def lengths_of(part: Tensor, group: Group, dim: int) -> list[int]:
    """Every rank's length along `dim`. Asking every time lets lengths change between calls."""
    other_sizes = list(part.shape)
    lengths, digests = group.table(other_sizes.pop(dim), abs(hash(tuple(other_sizes))) >> 1)
    if len(set(digests)) > 1:
        raise MismatchError(
            f"Ranks can gather along dimension {dim} only if their other sizes are equal; they "
            f"have the shapes {group.gather(list(part.shape))}."
        )
    return lengths


def own_part(whole: Tensor, group: Group, dim: int, lengths: Sequence[int]) -> Tensor:
    """This rank's part, as a view."""
    return whole.narrow(dim, sum(lengths[: group.index]), lengths[group.index])


def wait(pending: Pending) -> Tensor:
    pending[1].wait()
    return pending[0]


def all_reduce(tensor: Tensor, group: Group, via: str = "auto") -> Pending:
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    return total, transport(group, total.device, via).all_reduce(total.view(-1))


def all_gather(
    part: Tensor, group: Group, dim: int, lengths: Sequence[int], via: str = "auto"
) -> Pending:
    whole = part.new_empty(_resized(part, dim, sum(lengths)))
    sent = _padded(part.detach(), dim, max(lengths))
    in_place = _parts_are_contiguous(whole, dim, lengths)
    received = whole if in_place else sent.new_empty(group.size, *sent.shape)
    handle = transport(group, part.device, via).gather([received.view(-1)], [sent.view(-1)])

    def unpack() -> None:
        handle.wait()
        pieces = [p.narrow(dim, 0, n) for p, n in zip(received, lengths, strict=True)]
        torch.cat(pieces, dim, out=whole.detach())

    return whole, handle if in_place else Handle(unpack)


def reduce_scatter(
    whole: Tensor, group: Group, dim: int, lengths: Sequence[int], via: str = "auto"
) -> Pending:
    part = whole.new_empty(_resized(whole, dim, lengths[group.index]))
    total, sent = part.detach(), whole.detach().contiguous()
    if not _parts_are_contiguous(whole, dim, lengths):
        sent = torch.stack([_padded(p, dim, max(lengths)) for p in sent.split(lengths, dim)])
    shape, first = _resized(whole, dim, max(lengths)), True

    def add(received: Sequence[Addends]) -> None:
        nonlocal first
        for padded in received[0]:
            piece = padded.view(shape).narrow(dim, 0, total.shape[dim])
            (total.copy_ if first else total.add_)(piece)
            first = False

    return part, transport(group, whole.device, via).scatter([sent.view(-1)], add, Landing(Pool()))


def stack(tensor: Tensor, group: Group) -> Tensor:
    """Every rank's tensor, along a new first dimension."""
    return wait(all_gather(tensor.unsqueeze(0), group, 0, [1] * group.size))


def _resized(tensor: Tensor, dim: int, length: int) -> list[int]:
    shape = list(tensor.shape)
    shape[dim] = length
    return shape


def _padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    if missing := length - tensor.shape[dim]:
        tensor = torch.cat([tensor, tensor.new_zeros(_resized(tensor, dim, missing))], dim)
    return tensor.contiguous()


def _parts_are_contiguous(whole: Tensor, dim: int, lengths: Sequence[int]) -> bool:
    """Whether the parts of a contiguous `whole` are equal runs of its memory."""
    return min(lengths) == max(lengths) and whole.shape[:dim].numel() == 1
