"""Sharded tensors that are also tensor-parallel slices.

`parallel.slices` sees each call first, and hands back those that need only this rank's slice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.parallel import slices
from isoshard.runtime import backports, internals, trees
from isoshard.sharding.tensors import rows
from isoshard.sharding.tensors.dispatch import ShardedTensor, adopt, dispatch, shard_like, untraced
from isoshard.sharding.tensors.uses import Use, operation_of

Func = Callable[..., Any]


class ShardedSlice(slices.Slice, ShardedTensor):
    """A slice's gradient, optimizer state or `state_dict` value after `shard`."""

    __deepcopy__ = ShardedTensor.__deepcopy__

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return untraced(func, *args, **kwargs or {})
        if any(issubclass(kind, ShardedTensor) and kind not in _OURS for kind in types):
            return NotImplemented  # a parameter may stand for its whole weight
        use = operation_of(func).use
        if use is not Use.METADATA and backports.is_compiling():
            internals.break_graph(func)  # a graph would lose the marks and the collectives
        if use is Use.DIFFERENTIATE:
            return ShardedTensor.__torch_function__(func, types, args, kwargs)
        with internals.without_overrides():
            return dispatch_slices(func, args, kwargs or {}, dispatch)

    def full_tensor(self, **options: Any) -> Tensor:
        return slices.mark_like(super().full_tensor(**options), self)


_OURS = (ShardedTensor, ShardedSlice)
slices.register_class(ShardedTensor, ShardedSlice)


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
        return slices.mark_like(ours, result)

    result = slices.dispatch(func, args, kwargs, run)
    return trees.map_tensors(relabel, result) if isinstance(result, Tensor | tuple) else result
