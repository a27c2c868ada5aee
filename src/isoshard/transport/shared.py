"""Shared memory, for CPU ranks of one host.

The memory is anonymous (`memfd`), so it goes when its last user does, however that ends, and the
size of /dev/shm doesn't matter.
"""

import ctypes
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from isoshard.layout import cuts
from isoshard.runtime.errors import MismatchError
from isoshard.transport import links
from isoshard.transport.base import ByPeer, Consumer, Handle, Landing, Transport
from isoshard.transport.group import Group

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


def available(group: Group) -> bool:
    linux = sys.platform == "linux" and os.path.isdir("/proc/self/fd")
    return linux and group.on_one_host and group.size <= links.MAX_RANKS


class Shared(Transport):
    """Each rank copies what it sends into a staging buffer, where the others read it.

    Note [Two buffers]: a rank finishes transfer k-1 before it starts k, and announces k once it is
    staged. So when it has heard all ranks announce k-1, all have finished reading k-2, whose
    buffer it can overwrite.
    """

    def __init__(self, group: Group, purpose: str, device: torch.device) -> None:
        super().__init__(group, purpose, device)
        connected = links.Clique.of(group.job, self.index, group.gather)
        if connected is None:
            raise OSError("Can't open Unix sockets between the ranks. Pass transport='p2p'.")
        self._links = connected
        self._buffers = [[_Staging(file) for file in self._share()] for _ in range(2)]
        self._previous = Handle()

    def gather(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> Handle:
        def read(staged: list[list[Tensor]]) -> None:
            for whole, pieces in zip(wholes, self._with_own(staged, parts), strict=True):
                for place, piece in zip(whole.view(self.size, -1), pieces, strict=True):
                    place.copy_(piece)

        return self._transfer([[part] for part in parts], lambda peer: 0, read)

    def scatter(self, wholes: Sequence[Tensor], consume: Consumer, landing: Landing) -> Handle:
        def position(peer: int) -> int:
            return self.index - (peer < self.index)

        outgoing = [list(whole.view(self.size, -1).unbind()) for whole in wholes]
        own = [parts.pop(self.index) for parts in outgoing]
        if landing.ordered:
            return self._transfer(outgoing, position, lambda it: consume(self._with_own(it, own)))
        handle = self._transfer(outgoing, position, consume)
        consume([[part] for part in own])  # at once, so that the wholes can be freed
        return handle

    def exchange(self, outgoing: ByPeer, incoming: ByPeer) -> Handle:
        self._previous.wait()  # see Note [Two buffers]
        self._buffers.reverse()
        buffers, mine = self._buffers[0], self._buffers[0][self.index]
        table = _aligned(8 * (self.size + 1))  # the buffer begins with its `edges`
        lengths = (_offsets(outgoing.get(peer, ()), 0)[-1] for peer in range(self.size))
        edges = list(itertools.accumulate(lengths, initial=table))
        mine.reserve(edges[-1], grow=True)
        mine.at(0, len(edges), torch.int64).numpy()[:] = edges
        for peer, tensors in outgoing.items():
            for tensor, offset in zip(tensors, _offsets(tensors, edges[peer]), strict=False):
                mine.like(offset, tensor).copy_(tensor.detach())
        announced = self.group.watch(self._links.exchange, edges[-1].to_bytes(8))
        incoming = {peer: list(incoming.get(peer, ())) for peer in range(self.size)}

        def finish() -> None:
            for peer, nbytes in enumerate(self.group.watch(announced)):
                buffers[peer].reserve(int.from_bytes(nbytes))
                start, end = buffers[peer].at(8 * self.index, 2, torch.int64).tolist()
                *offsets, expected = _offsets(incoming[peer], start)
                if end != expected:
                    sender = self.group.ranks[peer]
                    raise MismatchError(f"Rank {sender} sent other sizes than this rank expects.")
                for tensor, offset in zip(incoming[peer], offsets, strict=True):
                    tensor.detach().copy_(buffers[peer].like(offset, tensor))

        self._previous = Handle(finish)
        return self._previous

    def _all_reduce(self, tensor: Tensor) -> Handle:
        def read(staged: list[list[Tensor]]) -> None:
            # From rank 2 on, `tensor` is overwritten before its turn to be added.
            own = tensor.clone() if self.index > 1 else tensor
            first, second, *rest = self._with_own(staged, [own])[0]
            torch.add(first, second, out=tensor)
            for piece in rest:
                tensor.add_(piece)

        return self._transfer([[tensor]], lambda peer: 0, read)

    def common_memory(self, nbytes: int) -> torch.UntypedStorage:
        files = self._share()
        try:
            os.ftruncate(files[0], max(nbytes, 1))  # the same size from every rank: no race
            return _map(files[0], max(nbytes, 1))
        finally:
            for file in files:
                os.close(file)

    def abort(self) -> None:
        self._links.abort()

    def close(self) -> None:
        self._links.close()
        for staging in itertools.chain(*self._buffers):
            os.close(staging.file)

    def _share(self) -> list[int]:
        return self.group.watch(self._links.share, _anonymous_file())

    def _with_own(self, staged: list[list[Tensor]], own: Sequence[Tensor]) -> list[list[Tensor]]:
        pairs = zip(staged, own, strict=True)
        return [[*pieces[: self.index], part, *pieces[self.index :]] for pieces, part in pairs]

    def _transfer(
        self,
        outgoing: list[list[Tensor]],
        position: Callable[[int], int],
        read: Callable[[list[list[Tensor]]], None],
    ) -> Handle:
        """Stage `outgoing[i]`, then give `read` the piece at `position(peer)` of each peer's."""
        self._previous.wait()  # see Note [Two buffers]
        self._buffers.reverse()
        buffers = self._buffers[0]
        kinds = [(pieces[0].numel(), pieces[0].dtype) for pieces in outgoing]
        strides = [_aligned(pieces[0].nbytes) for pieces in outgoing]
        lengths = (stride * len(pieces) for stride, pieces in zip(strides, outgoing, strict=True))
        *starts, nbytes = itertools.accumulate(lengths, initial=0)
        places = list(zip(starts, strides, kinds, strict=True))
        buffers[self.index].reserve(nbytes, grow=True)
        for pieces, (start, stride, kind) in zip(outgoing, places, strict=True):
            for place, piece in enumerate(pieces):
                buffers[self.index].at(start + place * stride, *kind).copy_(piece)
        announcement = sum(pieces[0].nbytes for pieces in outgoing).to_bytes(8)
        announced = self.group.watch(self._links.exchange, announcement)

        def finish() -> None:
            if len(set(sizes := self.group.watch(announced))) > 1:
                by_rank = dict(zip(self.group.ranks, map(int.from_bytes, sizes), strict=True))
                raise MismatchError(f"Ranks must send equal sizes; bytes by rank: {by_rank}.")
            peers = [(b, position(peer)) for peer, b in enumerate(buffers) if peer != self.index]
            for buffer, _ in peers:
                buffer.reserve(nbytes)
            read(
                [
                    [buffer.at(start + place * stride, *kind) for buffer, place in peers]
                    for start, stride, kind in places
                ]
            )

        self._previous = Handle(finish)
        return self._previous


class _Staging:
    """A buffer that its owner grows and writes, and its peers read."""

    def __init__(self, file: int) -> None:
        self.file = file
        self._memory = torch.UntypedStorage(0)

    def reserve(self, nbytes: int, *, grow: bool = False) -> None:
        if nbytes > self._memory.nbytes():
            if grow:
                os.ftruncate(self.file, nbytes)
            self._memory = _map(self.file, nbytes)

    def at(self, offset: int, numel: int, dtype: torch.dtype) -> Tensor:
        empty = torch.empty(0, dtype=dtype, device="cpu")
        return empty.set_(self._memory, offset // dtype.itemsize, (numel,), (1,))

    def like(self, offset: int, tensor: Tensor) -> Tensor:
        return self.at(offset, tensor.numel(), tensor.dtype).view(tensor.shape)


def _anonymous_file() -> int:
    """conda's builds of Python lack `os.memfd_create`."""
    file = ctypes.CDLL(None, use_errno=True).memfd_create(b"isoshard", _CLOSE_ON_EXEC)
    if file < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return file


def _aligned(nbytes: int) -> int:
    return cuts.round_up(nbytes, cuts.ALIGNMENT)


def _offsets(tensors: Sequence[Tensor], start: int) -> list[int]:
    """Where each tensor is staged, and where the last one ends."""
    return list(itertools.accumulate((_aligned(t.nbytes) for t in tensors), initial=start))


def _map(file: int, nbytes: int) -> torch.UntypedStorage:
    # Unlike Python's mmap, this keeps no descriptor open, so their number stays fixed.
    storage = torch.UntypedStorage.from_file(f"/proc/self/fd/{file}", shared=True, nbytes=nbytes)
    return cast(torch.UntypedStorage, storage)
