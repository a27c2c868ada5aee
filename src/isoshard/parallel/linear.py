"""The tensor-parallel linear layer, which may multiply in FP8."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from isoshard.parallel import collectives, functional, quantized
from isoshard.parallel.collectives import Pending, divide, lengths_of, wait
from isoshard.parallel.functional import Step
from isoshard.parallel.products import Operand, as_matrix, product
from isoshard.quant import Float8Tensor, Quantizer
from isoshard.runtime.compiling import never_compiled
from isoshard.transport import Group, Handle


@dataclass(frozen=True)
class ParallelLinear:
    """The arithmetic and the collectives of a linear layer whose weight is cut between `ranks`.

    Plans and `BasicLinear` both use it; the latter's docstring has the table of modes. Backward
    mirrors forward: a row layer's output gradient is handled as a column layer's input is.
    """

    ranks: tuple[int, ...]
    mode: Literal["column", "row"] | None  # None communicates nothing
    sequence: bool = False
    input: Quantizer | None = None
    weight: Quantizer | None = None
    gradient: Quantizer | None = None

    def __call__(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, reduce: Step | None = None
    ) -> Tensor:
        """`reduce` replaces an unquantized row layer's own sum over the ranks."""
        if self.mode == "row" and bias is not None and self.group.index:
            bias = functional.leave_out(bias)  # the first rank adds it
        if self.quantizes or (self.mode == "column" and (self.sequence or input.requires_grad)):
            return self._fused(input, weight, bias)
        output = F.linear(input, weight, bias)
        if self.mode != "row":
            return output
        if reduce is not None:
            return reduce(output)
        if self.sequence:
            return functional.reduce_scatter(output, self.group, 0, self.lengths(input))
        return functional.all_reduce(output, self.group)

    @property
    def group(self) -> Group:
        return Group.of(self.ranks)

    @property
    def quantizes(self) -> bool:
        return bool(self.input or self.weight or self.gradient)

    def lengths(self, input: Tensor) -> list[int]:
        """Each rank's number of tokens, if they are split."""
        if not self.sequence:
            return []
        if self.mode == "column":
            return lengths_of(input, self.group, 0)
        return divide(len(input), len(self.ranks))

    def sliced(self, tensor: Tensor, quantizer: Quantizer | None) -> Operand:
        """An operand whose features are split between the ranks."""
        if quantizer is None:
            return tensor
        if self.mode is None:
            return quantizer(tensor)
        return quantized.quantize_part(tensor, quantizer, self.group)

    def operand(
        self, tensor: Tensor, quantizer: Quantizer | None, lengths: list[int], *, whole: bool
    ) -> tuple[Operand, Handle]:
        """Start quantizing an activation. If it has `whole` features, gather any split tokens."""
        if not whole or self.mode is None:
            return self.sliced(tensor, quantizer), Handle()
        if quantizer is not None and self.sequence:
            return quantized.all_gather(tensor, quantizer, self.group, lengths)
        if quantizer is not None:
            return quantizer(tensor), Handle()
        if torch.is_grad_enabled() and self.sequence:  # in backward with create_graph
            return functional.all_gather(tensor, self.group, 0, lengths, partial=True), Handle()
        if torch.is_grad_enabled():
            return functional.copy(tensor, self.group), Handle()
        if self.sequence:
            return collectives.all_gather(tensor, self.group, 0, lengths)
        return tensor, Handle()

    def reduced(self, tensor: Tensor, lengths: list[int], *, partial: bool) -> Pending:
        """Start summing a product over the ranks, if it is `partial`."""
        if not partial:
            return tensor, Handle()
        group = self.group
        if torch.is_grad_enabled() and self.sequence:  # in backward with create_graph
            return functional.reduce_scatter(tensor, group, 0, lengths), Handle()
        if torch.is_grad_enabled():
            return functional.all_reduce(tensor, group), Handle()
        if self.sequence:
            return collectives.reduce_scatter(tensor, group, 0, lengths)
        return collectives.all_reduce(tensor, group)

    @never_compiled
    def _fused(self, *tensors: Any) -> Tensor:
        kind = tensors[0].device.type
        if torch.is_autocast_enabled(kind) and tensors[0].dtype != torch.float64:
            tensors = tuple(
                t if t is None else t.to(torch.get_autocast_dtype(kind)) for t in tensors
            )
        return _Linear.apply(*tensors, self)


class _Linear(torch.autograd.Function):
    """Products and collectives in one node, so that they can overlap and be quantized."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: ParallelLinear
    ) -> Tensor:
        ctx.layer, ctx.lengths, row = layer, layer.lengths(input), layer.mode == "row"
        factor = layer.sliced(weight, layer.weight)
        tokens, arrival = layer.operand(input, layer.input, ctx.lengths, whole=not row)
        arrival.wait()
        # Gathered tokens and quantized weights are made again, so that they aren't kept whole.
        if isinstance(tokens, Float8Tensor) and (row or not layer.sequence):
            ctx.save_for_backward(tokens.data, weight, tokens.scale_inv)
        else:
            ctx.save_for_backward(input, weight)
        ctx.dtype = input.dtype
        output = product(tokens, 1, factor, 1, bias).view(*tokens.shape[:-1], len(weight))
        # Detached, since autograd forbids editing in place a view that was made here.
        return wait(layer.reduced(output, ctx.lengths, partial=row)).detach()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        backward = once_differentiable(_gradients) if ctx.layer.quantizes else _gradients
        return backward(ctx, gradient)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, *scales = ctx.saved_tensors
    layer, lengths, row = ctx.layer, ctx.lengths, ctx.layer.mode == "row"
    for_input, for_weight, for_bias, _ = ctx.needs_input_grad
    results: list[Pending | None] = [None, None, None]
    factor = layer.sliced(weight, layer.weight) if for_input else weight
    upstream, arrival = layer.operand(gradient, layer.gradient, lengths, whole=row)
    arrival.wait()
    # The gather overlaps the first product, and the reduction overlaps the second.
    if scales:
        tokens: Operand = Float8Tensor(input, scales[0], layer.input, ctx.dtype)
        arrival = Handle()
    elif for_weight:
        tokens, arrival = layer.operand(input, layer.input, lengths, whole=not row)
    if for_input:
        share = product(upstream, 1, factor, 0).view(*upstream.shape[:-1], weight.shape[1])
        results[0] = layer.reduced(share, lengths, partial=layer.mode == "column")
    if for_weight:
        arrival.wait()
        results[1] = product(upstream, 0, tokens, 0), Handle()
    if for_bias:
        total = as_matrix(gradient).sum(0)
        split = row and layer.sequence
        results[2] = collectives.all_reduce(total, layer.group) if split else (total, Handle())
    return *(result and wait(result) for result in results), None
