"""The ranks that share one computation, and their collectives on tensors of any shape."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.runtime.device import current_job
from isoshard.runtime.marks import Span, Split
from isoshard.transport import Group, Handle, Landing, Pool, Transport, open_transport

GroupArgument = dist.ProcessGroup | None
# A result that holds its values once the handle has been waited for.
Started = tuple[Tensor, Handle]


def divide(length: int, parts: int) -> list[int]:
    """Lengths that differ by one at most, the longer ones first."""
    return [length // parts + (index < length % parts) for index in range(parts)]


def finish(started: Started) -> Tensor:
    started[1].wait()
    return started[0]


@dataclass(frozen=True)
class Peers:
    """Global `ranks`, in order. It holds no process group, so models that keep it can be copied.

    No collective writes to its input or returns a view. Where parts differ in length, `lengths`
    lists them, and they travel padded to the longest.
    """

    ranks: tuple[int, ...]
    via: str = "auto"

    @staticmethod
    def of(group: GroupArgument) -> "Peers":
        group = current_job().world if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a process group that has this rank, such as "
                f"mesh.get_group('tensor'), or None for all ranks; got {group!r}."
            )
        return Peers(tuple(dist.get_process_group_ranks(group)))

    @cached_property
    def index(self) -> int:
        return self.ranks.index(dist.get_rank())

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def channel(self) -> Group:
        return Group.of(self.ranks)

    def transport(self, device: torch.device) -> Transport:
        opened: dict[str, Transport] = current_job().once(self, dict)
        if device.type not in opened:
            opened[device.type] = open_transport(self.via, self.ranks, device, "parallel")
        return opened[device.type]

    def tell(self, *numbers: int) -> list[list[int]]:
        """For each of these non-negative numbers, every rank's. No device is waited for."""
        table = np.zeros((len(numbers), self.size), np.int64)
        channel = self.channel
        table.T[slice(None) if channel.simulated else self.index] = numbers
        return channel.maximum(table.ravel()).reshape(table.shape).tolist()

    def split(self, dim: int, sections: Sequence[Sequence[int]]) -> Split:
        """The cut that gives rank r `sections[i][r]` entries of each section i of `dim`."""
        edges = itertools.accumulate(itertools.chain(*sections), initial=0)
        spans: list[Span] = list(itertools.pairwise(edges))
        return Split(dim, self.ranks, tuple(tuple(spans[r :: self.size]) for r in range(self.size)))

    def own(self, whole: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
        """This rank's part, as a view."""
        return whole.narrow(dim, sum(lengths[: self.index]), lengths[self.index])

    def all_reduce(self, tensor: Tensor) -> Started:
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        return total, self.transport(total.device).all_reduce(total.view(-1))

    def gather(self, part: Tensor, dim: int, lengths: Sequence[int]) -> Started:
        whole = part.new_empty(_resized(part, dim, sum(lengths)))
        sent = _padded(part.detach(), dim, max(lengths))
        direct = _is_stacked(whole, dim, lengths)
        received = whole if direct else sent.new_empty(self.size, *sent.shape)
        handle = self.transport(part.device).gather([received.view(-1)], [sent.view(-1)])

        def unpack() -> None:
            handle.wait()
            pieces = [p.narrow(dim, 0, n) for p, n in zip(received, lengths, strict=True)]
            torch.cat(pieces, dim, out=whole.detach())

        return whole, handle if direct else Handle(unpack)

    def reduce_scatter(self, whole: Tensor, dim: int, lengths: Sequence[int]) -> Started:
        part = whole.new_empty(_resized(whole, dim, lengths[self.index]))
        total, sent = part.detach(), whole.detach().contiguous()
        if not _is_stacked(whole, dim, lengths):
            sent = torch.stack([_padded(p, dim, max(lengths)) for p in sent.split(lengths, dim)])
        shape, blank = _resized(whole, dim, max(lengths)), True

        def add(received: list[list[Tensor]]) -> None:
            nonlocal blank
            for padded in received[0]:
                piece = padded.view(shape).narrow(dim, 0, total.shape[dim])
                (total.copy_ if blank else total.add_)(piece)
                blank = False

        transport = self.transport(whole.device)
        return part, transport.scatter([sent.view(-1)], add, Landing(Pool()))

    def all_to_all(self, pieces: Sequence[Tensor], dim: int, lengths: Sequence[int]) -> Tensor:
        """Send `pieces[r]` to rank r, and join along `dim` what the ranks send here.

        Pieces differ only in their length along -2, the tokens, which `lengths` bounds. Those
        that arrive are as long as their sender's if `dim` is -2, and else as this rank's.
        """
        sent = torch.stack([_padded(piece.detach(), -2, max(lengths)) for piece in pieces])
        kept = lengths if dim == -2 else [lengths[self.index]] * self.size
        joined: list[Tensor] = []

        def join(received: list[list[Tensor]]) -> None:
            pairs = zip(received[0], kept, strict=True)
            joined.append(torch.cat([p.view_as(sent[0]).narrow(-2, 0, n) for p, n in pairs], dim))

        self.transport(sent.device).scatter(
            [sent.view(-1)], join, Landing(Pool(), ordered=True)
        ).wait()
        return joined[0]

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        return finish(self.gather(tensor.unsqueeze(0), 0, [1] * self.size))


def _resized(tensor: Tensor, dim: int, length: int) -> list[int]:
    shape = list(tensor.shape)
    shape[dim] = length
    return shape


def _padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    if missing := length - tensor.shape[dim]:
        tensor = torch.cat([tensor, tensor.new_zeros(_resized(tensor, dim, missing))], dim)
    return tensor.contiguous()


def _is_stacked(whole: Tensor, dim: int, lengths: Sequence[int]) -> bool:
    """Whether the parts of a contiguous `whole` are equal runs of its memory."""
    return min(lengths) == max(lengths) and whole.shape[:dim].numel() == 1
