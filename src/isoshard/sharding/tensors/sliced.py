"""Sharded tensors that are also tensor-parallel slices.

`parallel.slices` sees each call first, and hands back those that need only this rank's slice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.parallel import slices
from isoshard.runtime import internals, trees
from isoshard.sharding.tensors import rows
from isoshard.sharding.tensors.dispatch import ShardedTensor, adopt, dispatch, shard_like, untraced
from isoshard.sharding.tensors.uses import Use, operation_of

Func = Callable[..., Any]


class ShardedSlice(slices.Slice, ShardedTensor):
    """A slice's gradient, optimizer state or `state_dict` value after `shard`."""

    __deepcopy__ = ShardedTensor.__deepcopy__

    @classmethod
    def __torch_function__(cls, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return untraced(func, *args, **kwargs or {})
        if any(issubclass(kind, ShardedTensor) and kind not in _OURS for kind in types):
            return NotImplemented  # a parameter may stand for its whole weight
        if operation_of(func).use is Use.DIFFERENTIATE:
            return ShardedTensor.__torch_function__(func, types, args, kwargs)
        with internals.without_overrides():
            return dispatch_slices(func, args, kwargs or {}, dispatch)

    def full_tensor(self, **options: Any) -> Tensor:
        return slices.mark_like(super().full_tensor(**options), self)


class ShardedTotal(slices.Total, ShardedTensor):
    """A sum or norm over a `ShardedSlice`."""

    def alias(self) -> Tensor:
        with internals.without_overrides():
            return adopt(rows.wrap(rows.unwrap(self), rows.spec_of(self)))

    def full_tensor(self, **options: Any) -> Tensor:
        return self._unwrapped("full_tensor", options)

    def to_local(self, **options: Any) -> Tensor:
        return self._unwrapped("to_local", options)

    def _unwrapped(self, method: str, options: dict[str, Any]) -> Tensor:
        result = getattr(self.alias(), method)(**options)
        if (share := slices.share_of(self)) is None:
            return result
        value = getattr(share.value, method)()
        return slices.set_share(result.view_as(result), share._replace(value=value))


_OURS = (ShardedTensor, ShardedSlice)
slices.register_class(ShardedTensor, ShardedSlice)
slices.register_total(ShardedTensor, ShardedTotal)


def dispatch_slices(func: Func, args: Any, kwargs: dict[str, Any], run: Func) -> Any:
    """`slices.dispatch`, which makes plain DTensors of what it computes on whole tensors."""

    def relabel(result: Tensor) -> Tensor:
        if type(result) is not DTensor:
            return result
        like: Any = next(filter(rows.is_ours, trees.tensors((args, kwargs))))
        if rows.spec_of(result).is_replicated():
            ours = adopt(rows.replicated(rows.unwrap(result), rows.spec_of(like)))
        else:
            ours = shard_like(result, like, operation_of(func).name)
        return slices.set_share(slices.mark_like(ours, result), slices.share_of(result))

    result = slices.dispatch(func, args, kwargs, run)
    return trees.map_tensors(relabel, result) if isinstance(result, Tensor | tuple) else result
