"""What the wrapped optimizer is given in place of a parameter: its `proxy`.

Note [Vector tails]: a CPU kernel handles the last elements of a tensor, those that don't fill a
vector register, with other instructions than the rest. Fused optimizers, and most arithmetic in 16
bits, round differently there. A shard has its own last elements, so under `exact` a fused kernel
gets a `Window`, and the other cases an owner.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isoshard.layout import cuts
from isoshard.optim import entries
from isoshard.optim.entries import Held, Stored
from isoshard.optim.holding import Holding, this_rank

# No vector register is wider, and fused kernels divide a tensor between threads by this many.
_VECTOR_BYTES = 64


class Piece:
    """This rank's elements of a parameter, which the optimizer updates where they are."""

    owner: int | None = None
    round = 0
    optimizer: Optimizer | None = None  # None on a rank that has no state for it

    def __init__(self, holding: Holding, group: int, index: int) -> None:
        self.holding = holding
        self.param = holding.param
        self.group, self.index = group, index
        self.proxy = self.local = holding.local

    @property
    def state(self) -> dict[str, Any]:
        return {} if self.optimizer is None else self.optimizer.state.get(self.proxy, {})

    def held(self) -> dict[str, Any]:
        return {
            key: Held(self._own_part(value).detach(), self.holding.shape, cut_like_param=True)
            if isinstance(value, Tensor)
            and entries.follows_param(key, value.shape, self.proxy.shape)
            else entries.held_whole(value)
            for key, value in self.state.items()
        }

    def read(self, saved: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """`saved` as the optimizer would hold it for the proxy."""
        state = {}
        for key, entry in saved.items():
            shape = self.holding.shape
            if isinstance(entry, Stored) and entries.follows_param(key, entry.shape, shape):
                state[key] = self._blank(entries.dtype_for(self.optimizer, entry, self.local))
                self._own_part(state[key]).copy_(self._read(entry))
            else:
                state[key] = entries.read_whole(self.optimizer, options, key, entry, self.local)
        return state

    def open(self) -> None:
        """Give the proxy its memory, and its values if they are on this rank."""

    def close(self) -> None:
        """Free what `open` took."""

    def _blank(self, dtype: torch.dtype) -> Tensor:
        return torch.empty_like(self.local, dtype=dtype, requires_grad=False)

    def _own_part(self, tensor: Tensor) -> Tensor:
        return tensor

    def _read(self, entry: Stored) -> Tensor:
        return entry.read_like_param()


class Window(Piece):
    """A shard, copied to the place that it has among the whole tensor's vectors, amid zeros."""

    def __init__(self, holding: Holding, group: int, index: int, start: int, length: int) -> None:
        super().__init__(holding, group, index)
        self._start, self._length = start, length
        self._nothing = self.local.new_zeros(()).expand(length)
        self.proxy = self._nothing.detach()

    def open(self) -> None:
        self.proxy.data = self.padded(self.local)

    def close(self) -> None:
        self.proxy.grad = None
        self.proxy.data = self._nothing

    def padded(self, values: Tensor) -> Tensor:
        result = self._blank(values.dtype)
        self._own_part(result).copy_(values)
        return result

    def write_back(self) -> None:
        self.local.copy_(self._own_part(self.proxy))

    def _blank(self, dtype: torch.dtype) -> Tensor:
        return self.local.new_zeros(self._length, dtype=dtype)

    def _own_part(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.local.shape, self.local.stride(), self._start)


class Owned(Piece):
    """A whole tensor on one rank. If it is cut, it is whole only while it is being stepped."""

    owner: int

    def __init__(self, holding: Holding, group: int, index: int, owner: int, round: int) -> None:
        super().__init__(holding, group, index)
        self.owner, self.round = owner, round
        self.is_mine = owner == this_rank()
        slot, self._strides = holding.slot, self.local.stride()
        if holding.split is not None:
            self._strides = torch.empty(holding.shape, device="meta").stride()
        elif slot is not None:
            self._strides = slot.strides
        self.is_copied = holding.is_cut or self._strides != self.local.stride()
        if self.is_mine and (self.is_copied or slot is not None):
            self._nothing = self.local.new_zeros(()).expand(holding.shape)
            values = self._nothing if self.is_copied else self.local
            self.proxy = nn.Parameter(values, self.param.requires_grad)
            marks = {k: v for k, v in vars(self.param).items() if not k.startswith("_isoshard")}
            vars(self.proxy).update(marks)
        self.sources = holding.sources(owner)
        peers = holding.ranks if self.is_mine else [this_rank()]
        self.boxes = {rank: holding.boxes(rank) for rank in peers}

    def held(self) -> dict[str, Any]:
        return {key: entries.held_whole(value) for key, value in self.state.items()}

    def open(self) -> None:
        if self.is_mine and self.proxy is not self.param:
            self.proxy.data = self._blank(self.local.dtype) if self.is_copied else self.local
            self.proxy.requires_grad_(self.param.requires_grad)

    def close(self) -> None:
        if self.is_mine and self.proxy is not self.param:
            self.proxy.grad = None
            self.proxy.data = self._nothing

    def _blank(self, dtype: torch.dtype) -> Tensor:
        if not self.is_copied:
            return super()._blank(dtype)
        return self.local.new_empty_strided(self.holding.shape, self._strides, dtype=dtype)

    def _read(self, entry: Stored) -> Tensor:
        return entry.read_whole()


def needs_owner(holding: Holding, options: Mapping[str, Any]) -> bool:
    """Whether an elementwise optimizer must see the whole tensor. See Note [Vector tails]."""
    if not _minds_rounding(holding):
        return False
    if not options.get("fused"):
        return holding.local.dtype not in (torch.float32, torch.float64)
    return not _keeps_order(holding) and math.prod(holding.shape) % _lanes(holding) != 0


def in_place(holding: Holding, group: int, index: int, options: Mapping[str, Any]) -> Piece:
    """The piece of a parameter that needs no owner."""
    count, lanes = holding.local.numel(), _lanes(holding)
    if not (options.get("fused") and _minds_rounding(holding) and count):
        return Piece(holding, group, index)
    start, length = 0, cuts.round_up(count, lanes)
    if (slot := holding.slot) is not None and _keeps_order(holding):
        first = slot.cut.span(slot.route.shards.index)[0] * slot.cut.width
        if count % lanes or first + count > slot.cut.numel - slot.cut.numel % lanes:
            start = first % lanes
            length = min(cuts.round_up(first + count, lanes), slot.cut.numel) - (first - start)
    if length == count:
        return Piece(holding, group, index)
    return Window(holding, group, index, start, length)


def _minds_rounding(holding: Holding) -> bool:
    if (slot := holding.slot) is None or (engine := slot.engine()) is None:
        return False
    return engine.settings.exact and (holding.is_cut or not _keeps_order(holding))


def _keeps_order(holding: Holding) -> bool:
    """Whether the local tensor is one run of the memory that one process would have."""
    slot = holding.slot
    return holding.split is None and slot is not None and slot.strides == slot.cut.strides


def _lanes(holding: Holding) -> int:
    return _VECTOR_BYTES // holding.local.dtype.itemsize
