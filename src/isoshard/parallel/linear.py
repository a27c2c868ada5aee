"""A linear layer that is tensor-parallel from the start, and may multiply in FP8."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from isoshard.parallel import moves, quantized, slices
from isoshard.parallel.peers import GroupArgument, Peers, Started, divide, finish
from isoshard.parallel.products import Operand, as_matrix, product
from isoshard.quant import Quantizer
from isoshard.runtime import marks
from isoshard.transport import Handle


class BasicLinear(nn.Module):
    """`nn.Linear`, with its weight cut between ranks. Sizes are those of the whole layer.

    | mode     | weight  | forward    | backward   | with `sequence_parallel`         |
    | "column" | rows    | nothing    | all-reduce | all-gather; reduce-scatter       |
    | "row"    | columns | all-reduce | nothing    | reduce-scatter; all-gather       |

    Args:
        tensor_parallel_group: Defaults to all ranks.
        sequence_parallel: A column layer's input, or a row layer's output, is split along
            dimension 0.
        input_quantizer, weight_quantizer, grad_output_quantizer: Round that operand to FP8 in
            all its products, as the whole layer would, and send it so if it is gathered.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: Literal["column", "row"] | None = None,
        tensor_parallel_group: GroupArgument = None,
        sequence_parallel: bool = False,
        input_quantizer: Quantizer | None = None,
        weight_quantizer: Quantizer | None = None,
        grad_output_quantizer: Quantizer | None = None,
    ) -> None:
        super().__init__()
        if tensor_parallel_mode not in (None, "column", "row"):
            raise ValueError(
                f"tensor_parallel_mode is 'column', 'row' or None; got {tensor_parallel_mode!r}."
            )
        if sequence_parallel and tensor_parallel_mode is None:
            raise ValueError("sequence_parallel needs tensor_parallel_mode='column' or 'row'.")
        quantized.check_quantizer("input_quantizer", input_quantizer)
        quantized.check_quantizer("weight_quantizer", weight_quantizer)
        quantized.check_quantizer("grad_output_quantizer", grad_output_quantizer)
        self.in_features, self.out_features = in_features, out_features
        self.tensor_parallel_mode, self.sequence_parallel = tensor_parallel_mode, sequence_parallel
        peers = None if tensor_parallel_mode is None else Peers.of(tensor_parallel_group)
        self._recipe = _Recipe(
            peers if peers and peers.size > 1 else None,
            tensor_parallel_mode == "column",
            sequence_parallel,
            input_quantizer,
            weight_quantizer,
            grad_output_quantizer,
        )
        self.weight = self._parameter([out_features, in_features], device, dtype)
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", self._parameter([out_features], device, dtype) if bias else None
        )
        if self._recipe.peers:
            slices.keep_marks(self)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw what `nn.Linear` would, and keep this rank's slice."""
        like = self.weight
        dense = nn.Linear(
            self.in_features, self.out_features, self.bias is not None, like.device, like.dtype
        )
        with torch.no_grad():
            for param, whole in zip(self.parameters(), dense.parameters(), strict=True):
                # `materialize` lends whole parameters.
                split = marks.split_of(param) if param.shape != whole.shape else None
                param.copy_(split.cut(whole) if split else whole)

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        weight, bias, recipe = self.weight, self.bias, self._recipe
        if input.ndim < 1 + self.sequence_parallel or input.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"This rank's part of {self} takes {'tokens of ' * self.sequence_parallel}"
                f"{weight.shape[1]} features; got the shape {list(input.shape)}."
            )
        tensors: list[Any] = [input, weight, bias]
        if torch.is_autocast_enabled(kind := input.device.type) and input.dtype != torch.float64:
            tensors = [t if t is None else t.to(torch.get_autocast_dtype(kind)) for t in tensors]
        return _Linear.apply(*tensors, recipe)

    def extra_repr(self) -> str:
        names = "in_features", "out_features", "tensor_parallel_mode", "sequence_parallel"
        shown = [f"{name}={getattr(self, name)!r}" for name in names]
        return ", ".join([*shown, f"bias={self.bias is not None}"])

    def _parameter(
        self, shape: list[int], device: torch.device | str | None, dtype: torch.dtype | None
    ) -> nn.Parameter:
        peers, dim = self._recipe.peers, 0 if self._recipe.column else 1
        if peers is None or dim == len(shape):
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        lengths = divide(shape[dim], peers.size)
        shape[dim] = lengths[peers.index]
        param = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        marks.set_split(param, peers.split(dim, [lengths]))
        return param


@dataclass(frozen=True)
class _Recipe:
    """Backward mirrors forward: a row layer's gradient travels as a column layer's input does."""

    peers: Peers | None
    column: bool
    sequence: bool
    input: Quantizer | None
    weight: Quantizer | None
    gradient: Quantizer | None

    def lengths(self, input: Tensor) -> list[int]:
        if self.peers is None or not self.sequence:
            return []
        if self.column:
            return moves.lengths_of(input, self.peers, 0)
        return divide(len(input), self.peers.size)

    def sliced(self, tensor: Tensor, quantizer: Quantizer | None) -> Operand:
        """An operand whose features are split between the ranks."""
        if quantizer is None:
            return tensor
        if self.peers is None:
            return quantizer(tensor)
        return quantized.quantize_part(tensor, quantizer, self.peers)

    def operand(
        self, tensor: Tensor, quantizer: Quantizer | None, lengths: list[int], *, whole: bool
    ) -> tuple[Operand, Handle]:
        """Start making an activation ready. If it is to be `whole`, gather any split tokens."""
        if not whole:
            return self.sliced(tensor, quantizer), Handle()
        if self.peers is None or not self.sequence:
            return tensor if quantizer is None else quantizer(tensor), Handle()
        if quantizer is None:
            return self.peers.gather(tensor, 0, lengths)
        return quantized.gather(tensor, quantizer, self.peers, lengths)

    def total(self, tensor: Tensor, lengths: list[int], *, partial: bool) -> Started:
        if self.peers is None or not partial:
            return tensor, Handle()
        if self.sequence:
            return self.peers.reduce_scatter(tensor, 0, lengths)
        return self.peers.all_reduce(tensor)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, recipe: _Recipe
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.recipe, ctx.lengths = recipe, recipe.lengths(input)
        factor = recipe.sliced(weight, recipe.weight)
        tokens, arrival = recipe.operand(input, recipe.input, ctx.lengths, whole=recipe.column)
        arrival.wait()
        output = product(tokens, 1, factor, 1).view(*tokens.shape[:-1], len(weight))
        output = finish(recipe.total(output, ctx.lengths, partial=not recipe.column))
        # Detached, since autograd forbids editing in place a view that was made here.
        return (output if bias is None else output.add_(bias)).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        recipe, lengths, column = ctx.recipe, ctx.lengths, ctx.recipe.column
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        results: list[Started | None] = [None, None, None]
        factor = recipe.sliced(weight, recipe.weight) if for_input else weight
        upstream, arrival = recipe.operand(gradient, recipe.gradient, lengths, whole=not column)
        arrival.wait()
        # The gather overlaps the first product, and the reduction overlaps the second.
        if for_weight:
            tokens, arrival = recipe.operand(input, recipe.input, lengths, whole=column)
        if for_input:
            share = product(upstream, 1, factor, 0).view(*upstream.shape[:-1], weight.shape[1])
            results[0] = recipe.total(share, lengths, partial=column)
        if for_weight:
            arrival.wait()
            results[1] = product(upstream, 0, tokens, 0), Handle()
        if for_bias:
            total = as_matrix(gradient).sum(0)
            by_token = recipe.peers and recipe.sequence and not column
            results[2] = recipe.peers.all_reduce(total) if by_token else (total, Handle())
        return *(result and finish(result) for result in results), None
