"""Cut weights in the hands of the model's own code, as in `F.linear(x, self.up.weight)`.

In its region, a weight that meets an activation stands for this rank's slice, since the activation
is split too. Anywhere else it stands for the whole tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isoshard.parallel import audit, functional
from isoshard.parallel.linear import ParallelLinear
from isoshard.runtime import internals, marks, trees
from isoshard.tensor import UNFIT, Operation, Use, rows, slices

Func = Callable[..., Any]

# Calls whose results don't depend on where they are made.
_ANYWHERE = {Use.METADATA, Use.HISTORY, Use.GRADIENT, Use.FREEZE, Use.HOOK, Use.DETACH}
_ANYWHERE |= {Use.SET_DATA, Use.CAST, Use.LIKE, Use.NEW, Use.TRANSPOSE}
# Products of two tensors, and those whose last two tensors are the factors.
_PAIRS = ("__matmul__", "__rmatmul__", "linear", "matmul", "mm")
_LAST_TWO = ("addmm", "addmv", "baddbmm", "bmm", "inner", "mv")


@dataclass(eq=False)
class Owner:
    """The layer of a slice, which sees the torch calls on it and on what is computed from it."""

    name: str
    style: str
    has_bias: bool
    # Where each function last used it in a forward pass, for a checkpoint's recomputation.
    _uses: dict[Func, Any] = field(default_factory=dict)

    def __call__(self, op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.style == "colwise_split_output" and op.name in _PAIRS:
            raise self.error(
                "a product with it could mean split logits or whole ones",
                "Call its layer, or give that the style 'colwise_gather_output'.",
            )
        where = slices.running.where
        if internals.graph_task() == -1:
            self._uses[func] = where
        elif where is None and torch.is_grad_enabled():
            where = self._uses.get(func)
        if where is None or op.use in _ANYWHERE:
            return UNFIT
        call = _DirectCall(op, func, args, kwargs)
        styles = {getattr(each, "style", None) for each in call.owners}
        if where != "block" and styles <= {"colwise", "rowwise"}:
            return _in_region(call, where)
        return UNFIT if op.in_place and rows.is_slice(call.tensors[0]) else call.on_wholes()

    def error(self, problem: str, remedy: str) -> RuntimeError:
        return RuntimeError(
            f"`{self.name}.weight` is cut between tensor-parallel ranks, and {problem}. {remedy}"
        )


class _DirectCall:
    def __init__(self, op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> None:
        self.op, self.name, self.func, self.args, self.kwargs = op, op.name, func, args, kwargs
        self.tensors = list(trees.tensors((args, kwargs)))
        self.slices: list[Any] = list(filter(rows.is_slice, self.tensors))
        self.others = [tensor for tensor in self.tensors if not rows.is_slice(tensor)]
        self.owners = [rows.spec_of(tensor).placements[-1].user for tensor in self.slices]

    def on_slices(self) -> Any:
        args, kwargs = trees.map_tensors(_local, (self.args, self.kwargs))
        return self.func(*args, **kwargs)

    def on_wholes(self) -> Any:
        """Each rank gets a term of the whole tensor's gradient. See Note [Partial gradients]."""

        def whole(tensor: Any) -> Tensor:
            if not rows.is_slice(tensor):
                return tensor
            (*_, group) = rows.meet(rows.spec_of(tensor), self.name)
            return audit.owned(functional.copy(rows.gather(tensor), group))

        args, kwargs = trees.map_tensors(whole, (self.args, self.kwargs))
        return self.func(*args, **kwargs)

    def reduces_cut(self) -> bool:
        position = 2 if "norm" in self.name else 1
        given = self.args[position] if len(self.args) > position else None
        given = self.kwargs.get("dim", self.kwargs.get("axis", given))
        listed = given if isinstance(given, tuple | list) else [given]
        ndim = self.slices[0].ndim
        dims = [dim % ndim - ndim for dim in listed if type(dim) is int]
        return not dims or _cut_dim(self.slices[0]) in dims

    def operands(self) -> tuple[Any, Any, Any]:
        """The left factor, the right factor and the bias."""
        given = dict(zip(("input", "weight", "bias"), self.args, strict=False)) | self.kwargs
        factors = given["input"], given.get("weight", given.get("other", given.get("mat2")))
        left, right = reversed(factors) if self.name == "__rmatmul__" else factors
        return left, right, given.get("bias")

    def sums_over_cut(self) -> bool:
        """Whether this is a product that adds up terms along a slice's cut dimension."""
        if self.name == "einsum" and isinstance(self.args[0], str):
            inputs, arrow, output = self.args[0].replace(" ", "").partition("->")
            cut = [
                term.replace("...", "." * (tensor.ndim - len(term) + 3))[dim].strip(".")
                for term, tensor in zip(inputs.split(","), self.tensors, strict=False)
                if (dim := _cut_dim(tensor))
            ]
            return any(c and (c not in output if arrow else inputs.count(c) > 1) for c in cut)
        if self.name not in (*_PAIRS, *_LAST_TWO):
            return False
        left, right = self.tensors[-2:] if self.name in _LAST_TWO else self.operands()[:2]
        inner = -1 if self.name in ("linear", "inner") or right.ndim == 1 else -2
        return _cut_dim(left) == -1 or _cut_dim(right) == inner


def _in_region(call: _DirectCall, region: Any) -> Any:
    """A column weight goes with the region's split features. A row weight's product is a sum."""
    owner = next((each for each in call.owners if each.style == "rowwise"), call.owners[0])
    is_row, weight = owner.style == "rowwise", call.slices[0]
    if call.op.use is Use.REDUCTION and not call.others:
        return call.on_wholes() if call.reduces_cut() else call.on_slices()
    if call.op.use is Use.ELEMENTWISE and (is_row or not any(t.ndim for t in call.others)):
        result = call.on_slices()
        if getattr(result, "shape", None) != rows.local_of(weight).shape:
            return result
        spec = rows.with_dtype(rows.spec_of(weight), result.dtype)
        return rows.wrap(result, spec)  # still a weight: scaled or masked
    contracted = call.sums_over_cut()
    if not is_row and not contracted:
        if call.name in (*_PAIRS, *_LAST_TWO, "einsum"):
            region.fan_out(owner.name)
        return call.on_slices()
    if is_row and contracted and call.name in _PAIRS and not internals.in_custom_function():
        return _row_product(call, owner, region)
    raise owner.error(
        f"the model's code passes it to `{call.name}`, which would give only this rank's share",
        "Call its layer, use F.linear outside any autograd Function, or leave the layers of this "
        "module out of the plan of isoshard.tensor_parallel.",
    )


def _row_product(call: _DirectCall, owner: Owner, region: Any) -> Tensor:
    input, weight, bias = map(_local, call.operands())
    if owner.has_bias and bias is None:
        raise owner.error(
            "the model's code multiplies by it without its layer's bias",
            "Call its layer, or pass the bias to F.linear too.",
        )

    def reduce(addend: Tensor) -> Tensor:
        return region.fan_in(owner.name, addend)

    if owner.has_bias:
        layer = ParallelLinear(region.border.group.ranks, "row")
        return layer(input, weight, audit.owned(bias), reduce)
    if bias is not None:  # not the layer's own, so its gradient is partial like any other
        return reduce(F.linear(input, weight)) + bias
    return reduce(call.on_slices())


def _local(tensor: Any) -> Any:
    return audit.owned(rows.unwrap(tensor)) if rows.is_slice(tensor) else tensor


def _cut_dim(tensor: Tensor) -> int | None:
    """Counted from the end."""
    split = marks.split_of(tensor)
    return None if split is None else split.dim - tensor.ndim
