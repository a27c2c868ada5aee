"""`matmul_format`: which weights are multiplied in FP8, and what their modules hold meanwhile."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F

from isoshard.parallel import expert, steps
from isoshard.parallel.products import FORWARD, TILE, fp8_linear
from isoshard.quant import Float8Tensor
from isoshard.runtime import backports, internals, marks, trees
from isoshard.sharding.core.param import ParamSpec
from isoshard.sharding.core.topology import Topology
from isoshard.tensor import Use, operation_of, untraced

Func = Callable[..., Any]

_BOOKKEEPING = (Use.METADATA, Use.HISTORY, Use.GRADIENT, Use.FREEZE, Use.HOOK, Use.SET_DATA)
# Whoever asks for these is about to read the memory, as a Triton kernel does.
_MEMORY = ("const_data_ptr", "data_ptr", "is_contiguous", "stride", "untyped_storage")


def choose(roots: Sequence[nn.Module], specs: Collection[ParamSpec]) -> None:
    """Mark the weights that only large linear layers hold. The model's head is left out."""
    modules = [module for root in roots for module in root.modules()]
    linears = [module for module in modules if isinstance(module, nn.Linear)]
    vocabularies = {each.num_embeddings for each in modules if isinstance(each, nn.Embedding)}
    if linears and linears[-1].out_features in vocabularies:
        linears.pop()
    features = {
        (id(internals.parameter_table(each)), "weight"): min(each.in_features, each.out_features)
        for each in linears
        if each.in_features % TILE == each.out_features % TILE == 0
    }
    for spec in specs:
        if spec.precision.matmul_format and spec.dtype.is_floating_point:
            fewest = min(features.get((id(table), key), 0) for table, key in spec.sites)
            spec.is_fp8 = fewest >= spec.precision.matmul_min_features


def check(roots: Sequence[nn.Module], specs: Collection[ParamSpec], topology: Topology) -> None:
    """Refuse layouts in which a rank has only part of an operand, and would find other scales."""
    modules = [module for root in roots for module in root.modules()]
    experts = [each for module in filter(expert.is_marked, modules) for each in module.modules()]
    dispatched = {id(internals.parameter_table(each)) for each in experts}
    converted = {step for root in roots for step, _ in steps.done(root)}
    # A part of a converted model has no record of that.
    converted |= {axis for axis, size in topology.grid.sizes.items() if size > 1}
    chosen = [spec for spec in specs if spec.is_fp8]
    for spec in chosen:
        causes = converted & {"tensor", "context"}
        if marks.CUT in spec.attributes:
            causes.add("tensor")
        if any(id(table) in dispatched for table, _ in spec.sites):
            causes.add("expert")
        if causes:
            raise ValueError(
                f"matmul_format can't multiply `{spec.name}` in FP8: {min(causes)} parallelism "
                "divides its operands, so their scales would not be one process's. Use data or "
                "pipeline parallelism, or give its module a precision without matmul_format."
            )
    asking = [spec.precision for spec in specs if spec.precision.matmul_format]
    if asking and not chosen and "pipeline" not in converted:  # another stage may have them
        warnings.warn(
            "matmul_format changes nothing here: no nn.Linear but the head has "
            f"{asking[0].matmul_min_features:,} features or more, in multiples of {TILE}, both in "
            "and out. Smaller layers are slower in FP8. To take them, lower matmul_min_features.",
            stacklevel=2,
        )


class Fp8Weight:
    """An unsharded weight whose values are `codes`, which `F.linear` multiplies as they are.

    The tensor itself only takes the gradient, until some other call reads it. It then gets the
    values that the codes stand for, and keeps them until it is resharded.
    """

    __slots__ = ()
    codes: Tensor | None
    scale_inv: Tensor

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            operands = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            weight, bias = operands["weight"], operands.get("bias")
            if isinstance(weight, Fp8Weight) and weight.codes is not None:
                return fp8_linear(operands["input"], weight, weight.codes, weight.scale_inv, bias)
        if _is_bookkeeping(func):
            with internals.without_overrides():
                return func(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return untraced(func, *args, **kwargs)
        if operation_of(func).use is Use.DIFFERENTIATE:  # a checkpoint will need the overrides
            args, kwargs = _replaced(get_gradient_edge, (args, kwargs))
        elif types == (cls,):
            _replaced(_decoded, (args, kwargs))
            with internals.without_overrides():
                return func(*args, **kwargs)
        else:  # another subclass takes the call, and sees an ordinary tensor
            args, kwargs = _replaced(lambda each: _decoded(each).view_as(each), (args, kwargs))
        return func(*args, **kwargs)


@torch.compiler.assume_constant_result
def _is_bookkeeping(func: Func) -> bool:
    operation = operation_of(func)
    reads_memory = operation.name in _MEMORY and not backports.is_compiling()  # guards ask too
    return operation.use in _BOOKKEEPING and not reads_memory


def _replaced(change: Callable[[Any], Any], tree: Any) -> Any:
    with internals.without_overrides():
        return trees.map_tensors(lambda t: change(t) if isinstance(t, Fp8Weight) else t, tree)


def _decoded(weight: Any) -> Tensor:
    if weight.codes is not None and not any(weight.stride()):  # it is still the placeholder
        with internals.unobserved():
            rounded = Float8Tensor(weight.codes, weight.scale_inv, FORWARD, weight.dtype)
            internals.set_data(weight, rounded.dequantize())
    return weight
