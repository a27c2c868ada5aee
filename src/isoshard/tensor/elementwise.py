"""Calls that each rank makes on its own part. They give UNFIT if operands don't fit."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from isoshard.layout import cuts
from isoshard.runtime import internals, trees
from isoshard.tensor import aliases, rows
from isoshard.tensor.rows import Spec, is_alike, local_of, spec_of
from isoshard.tensor.uses import UNFIT, Func, Operation, Use

_DEFAULT_LAYOUTS = {"contiguous": torch.contiguous_format}
_SCALARS = {"alpha", "value"}


def as_in_a_step(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """A shortcut for an optimizer's calls: outside autograd, on tensors with one spec."""
    if not (args and kwargs.keys() <= _SCALARS) or op.name in _DEFAULT_LAYOUTS:
        return UNFIT
    first, parts = args[0], list[Any]()
    if (spec := getattr(first, internals.SPEC, None)) is None or aliases.weight_of(first):
        return UNFIT
    for each in args:
        if type(each) is float:
            parts.append(each)
        elif getattr(each, internals.SPEC, None) is spec and aliases.copy_of(each) is None:
            parts.append(local_of(each))
        else:
            return UNFIT
    if not rows.is_labelled(spec) or (kwargs and not {*map(type, kwargs.values())} <= {int, float}):
        return UNFIT
    result = func(*parts, **kwargs)
    if result is not parts[0]:
        return _result(result, spec) if type(result) is Tensor else UNFIT
    if op.in_place:
        increment_version(first)
    return first


def on_rows(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.name == "where" and len(args) + len(kwargs) == 1:  # it is `nonzero`
        return UNFIT
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    target = operands[0] if op.in_place or kwargs.get("inplace") else kwargs.get("out")
    like = _template(operands, target)
    if like is None or any(map(aliases.copy_of, operands)):
        return UNFIT
    spec, tracked = spec_of(like), torch.is_grad_enabled() and op.use is not Use.LIKE
    parts = {}
    for operand in operands:
        if (part := _part(operand, spec, tracked, target is not None)) is None:
            return UNFIT
        parts[id(operand)] = part
    if target is not None:
        if wholes := [x for x in operands if not isinstance(x, DTensor) and x.ndim]:
            rows.require_equal(wholes, spec, op.name)
        aliases.before_write([target])
    options = {key: parts.get(id(x), x) for key, x in kwargs.items()} if kwargs else kwargs
    result = func(*[parts.get(id(x), x) for x in args], **options)
    if target is not None and result is not NotImplemented:
        aliases.after_write([target])
        return target
    layout = kwargs.get("memory_format", _DEFAULT_LAYOUTS.get(op.name, torch.preserve_format))
    if layout is not torch.preserve_format:  # a rank with one row may see no difference
        strides = torch.empty(spec.shape, device="meta", memory_format=layout).stride()
        spec = rows.cut_spec(spec, spec.shape, strides, like.dtype)
    if result is parts[id(like)] and spec is spec_of(like):
        return like
    if isinstance(result, Tensor):
        return _result(result, spec)
    return trees.map_tensors(lambda each: _result(each, spec), result)


def on_lists(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """A foreach call or a fused step, whose lists are cut as the first one is."""
    first = args[0] if args else ()
    specs = _specs(first)
    if not specs or _any_differentiable(args):
        return UNFIT
    parts = [_list_part(each, specs) for each in args]
    options = {key: _list_part(each, specs) for key, each in kwargs.items()}
    if any(part is UNFIT for part in (*parts, *options.values())):
        return UNFIT
    if not op.in_place:
        if not all(map(rows.is_labelled, specs)):
            return UNFIT
        return tuple(map(_result, func(*parts, **options), specs))
    aliases.before_write(first)
    func(*parts, **options)
    aliases.after_write(first)
    if op.use is Use.FUSED:  # its kernels don't count their writes
        for part in parts:
            increment_version(part if isinstance(part, list) else ())
    return first


def reshape(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """A view in which each rank's elements are again its share of the rows."""
    tensor: Any = args[0] if args else None
    if not (rows.is_ours(tensor) and rows.is_cut(spec := spec_of(tensor)) and tensor.numel()):
        return UNFIT
    blank = torch.empty_strided(spec.shape, spec.stride, dtype=tensor.dtype, device="meta")
    if func is Tensor.__getitem__ and next(trees.tensors(args[1:]), None) is not None:
        return UNFIT
    args, kwargs = trees.map_tensors(_on_meta, (args[1:], kwargs))
    view = func(blank, *args, **kwargs)
    shape, strides = tuple(view.shape), view.stride()
    if view.untyped_storage() is not blank.untyped_storage() or view.nbytes != blank.nbytes:
        return UNFIT
    if rows.is_slice(tensor):  # in any other shape, its elements are scattered
        if (shape, strides, view.dtype) != (tuple(spec.shape), spec.stride, tensor.dtype):
            return UNFIT
        return aliases.follow(rows.wrap(rows.unwrap(tensor)[...], spec), tensor)
    if not (shape and cuts.is_dense(shape, strides) and strides[0] * shape[0] == view.numel()):
        return UNFIT
    if (
        rows.rows_per_rank(spec, shape[0]) * len(blank)
        != rows.rows_per_rank(spec, len(blank)) * shape[0]
    ):
        return UNFIT
    local = rows.unwrap(tensor)
    if view.dtype != tensor.dtype:
        local = func(local, *args, **kwargs)
    local = local.as_strided(rows.own_rows(view, spec).shape, strides)
    return aliases.follow(rows.wrap(local, rows.cut_spec(spec, shape, strides, view.dtype)), tensor)


def transpose(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """A transposed slice is a slice. Transposed rows are not rows."""
    tensor: Any = args[0] if args else None
    if not rows.is_unsharded_slice(tensor) or tensor.ndim != 2:
        return UNFIT
    mine = rows.unwrap(tensor).t()
    return rows.wrap(mine, rows.transposed(mine, spec_of(tensor)))


def join(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """A stack of replicated scalars, as in stock clipping."""
    tensors: Any = args[0] if len(args) == 1 and not kwargs else ()
    if not _specs(tensors) or not rows.is_ours(tensors[0]) or _any_differentiable(tensors):
        return UNFIT
    scalars = list(map(_scalar, tensors))
    if any(each is UNFIT for each in scalars):
        return UNFIT
    return rows.replicated(func(scalars), spec_of(tensors[0]))


def _template(operands: list[Tensor], target: Any) -> Any:
    """The operand whose shape and placements the result has."""
    if isinstance(target, DTensor) and not rows.is_ours(target):  # as torchao's optimizers make
        others: list[Any] = list(filter(rows.is_ours, operands))
        return next((x for x in others if is_alike(spec_of(x), spec_of(target))), None)
    ours: list[Any] = list(filter(rows.is_ours, operands if target is None else [target]))
    if len(ours) == 1:
        return ours[0]
    return max(ours, key=lambda x: (rows.is_cut(spec_of(x)), x.numel()), default=None)


def _part(operand: Tensor, like: Spec, tracked: bool, writing: bool) -> Tensor | None:
    """What of `operand` meets this rank's rows of `like`, if this rank has it."""
    if (tracked := tracked and operand.requires_grad) and writing:
        return None
    if isinstance(operand, DTensor):
        spec = spec_of(operand)
        if spec is like or is_alike(spec, like):
            return rows.unwrap(operand) if tracked else local_of(operand)
        if spec.mesh != like.mesh or not spec.is_replicated():
            return None
        operand = local_of(operand)
    elif operand.ndim and not writing:  # each rank may have its own, and must get its own result
        return None
    if tracked or operand.layout is not torch.strided or operand.ndim > len(like.shape):
        return None
    if not operand.ndim:
        return operand
    sizes = zip(reversed(operand.shape), reversed(like.shape), strict=False)
    if any(mine not in (1, size) for mine, size in sizes):
        return None
    return rows.own_rows(operand.expand(like.shape), like)


def _result(mine: Tensor, like: Spec) -> Tensor:
    if mine.layout is not torch.strided:
        raise NotImplementedError(f"A sparse result can't be {rows.describe(like)}.")
    if mine.dtype is like.tensor_meta.dtype and mine.stride() == rows.inner(like).stride:
        return rows.wrap(mine, like)
    return rows.from_rows(mine, like) if rows.is_cut(like) else rows.replicated(mine, like)


def _specs(tensors: Any) -> list[Spec] | None:
    try:
        specs = list(map(spec_of, tensors))
    except (AttributeError, TypeError):
        return None
    return None if any(map(aliases.copy_of, tensors)) else specs


def _list_part(operand: Any, specs: list[Spec]) -> Any:
    if not isinstance(operand, list | tuple):
        return _scalar(operand)
    if not operand or not isinstance(operand[0], Tensor):
        return operand
    own = _specs(operand)
    if own and (all(map(operator.is_, own, specs)) or all(map(is_alike, own, specs))):
        return list(map(local_of, operand))
    if set(map(type, operand)) == {Tensor} and not any(map(Tensor.dim, operand)):
        return operand  # step counts
    scalars = list(map(_scalar, operand))
    return UNFIT if any(each is UNFIT for each in scalars) else scalars


def _scalar(operand: Any) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    if not isinstance(operand, DTensor):
        return UNFIT if operand.ndim else operand
    whole = rows.is_ours(operand) or spec_of(operand).is_replicated()
    fits = whole and not operand.ndim and not aliases.copy_of(operand)
    return local_of(operand) if fits else UNFIT


def _any_differentiable(args: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in trees.tensors(args))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, device="meta")
