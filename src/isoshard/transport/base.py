"""The interface of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.layout import cuts
from isoshard.runtime import internals
from isoshard.runtime.device import accelerator_in_use, current_device
from isoshard.runtime.streams import Inline
from isoshard.transport.group import Group
from isoshard.transport.pool import Pool

# The addends of this rank's part of a tensor: a list, or the rows of a matrix.
Addends = list[Tensor] | Tensor
# It is given those of each tensor in a `scatter`.
Consumer = Callable[[Sequence[Addends]], None]
# For the index of each peer, the tensors to send to it or to fill from it.
ByPeer = Mapping[int, Sequence[Tensor]]

# The dtypes that every backend can add.
SUMMABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.int64)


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

    receives_sums = False  # an unordered `scatter` brings one addend, and not one from each rank

    def __init__(self, group: Group, purpose: str, device: torch.device) -> None:
        self.group = group
        self.device = device
        self.size = group.size
        self.index = group.index
        self._purpose = purpose
        self._connected = group.size == 1

    @abstractmethod
    def gather(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> Handle:
        """Fill each whole with all ranks' parts. A part may be its own place in the whole."""

    @abstractmethod
    def scatter(self, wholes: Sequence[Tensor], consume: Consumer, landing: Landing) -> Handle:
        """Bring all ranks' values for this rank's part of each whole to `consume`.

        The addends are valid only during the call, which is made by `wait` at the latest.
        """

    def connect(self) -> None:
        """Open the backend's communicator, which takes memory outside torch's cache. Collective."""
        if not self._connected:
            Transport._all_reduce(self, torch.zeros(1, device=self.device)).wait()
            self._connected = True

    def exchange(self, outgoing: ByPeer, incoming: ByPeer) -> Handle:
        """Send `outgoing[i]` to the rank with index i, and fill `incoming[i]` from it.

        Both ends list tensors of the same sizes and dtypes, in the same order. They may have any
        shape, strides and device, and be empty. A rank may be its own peer. One that has
        nothing to move makes the call too.
        """
        self.connect()  # NCCL needs all ranks in a communicator's first call; sends may omit some
        own = zip(incoming.get(self.index, ()), outgoing.get(self.index, ()), strict=True)
        for place, tensor in own:
            place.detach().copy_(tensor.detach().reshape(place.shape))
        operations, packed = [], []
        for peer in sorted(incoming.keys() - {self.index}):
            for batch in _batches(incoming[peer]):
                buffer = batch[0]
                if not self._travels_as_is(batch):
                    buffer = buffer.new_empty(sum(map(Tensor.numel, batch)), device=self.device)
                    packed.append((batch, buffer))
                operations.append(self._operation(dist.irecv, buffer, peer))
        messages: dict[tuple[int, ...], list[Tensor]] = {}  # packed once, if several peers get them
        for peer in sorted(outgoing.keys() - {self.index}):
            if (key := tuple(map(id, outgoing[peer]))) not in messages:
                messages[key] = list(map(self._pack, _batches(outgoing[peer])))
            operations += [self._operation(dist.isend, each, peer) for each in messages[key]]

        def unpack() -> None:
            for batch, buffer in packed:
                pieces = buffer.split(list(map(Tensor.numel, batch)))
                for tensor, piece in zip(batch, pieces, strict=True):
                    tensor.copy_(piece.view_as(tensor))

        moves = operations and not internals.faking()
        works = self.group.watch(dist.batch_isend_irecv, operations) if moves else []
        return self._handle(works, [each.tensor for each in operations], unpack)

    def all_reduce(self, tensor: Tensor) -> Handle:
        """Replace `tensor` by its sum over the ranks, with the same bits on all."""
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor).view(-1)
        if tensor.dtype in SUMMABLE:
            return self._all_reduce(tensor)
        wide = tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)
        handle = self._all_reduce(wide)

        def narrow() -> None:
            handle.wait()
            tensor.copy_(wide)

        return Handle(narrow)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrite `tensor` with that of the rank with index `source`."""
        raw = internals.as_bytes(tensor)  # backends know only the common dtypes
        self.group.watch(dist.broadcast, raw, group=self._process_group, group_src=source)

    @property
    def prefers_sums(self) -> bool:
        """Whether adding on the way loads the slowest link less than sending every addend does."""
        return False

    def side_stream(self, purpose: str) -> Inline:
        """Where to do the work around transfers."""
        return Inline()

    def common_memory(self, nbytes: int) -> torch.UntypedStorage | None:
        """Zeroed memory that all the ranks see, if this transport has any. Collective."""
        return None

    def _all_reduce(self, tensor: Tensor) -> Handle:
        work = self.group.watch(dist.all_reduce, tensor, **self._asynchronous)
        return self._handle([work], [tensor])

    @cached_property
    def _process_group(self) -> dist.ProcessGroup:
        # An accelerator's backend doesn't take host tensors.
        backend = "" if self.device.type == current_device().type else dist.Backend.GLOO
        if not (backend or self.group.simulated) and (accelerator := accelerator_in_use()):
            accelerator.empty_cache()  # it may hold all the memory, and the backend needs some
        group = self.group
        return group.watch(group.job.process_group, group.ranks, self._purpose, backend)

    def _travels_as_is(self, batch: Sequence[Tensor]) -> bool:
        first = batch[0]
        plain = first.is_contiguous() and not (first.is_conj() or first.is_neg())
        return len(batch) == 1 and plain and first.device.type == self.device.type

    def _pack(self, batch: Sequence[Tensor]) -> Tensor:
        if self._travels_as_is(batch):
            return batch[0]
        return torch.cat([tensor.flatten().to(self.device) for tensor in batch])

    def _operation(self, way: Callable[..., Any], tensor: Tensor, peer: int) -> dist.P2POp:
        raw = internals.as_bytes(tensor)
        return dist.P2POp(way, raw, group=self._process_group, group_peer=peer)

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


def _batches(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """One list for each message: small tensors of one dtype travel together, large ones alone."""
    small: dict[torch.dtype, list[Tensor]] = {}
    large = []
    for tensor in map(Tensor.detach, tensors):
        if tensor.nbytes >= cuts.ALONE_BYTES:
            large.append([tensor])
        elif tensor.numel():
            small.setdefault(tensor.dtype, []).append(tensor)
    return [*small.values(), *large]
