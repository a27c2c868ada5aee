"""A region's weights in the hands of the model's own code, as in `F.linear(x, self.up.weight)`."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from isoshard.parallel.linear import ParallelLinear
from isoshard.parallel.slices.call import Call
from isoshard.parallel.slices.mark import Mark, Scope, mark_of
from isoshard.parallel.slices.ops import Op
from isoshard.runtime import internals

# Other products, whose last two tensors are the factors.
_FACTORS = ("addmm", "addmv", "baddbmm", "bmm", "inner", "mv")


def use_in_region(call: Call, region: Scope) -> Any:
    """A column weight goes with the region's split features. A row weight's product is a sum."""
    mark = next((each for each in call.marks if each.role == "row"), call.mark)
    contracted = _sums_over_cut(call)
    if mark.role == "column" and not contracted:
        if call.op is Op.PRODUCT or call.name in _FACTORS or call.name == "einsum":
            region.fan_out(_layer(mark))
        return call.locally()
    differentiable = call.op is Op.PRODUCT and not internals.in_custom_function()
    if mark.role == "row" and contracted and differentiable:
        return _row_product(call, mark, region)
    raise mark.error(
        f"the model's code passes it to `{call.name}`, which would give only this rank's share",
        "Call its layer, use F.linear outside any autograd Function, or leave the layers of this "
        "module out of the plan of isoshard.tensor_parallel.",
    )


def _row_product(call: Call, mark: Mark, region: Scope) -> Tensor:
    input, weight, bias = _operands(call)
    if mark.has_bias and bias is None:
        raise mark.error(
            "the model's code multiplies by it without its layer's bias",
            "Call its layer, or pass the bias to F.linear too.",
        )

    def reduce(addend: Tensor) -> Tensor:
        return region.fan_in(_layer(mark), addend)

    if mark.has_bias:
        return ParallelLinear(mark.split.ranks, "row")(input, weight, bias, reduce)
    if bias is not None:  # not the layer's own, so its gradient is partial like any other
        return reduce(F.linear(input, weight)) + bias
    return reduce(call.locally())


def _sums_over_cut(call: Call) -> bool:
    """Whether the call is a product that adds up terms along a slice's cut dimension."""
    if call.name == "einsum" and isinstance(call.args[0], str):
        inputs, arrow, output = call.args[0].replace(" ", "").partition("->")
        cut = [
            _letter(term, tensor.ndim, mark.dim)
            for term, tensor in zip(inputs.split(","), call.tensors, strict=False)
            if (mark := mark_of(tensor)) and mark.dim
        ]
        return any(c and (c not in output if arrow else inputs.count(c) > 1) for c in cut)
    if call.op is not Op.PRODUCT and call.name not in _FACTORS:
        return False
    left, right = call.tensors[-2:] if call.name in _FACTORS else _operands(call)[:2]
    dims = -1, -1 if call.name in ("linear", "inner") or right.ndim == 1 else -2
    return any(
        (m := mark_of(t)) and m.dim == dim for t, dim in zip((left, right), dims, strict=True)
    )


def _letter(term: str, ndim: int, dim: int) -> str:
    """The subscript of an einsum's operand for `dim`, or "" if an ellipsis covers it."""
    return term.replace("...", "." * (ndim - len(term) + 3))[dim].strip(".")


def _operands(call: Call) -> tuple[Any, Any, Any]:
    """The left factor, the right factor and the bias."""
    given = dict(zip(("input", "weight", "bias"), call.args, strict=False)) | call.kwargs
    factors = given["input"], given.get("weight", given.get("other", given.get("mat2")))
    left, right = reversed(factors) if call.name == "__rmatmul__" else factors
    return left, right, given.get("bias")


def _layer(mark: Mark) -> str:
    return mark.name.removesuffix(".weight")
