"""Reductions over all elements, for which one number from each rank is enough."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.runtime import internals, trees
from isoshard.sharding.tensors import aliases, rows
from isoshard.sharding.tensors.rows import Spec, local_of, spec_of
from isoshard.sharding.tensors.uses import UNFIT, Operation

Func = Callable[..., Any]

# How the ranks' results combine along a dimension. Norms and means are not listed.
_COMBINE: dict[str, Func] = {
    **dict.fromkeys(("count_nonzero", "nansum", "sum"), torch.sum),
    **dict.fromkeys(("all", "amin", "min"), torch.amin),
    **dict.fromkeys(("amax", "any", "max"), torch.amax),
}


def reduce(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """Gives UNFIT for a reduction along some dimensions, or with other options."""
    tensor, *rest = args or [None]
    if not _is_ours(tensor) or not rows.is_cut(spec := spec_of(tensor)):
        return UNFIT
    options = {key: x for key, x in kwargs.items() if x is not None and x is not False}
    options.pop("dtype", None)
    combine = _COMBINE.get(op.name)
    if "norm" in op.name:
        order = rest.pop(0) if rest else options.pop("ord", options.pop("p", "fro"))
        is_matrix_norm = op.name == "linalg_norm" and order != "fro" and tensor.ndim > 1
        if is_matrix_norm or not _is_positive(order := 2 if order == "fro" else order):
            return UNFIT
        combine = partial(torch.linalg.vector_norm, ord=order)
    if rest or options:
        return UNFIT
    rows.meet(spec, op.name)
    local = rows.unwrap(tensor)
    if not local.numel():  # `max` has no value here. This row of the table is dropped
        local = torch.cat([local, local.new_zeros(1, *local.shape[1:])])
    wider = _wider(local, kwargs) if op.name.endswith(("mean", "norm", "sum")) else {}
    mine = func(local, *args[1:], **kwargs | wider)
    if combine is None:
        mine, combine = mine * (len(local) / len(tensor)), torch.sum
    table = _table(mine[None], spec)[: _holders(spec), 0]
    return rows.replicated(combine(table, dim=0).to(local.dtype if wider else mine.dtype), spec)


def norms(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """The norms of a list, as stock clipping asks for, in one collective."""
    tensors, *rest = args or [()]
    order = rest[0] if rest else kwargs.get("ord", 2)
    if len({issubclass(kind, DTensor) for kind in set(map(type, tensors))}) > 1:
        raise RuntimeError(
            "Sharded gradients and ordinary ones can't be clipped together, since the ordinary "
            "ones may differ between ranks. Clip the parameters in `ignore` apart."
        )
    if not (tensors and _is_positive(order) and all(map(_is_ours, tensors))):
        return UNFIT
    specs = list(map(spec_of, tensors))
    kinds = {(id(spec.mesh), spec.tensor_meta.dtype) for spec in specs}
    if len(kinds) > 1 or any(map(rows.is_differentiable, tensors)):
        return UNFIT
    locals_ = [local if local.numel() else local.new_zeros(1) for local in map(local_of, tensors)]
    wider = _wider(locals_[0], kwargs) if len(rest) < 2 else {}
    results = list(func(locals_, *rest, **kwargs | wider))
    if cut := [index for index, spec in enumerate(specs) if rows.is_cut(spec)]:
        rows.meet(spec := specs[cut[0]], f"{op.name}, of {len(cut)} tensors,")
        table = _table(torch.stack([results[index] for index in cut]), spec)
        wholes = torch.linalg.vector_norm(table, order, dim=0).unbind()
        for index, norm in zip(cut, wholes, strict=True):
            results[index] = norm
    if wider:
        results = list(torch.stack(results).to(locals_[0].dtype).unbind())
    scalar = spec_of(rows.replicated(results[0], specs[0]))
    return tuple(internals.wrap_local(result, scalar) for result in results)


def unscale(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> None:
    """GradScaler's check: an overflow in one rank's rows must skip the step on all."""
    gradients, found = args[:2]
    func(*trees.map_tensors(lambda t: local_of(t) if isinstance(t, DTensor) else t, args), **kwargs)
    specs = [spec_of(each) for each in gradients if _is_ours(each) and rows.is_cut(spec_of(each))]
    for spec in {id(spec.mesh): spec for spec in specs}.values():
        rows.meet(spec, "GradScaler.unscale_")
        found.copy_(_table(found.view(1), spec).amax())


def _wider(local: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    """One process adds half-precision values in float32, and rounds once."""
    narrow = local.dtype in (torch.bfloat16, torch.float16) and kwargs.get("dtype") is None
    return {"dtype": torch.float32} if narrow else {}


def _table(mine: Tensor, like: Spec) -> Tensor:
    """Every shard's vector `mine`, as the rows of a matrix."""
    shape = like.mesh.size(-1), len(mine)
    spec = rows.cut_spec(like, shape, (len(mine), 1), mine.dtype)
    return rows.gather(rows.wrap(mine[None], spec))


def _holders(spec: Spec) -> int:
    """How many ranks have rows."""
    return -(-spec.shape[0] // rows.rows_per_rank(spec, spec.shape[0]))


def _is_ours(value: Any) -> bool:
    return rows.is_ours(value) and aliases.copy_of(value) is None


def _is_positive(order: object) -> bool:
    return isinstance(order, int | float) and order > 0
