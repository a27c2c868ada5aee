"""Tensors that share values with another: aliases of a weight, and views that cross the cut."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from isoshard.runtime import internals
from isoshard.runtime.marks import MANAGED
from isoshard.tensor import rows

# Attributes of a tensor.
WEIGHT = "_isoshard_weight"  # a weak reference to the `ManagedWeight` whose memory it has
COUNTED = "_isoshard_counted"  # whether autograd must hear of writes to it. Those to `.data` don't
COPY = "_isoshard_copy"  # the `WholeCopy` that it is a view of


class ManagedWeight(Protocol):
    """What this package asks of a `ManagedParam`."""

    aliases: "weakref.WeakValueDictionary[int, Tensor]"

    @property
    def version(self) -> int: ...

    def before_write(self) -> None:
        """Raise if the shard may not be written to now."""

    def after_write(self) -> None:
        """Count a write."""


def weight_of(tensor: Any) -> ManagedWeight | None:
    reference = getattr(tensor, WEIGHT, None)
    return None if reference is None else reference()


def follow(alias: DTensor, base: Tensor) -> DTensor:
    """Record that `alias` has memory of `base`."""
    if (weight := weight_of(base)) is not None:
        vars(alias)[WEIGHT] = weakref.ref(weight)
        vars(alias)[COUNTED] = getattr(base, COUNTED, False) or isinstance(base, nn.Parameter)
        weight.aliases[id(alias)] = alias
    return alias


def detached(tensor: DTensor) -> DTensor:
    return follow(rows.wrap(rows.local_of(tensor).detach(), rows.spec_of(tensor)), tensor)


def before_write(tensors: Iterable[Tensor]) -> None:
    for weight in filter(None, map(weight_of, tensors)):
        weight.before_write()


def after_write(tensors: Sequence[Tensor]) -> None:
    """Local tensors have their own version counters, which autograd and the engine don't read."""
    increment_version(tensors)
    for tensor in tensors:
        if getattr(tensor, COUNTED, False) and (weight := weight_of(tensor)) is not None:
            weight.after_write()


def leave_behind(weight: ManagedWeight, local: Tensor) -> None:
    """Move the aliases of `local` to a copy. After `p.data = x` they must keep the old values."""
    storage = local.untyped_storage()
    aliases: list[Any] = list(weight.aliases.values())
    aliases = [alias for alias in aliases if rows.local_of(alias).untyped_storage() is storage]
    weight.aliases.clear()
    kept = local.clone().untyped_storage() if aliases else storage
    for alias in aliases:
        old = rows.local_of(alias)
        offset = old.storage_offset() - local.storage_offset() * local.itemsize // old.itemsize
        moved = old.new_empty(0).set_(kept, offset, old.shape, old.stride())
        internals.set_local(alias, moved, rows.spec_of(alias))
        for key in WEIGHT, COUNTED, MANAGED:
            vars(alias).pop(key, None)


class WholeCopy:
    """A gathered copy of `base`, for views such as `base[3]` or `base.T` that no shard can give.

    It is gathered again if `base` has changed, and writes to it are passed on.
    """

    def __init__(self, base: DTensor, whole: Tensor) -> None:
        self.base = detached(base)
        self._outer = copy_of(base)  # if `base` is itself such a view
        self._whole = whole.detach()
        self._seen = self._version()

    def refresh(self, call: str) -> None:
        if self._outer is not None:
            self._outer.refresh(call)
        if self._seen is None or self._seen != self._version():
            if rows.is_cut(spec := rows.spec_of(self.base)):
                rows.meet(spec, call)
            with torch.inference_mode(self._whole.is_inference()):
                self._whole.copy_(rows.gather(self.base))
            self._seen = self._version()

    def write_back(self) -> None:
        before_write([self.base])
        with torch.no_grad():
            rows.local_of(self.base).copy_(rows.own_rows(self._whole, rows.spec_of(self.base)))
        after_write([self.base])
        if self._outer is not None:
            self._outer.write_back()
        self._seen = self._version()

    def _version(self) -> int | None:
        local = rows.local_of(self.base)
        if local.is_inference():
            return None
        weight = weight_of(self.base)  # ShardedOptimizer writes through other tensors
        return internals.version(local) + (0 if weight is None else weight.version)


def copy_of(tensor: Tensor) -> WholeCopy | None:
    return getattr(tensor, COPY, None)
