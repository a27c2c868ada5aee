"""A region's weights in the hands of the model's own code, as in `F.linear(x, self.up.weight)`."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from isoshard.parallel.linear import ParallelLinear
from isoshard.parallel.slices.call import Call
from isoshard.parallel.slices.mark import Mark, Scope, mark_of
from isoshard.parallel.slices.ops import Op
from isoshard.runtime import internals


def use_in_region(call: Call, region: Scope) -> Any:
    """A column weight goes with the region's split features. A row weight's product is a sum."""
    mark = next((each for each in call.marks if each.role == "row"), call.mark)
    contracted = call.op is Op.PRODUCT and any(_contracts_cut_dim(call, i) for i in (0, 1))
    if mark.role == "column" and not contracted:
        if call.op is Op.PRODUCT:
            region.fan_out(_layer(mark))
        return call.locally()
    if mark.role == "row" and contracted and not internals.in_custom_function():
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


def _contracts_cut_dim(call: Call, position: int) -> bool:
    operand = _operands(call)[position]
    if (mark := mark_of(operand)) is None:
        return False
    last = position == 0 or call.name == "linear" or operand.ndim == 1
    return mark.dim == (-1 if last else -2)


def _operands(call: Call) -> tuple[Any, Any, Any]:
    """The left factor, the right factor and the bias."""
    given = dict(zip(("input", "weight", "bias"), call.args, strict=False)) | call.kwargs
    factors = given["input"], given.get("weight", given.get("other", given.get("mat2")))
    left, right = reversed(factors) if call.name == "__rmatmul__" else factors
    return left, right, given.get("bias")


def _layer(mark: Mark) -> str:
    return mark.name.removesuffix(".weight")
