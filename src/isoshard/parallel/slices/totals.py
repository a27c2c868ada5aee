"""Sums and norms over a slice, which remember this rank's share.

`(grad**2).sum()` is the whole tensor's. A program that takes it for a partial sum, and adds up the
ranks' results itself, would count it once a rank. So the result also carries what the slice alone
gives, and arithmetic on it is done twice. `by_hand.py` gives that share to the user's collective.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isoshard.parallel.slices import ops
from isoshard.parallel.slices.mark import Mark
from isoshard.parallel.slices.ops import Op
from isoshard.runtime import internals, trees

Func = Callable[..., Any]

_SHARE = "_isoshard_share"
_ABOUT_ITSELF = (Op.LOCAL, Op.GRADIENT, Op.HOOK, Op.POINTER, Op.SIZE)
_SHOW_THE_CLASS = ("__deepcopy__", "__format__", "__reduce_ex__", "__repr__")
_REPEATABLE = (Op.ELEMENTWISE, Op.CAST, Op.REDUCTION, Op.RESHAPE, Op.INDEX, Op.JOIN)
# Writes that make an ordinary tensor a total. Scaling a gradient by a norm does not.
_ACCUMULATING = ("__iadd__", "__setitem__", "add_", "copy_")


class Share(NamedTuple):
    value: Tensor  # outside autograd
    mark: Mark
    stale: bool = False  # the total has since been through a collective with other ranks


class Total(Tensor):
    """The whole tensor's value, in every call but a collective between the slices' ranks."""

    @classmethod
    def __torch_function__(cls, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            with internals.without_overrides():
                return func(*args, **kwargs)
        op, name = ops.op_of(func), ops.name_of(func)
        if op in _ABOUT_ITSELF and name not in _SHOW_THE_CLASS:
            with internals.without_overrides():
                return func(*args, **kwargs)
        if op is Op.DIFFERENTIATE:
            return _differentiate(func, args, kwargs)
        tensors, written = list(trees.tensors((args, kwargs))), ops.written(func, args, kwargs)
        given = list(filter(None, map(share_of, tensors)))
        values = []
        if given and _gives_total(func, tensors, written):
            values = _on_shares(func, args, kwargs, written)
        if set(types) <= {Tensor, Total} and name not in _SHOW_THE_CLASS:
            with internals.without_overrides():
                result = func(*args, **kwargs)
        else:
            result = _on_aliases(func, args, kwargs)
        for target in written:
            drop_share(target)
        for output, value in zip(written or trees.tensors(result), values, strict=False):
            if written or not any(output is each for each in tensors):
                set_share(output, Share(value, given[0].mark, any(each.stale for each in given)))
        return result

    def alias(self) -> Tensor:
        """The same values in the ordinary class, inside autograd."""
        with internals.without_overrides():
            return self.as_subclass(Tensor)


_TOTAL_OF: dict[type, Any] = {Tensor: Total}
_ORDINARY_OF: dict[type, Any] = {Total: Tensor}


def register_total(kind: type[Tensor], total: type[Total]) -> None:
    """Tensors of the class `kind` take the class `total` when they are given a share."""
    _TOTAL_OF[kind], _ORDINARY_OF[total] = total, kind


def share_of(tensor: Tensor) -> Share | None:
    return vars(tensor).get(_SHARE)


def set_share(tensor: Tensor, share: Share | None) -> Tensor:
    """Make a tensor a total, in place. One of another subclass only keeps the share."""
    if share is not None and tensor.shape == share.value.shape:
        vars(tensor)[_SHARE] = share
        tensor.__class__ = _TOTAL_OF.get(type(tensor), type(tensor))
    return tensor


def drop_share(tensor: Tensor) -> Share | None:
    if isinstance(tensor, Total):
        tensor.__class__ = _ORDINARY_OF[type(tensor)]
    return vars(tensor).pop(_SHARE, None)


def _gives_total(func: Func, tensors: list[Tensor], written: list[Tensor]) -> bool:
    op, name = ops.op_of(func), ops.name_of(func)
    if op not in _REPEATABLE and name not in ("__setitem__", "where"):
        return False
    if not all(type(each) in _TOTAL_OF or isinstance(each, Total) for each in tensors):
        return False
    if name not in _ACCUMULATING and not all(map(share_of, written)):
        return False
    largest = max(each.numel() for each in tensors if share_of(each))
    broadcasts = any(each.numel() > largest for each in tensors)  # a gradient over a norm
    return op is Op.JOIN or name == "__setitem__" or not broadcasts


def _on_shares(func: Func, args: Any, kwargs: Any, written: list[Tensor]) -> list[Tensor]:
    """What the call returns or writes, if each total is replaced by its share."""
    with torch.no_grad(), contextlib.suppress(RuntimeError, IndexError):  # as `n // 0` raises
        copies = {id(each): each.clone() for each in written if not share_of(each)}

        def replace(tensor: Tensor) -> Tensor:
            share = share_of(tensor)
            return copies.get(id(tensor), tensor) if share is None else share.value

        args, kwargs = trees.map_tensors(replace, (args, kwargs))
        result = func(*args, **kwargs)
        return list(map(replace, written) if written else trees.tensors(result))
    return []


def _on_aliases(func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make the call with overrides on, for the other classes among the arguments."""
    totals: dict[int, Tensor] = {}

    def replace(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Total):
            return tensor
        totals[id(alias := tensor.alias())] = tensor
        return alias

    args, kwargs = trees.map_tensors(replace, (args, kwargs))
    result = func(*args, **kwargs)
    return totals.get(id(result), result)


def _differentiate(func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """Autograd must run with overrides on, and needs the tensors themselves."""
    shares = [(each, drop_share(each)) for each in trees.tensors((args, kwargs))]
    try:
        return func(*args, **kwargs)
    finally:
        for tensor, share in shares:
            set_share(tensor, share)
