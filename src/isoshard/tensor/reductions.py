"""Reductions over all elements, for which one number from each rank is enough."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.runtime import internals, trees
from isoshard.runtime.marks import Slicing
from isoshard.tensor import aliases, rows, slices
from isoshard.tensor.rows import Spec, local_of, spec_of
from isoshard.tensor.uses import UNFIT, Func, Operation

# How the ranks' results combine along a dimension. Norms and means are not listed.
_COMBINE: dict[str, Func] = {
    **dict.fromkeys(("count_nonzero", "nansum", "sum"), torch.sum),
    **dict.fromkeys(("all", "amin", "min"), torch.amin),
    **dict.fromkeys(("amax", "any", "max"), torch.amax),
}
_SCALING = frozenset({"__idiv__", "__imul__", "__itruediv__", "div_", "mul_"})


class Clipping:
    """Notices a tensor that is scaled after a norm or sum of it, whose bits depend on the cuts.

    The optimizers' hook clears it at each step. Addresses stand for tensors, `.data` included.
    """

    def __init__(self) -> None:
        self.reduced: set[int] = set()
        self.seen = False

    def note_reduction(self, local: Tensor) -> None:
        if type(local) is Tensor and not local.is_meta:
            self.reduced.add(local.data_ptr())

    def note_write(self, op: Operation, target: Any) -> None:
        if op.name.removeprefix(internals.FOREACH_PREFIX) in _SCALING:
            targets = [local_of(t) for t in trees.tensors(target) if isinstance(t, DTensor)]
            self.seen |= any(each.numel() and each.data_ptr() in self.reduced for each in targets)

    def clear(self) -> None:
        self.reduced, self.seen = set(), False


clipping = Clipping()


def reduce(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """Gives UNFIT for a reduction along some dimensions, or with other options."""
    tensor, *rest = args or [None]
    if not _is_ours(tensor) or not rows.is_cut(spec := spec_of(tensor)):
        return UNFIT
    options = {key: x for key, x in kwargs.items() if x is not None and x is not False}
    options.pop("dtype", None)
    combine, rounds = _COMBINE.get(op.name), op.name.endswith(("mean", "norm", "sum"))
    if "norm" in op.name:
        order = rest.pop(0) if rest else options.pop("ord", options.pop("p", "fro"))
        is_matrix_norm = op.name == "linalg_norm" and order != "fro" and tensor.ndim > 1
        if is_matrix_norm or not _is_positive(order := 2 if order == "fro" else order):
            return UNFIT
        combine, rounds = partial(torch.linalg.vector_norm, ord=order), order != math.inf
    if rest or options or (combine is None and op.name != "mean"):
        return UNFIT
    rows.meet(spec, op.name)
    local = rows.unwrap(tensor)
    if rounds:
        clipping.note_reduction(local)
    if not local.numel():  # `max` has no value here. This row of the table is dropped
        local = torch.cat([local.flatten(), local.new_zeros(1)])
    wider = _wider(local, kwargs) if op.name.endswith(("mean", "norm", "sum")) else {}
    mine = func(local, *args[1:], **kwargs | wider)
    if combine is None:
        mine, combine = mine * (local.numel() / max(tensor.numel(), 1)), torch.sum
    table = _table(mine[None], spec)[_holders(spec), 0]
    return rows.result(combine(table, dim=0).to(local.dtype if wider else mine.dtype), spec)


def norms(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """The norms of a list, as stock clipping asks for, in one collective."""
    tensors, *rest = args or [()]
    order = rest[0] if rest else kwargs.get("ord", 2)
    sharded = [isinstance(t, DTensor) and rows.is_sharded(spec_of(t)) for t in tensors]
    if any(sharded) and not all(sharded):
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
    by_ranks: dict[object, list[int]] = {}
    for index, spec in enumerate(specs):
        if rows.is_cut(spec):
            by_ranks.setdefault((split := rows.split_of(spec)) and split.ranks, []).append(index)
    for cut in by_ranks.values():
        rows.meet(spec := specs[cut[0]], f"{op.name}, of {len(cut)} tensors,")
        if order != math.inf:
            clipping.note_reduction(locals_[cut[0]])
        table = _table(torch.stack([results[index] for index in cut]), spec)
        wholes = torch.linalg.vector_norm(table, order, dim=0).unbind()
        for index, norm in zip(cut, wholes, strict=True):
            results[index] = norm
    if wider:
        results = list(torch.stack(results).to(locals_[0].dtype).unbind())
    if not sharded[0]:
        return tuple(results)
    scalar = spec_of(rows.replicated(results[0], specs[0]))
    return tuple(internals.wrap_local(result, scalar) for result in results)


def unscale(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> None:
    """GradScaler's check: an overflow in one rank's rows must skip the step on all."""
    gradients, found = args[:2]
    func(*trees.map_tensors(lambda t: local_of(t) if isinstance(t, DTensor) else t, args), **kwargs)
    specs = [spec_of(each) for each in gradients if _is_ours(each) and rows.is_cut(spec_of(each))]
    for spec in rows.one_of_each(specs):
        rows.meet(spec, "GradScaler.unscale_")
        found.copy_(_table(found.view(1), spec).amax())


def _wider(local: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    """One process adds half-precision values in float32, and rounds once."""
    narrow = local.dtype in (torch.bfloat16, torch.float16) and kwargs.get("dtype") is None
    return {"dtype": torch.float32} if narrow else {}


def _table(mine: Tensor, like: Spec) -> Tensor:
    """Every part's vector `mine`, as the rows of a matrix: by slice, and then by shard."""
    table, by_rows = mine[None], rows.inner(like)
    if rows.is_cut(by_rows):
        shape = like.mesh.size(-1), len(mine)
        spec = rows.cut_spec(by_rows, shape, (len(mine), 1), mine.dtype)
        table = rows.gather(rows.wrap(table, spec))
    if split := rows.split_of(like):
        spans = tuple(((i * len(table), (i + 1) * len(table)),) for i in range(len(split.ranks)))
        table = slices.JoinSlices.apply(table, Slicing(0, split.ranks, spans))
    return table


def _holders(spec: Spec) -> list[int]:
    """The rows of a `_table` whose ranks have elements."""
    split, holders = rows.split_of(spec), list[int]()
    shards = spec.mesh.size(-1) if rows.is_cut(rows.inner(spec)) else 1
    for member, length in enumerate(split.lengths if split else spec.shape[:1]):
        count = spec.shape[0] if split and split.dim and length else length
        starts = range(0, count, -(-count // shards) or 1)
        holders += range(member * shards, member * shards + len(starts))
    return holders


def _is_ours(value: Any) -> bool:
    return rows.is_ours(value) and aliases.copy_of(value) is None


def _is_positive(order: object) -> bool:
    return isinstance(order, int | float) and order > 0
