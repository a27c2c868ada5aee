"""Which ranks hold which elements of a parameter."""

from collections.abc import Iterable
from types import EllipsisType

import torch.distributed as dist
from torch import Tensor

from isoshard.layout import cuts
from isoshard.runtime import marks
from isoshard.sharding.parameter import Retired
from isoshard.sharding.slot import Slot, slot_of

Index = tuple[slice | EllipsisType, ...]
# Where a block of elements is in the whole tensor, and where in a rank's local one.
Box = tuple[Index, Index]


class Holding:
    """A parameter's `ranks`, as a grid of replicas × shards × tensor-parallel slices.

    A parameter that nothing has spread is whole on each of `replicas`.
    """

    def __init__(self, param: Tensor, replicas: tuple[int, ...]) -> None:
        self.param = param
        self.slot = slot = slot_of(param)
        self.split = marks.split_of(param)
        self.shape = tuple(marks.global_shape(param))
        self.ranks, self._shards, self._slices = replicas, 1, 1
        if slot is not None and (engine := slot.engine()) is not None:
            self.ranks = engine.topology.all_ranks
            self._shards, self._slices = slot.cut.parts, engine.topology.sizes["tensor"]
        elif self.split is not None:
            self.ranks, self._slices = self.split.ranks, len(self.split.ranks)
        self._spans = [] if self.split is None else self._spans_by_slice(self.split)
        self.is_cut = self._shards > 1 or (self.split is not None and len(self.split.ranks) > 1)

    @property
    def local(self) -> Tensor:
        return self.param if self.slot is None else self.slot.local

    @property
    def label(self) -> str:
        return f"`{self.slot.name}`" if self.slot else f"a parameter of shape {self.shape}"

    def sources(self, rank: int) -> tuple[int, ...]:
        """The ranks around `rank` whose local tensors make up the whole one, once."""
        place, replica = self.ranks.index(rank), self._shards * self._slices
        first = place - place % replica
        if self.split is None:
            return self.ranks[first + place % self._slices : first + replica : self._slices]
        return self.ranks[first : first + replica]

    def boxes(self, rank: int) -> list[Box]:
        """The elements that `rank` holds, leaving out empty blocks."""
        if 0 in self.shape:
            return []
        if not self.is_cut:
            return [((...,), (...,))]
        shard, index = divmod(self.ranks.index(rank), self._slices)
        rows = self.shape[0]
        if self.split is not None and self.split.dim == 0:
            rows = sum(stop - start for start, stop in self._spans[index])
        top, bottom = cuts.Cut((rows,), (1,), self._shards).span(shard % self._shards)
        if top == bottom:
            return []
        if self.split is None:
            return [((slice(top, bottom),), (...,))]
        boxes: list[Box] = []
        at = 0  # where the span starts in the rank's slice
        for start, stop in self._spans[index]:
            end = at + stop - start
            if self.split.dim and start < stop:
                between = (slice(None),) * (self.split.dim - 1)
                in_whole = slice(top, bottom), *between, slice(start, stop)
                boxes.append((in_whole, (slice(None), *between, slice(at, end))))
            elif (low := max(top, at)) < (high := min(bottom, end)):
                in_whole = (slice(start + low - at, start + high - at),)
                boxes.append((in_whole, (slice(low - top, high - top),)))
            at = end
        return boxes

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor of the parameter's shape in one process."""
        mine = whole if self.split is None else self.split.cut(whole)
        return mine if self.slot is None else self.slot.own_rows(mine)

    def _spans_by_slice(self, split: marks.Split) -> list[tuple[marks.Span, ...]]:
        first = self.ranks.index(this_rank()) // self._slices * self._slices
        peers = self.ranks[first : first + self._slices]
        if set(peers) != set(split.ranks):
            raise ValueError(
                f"{self.label} is tensor-parallel over ranks that are not the tensor axis of the "
                "mesh given to `shard`. Give both calls the same whole isoshard.mesh(...)."
            )
        return [split.spans[split.ranks.index(peer)] for peer in peers]


def this_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def at_rest(param: Tensor) -> Tensor:
    """The parameter that has the gradient, given any form in which a module may show it."""
    if type(param) is Retired:
        param.detach()  # raises, with the remedy
    slot = slot_of(param)
    return param if slot is None else slot.param


def complete_gradients(slots: Iterable[Slot], call: str) -> None:
    """Send what `no_sync` kept back, or raise inside a block. One slot of each model is enough."""
    for slot in slots:
        slot.param.grad  # noqa: B018 (the read is what completes it)
        if (engine := slot.engine()) is not None and (block := engine.session.block):
            raise RuntimeError(
                f"{call} was called inside `{block}`, where gradients are incomplete and other "
                "ranks may be reading the weights. Call it after the block."
            )
