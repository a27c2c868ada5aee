"""A binding ties a parameter to its `proxy`, the tensor that the wrapped optimizer is given.

Note [Vector tails]: a CPU kernel handles the last elements of a tensor, those that don't fill a
vector register, with other instructions than the rest. Fused optimizers, and most arithmetic in 16
bits, round differently there. A shard ends elsewhere than the whole tensor, so under `exact` a
fused kernel steps a copy (`Padded`), and in other cases one rank steps the whole tensor (`Owned`).
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.layout import cuts
from isoshard.layout.placement import Placement
from isoshard.optim.entries import Slot, Stored
from isoshard.runtime import marks
from isoshard.runtime.marks import this_rank
from isoshard.sharding import origin_of

# No vector register is wider, and fused kernels divide a tensor between threads by this many.
_VECTOR_BYTES = 64


class Binding(Slot):
    """This rank's elements of a parameter, which the optimizer updates where they are."""

    owner: int | None = None
    round = 0

    def __init__(self, param: Tensor, placement: Placement, group: int, index: int) -> None:
        super().__init__(param, group, None)
        self.placement, self.index, self.proxy = placement, index, self.local

    def release(self) -> None:
        """Let go of the parameter's old memory. The state stays readable."""
        old, self.local = self.local, torch.empty_like(self.local, device="meta")
        if self.proxy is old:
            state, self.state = self.state, {}
            self.proxy = self.local
            self.state = state

    def open(self) -> None:
        """Give the proxy its memory, and its values if they are on this rank."""

    def close(self) -> None:
        """Free what `open` took."""


class Padded(Binding):
    """A copy of a shard, padded with zeros so that it fills vectors as in the whole tensor."""

    def __init__(
        self, param: Tensor, placement: Placement, group: int, index: int, start: int, length: int
    ) -> None:
        super().__init__(param, placement, group, index)
        self._start, self._length = start, length
        self._placeholder = self.local.new_zeros(()).expand(length)
        self.proxy = self._placeholder.detach()

    def open(self) -> None:
        self.proxy.data = self.pad(self.local)

    def close(self) -> None:
        self.proxy.grad = None
        self.proxy.data = self._placeholder

    def pad(self, values: Tensor) -> Tensor:
        result = self._blank(values.dtype)
        self._own_part(result).copy_(values)
        return result

    def write_back(self) -> None:
        self.local.copy_(self._own_part(self.proxy))

    def _blank(self, dtype: torch.dtype) -> Tensor:
        return self.local.new_zeros(self._length, dtype=dtype)

    def _own_part(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.local.shape, self.local.stride(), self._start)


class Owned(Binding):
    """A whole tensor on one rank. If it is cut, it is whole only while it is being stepped."""

    owner: int

    def __init__(
        self, param: Tensor, placement: Placement, group: int, index: int, owner: int, round: int
    ) -> None:
        super().__init__(param, placement, group, index)
        self.owner, self.round = owner, round
        self.is_mine = owner == this_rank()
        origin, self._strides = origin_of(param), self.local.stride()
        if sliced := marks.split_of(param) is not None:
            self._strides = torch.empty(placement.shape, device="meta").stride()
        elif origin is not None:
            self._strides = origin.strides
        self.is_copied = sliced or placement.is_cut or self._strides != self.local.stride()
        self._has_copy = self.is_copied or origin is not None
        if self.is_mine and self._has_copy:
            self._placeholder = self.local.new_zeros(()).expand(placement.shape)
            self.proxy = nn.Parameter(self._placeholder, self.param.requires_grad)
            own = {k: v for k, v in vars(self.param).items() if not k.startswith("_isoshard")}
            vars(self.proxy).update(own)
        self.sources = placement.sources(owner)
        peers = placement.ranks if self.is_mine else [this_rank()]
        self.boxes = {rank: placement.part(rank).boxes() for rank in peers}

    def open(self) -> None:
        if self.is_mine and self._has_copy:
            self.proxy.data = self._blank(self.local.dtype) if self.is_copied else self.local
            self.proxy.requires_grad_(self.param.requires_grad)

    def close(self) -> None:
        if self.is_mine and self._has_copy:
            self.proxy.grad = None
            self.proxy.data = self._placeholder

    def _blank(self, dtype: torch.dtype) -> Tensor:
        if not self.is_copied:
            return super()._blank(dtype)
        return self.local.new_empty_strided(self.placement.shape, self._strides, dtype=dtype)

    def _is_cut(self, key: str, value: Tensor) -> bool:
        return False

    def _read(self, entry: Stored) -> Tensor:
        return entry.read_whole()


def needs_owner(param: Tensor, placement: Placement, options: Mapping[str, Any]) -> bool:
    """Whether an elementwise optimizer must see the whole tensor. See Note [Vector tails]."""
    if marks.tails_matter(param, options):
        return True
    if not _minds_rounding(param, placement):
        return False
    if not options.get("fused"):
        return param.dtype not in (torch.float32, torch.float64)
    return not _keeps_order(param) and math.prod(placement.shape) % _lanes(param) != 0


def in_place(
    param: Tensor, placement: Placement, group: int, index: int, options: Mapping[str, Any]
) -> Binding:
    """The binding of a parameter that needs no owner."""
    binding = Binding(param, placement, group, index)
    count, lanes = binding.local.numel(), _lanes(param)
    if not (options.get("fused") and _minds_rounding(param, placement) and count):
        return binding
    start, length = 0, cuts.round_up(count, lanes)
    if _keeps_order(param):
        ((box, _),) = placement.part(this_rank()).boxes()
        first, total = box.start[0] * math.prod(box.shape[1:]), math.prod(placement.shape)
        if count % lanes or first + count > total - total % lanes:
            start = first % lanes
            length = min(cuts.round_up(first + count, lanes), total) - (first - start)
    return binding if length == count else Padded(param, placement, group, index, start, length)


def _minds_rounding(param: Tensor, placement: Placement) -> bool:
    origin = origin_of(param)
    return origin is not None and origin.exact and (placement.is_cut or not _keeps_order(param))


def _keeps_order(param: Tensor) -> bool:
    """Whether the local tensor is one run of the memory that one process would have."""
    origin = origin_of(param)
    return marks.split_of(param) is None and origin is not None and origin.strides == param.stride()


def _lanes(param: Tensor) -> int:
    return _VECTOR_BYTES // param.dtype.itemsize
