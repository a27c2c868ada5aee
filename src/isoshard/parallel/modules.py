"""The modules of `isoshard.nn`. Lengths that the ranks don't divide are shared out evenly."""

from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from isoshard.parallel import functional, quantized, weights
from isoshard.parallel.collectives import divide, lengths_of, ranks_of, split_between
from isoshard.parallel.linear import ParallelLinear
from isoshard.parallel.weights import checked_dim, own_slice
from isoshard.quant import Quantizer
from isoshard.runtime import marks
from isoshard.runtime.compiling import never_compiled
from isoshard.tensor import rows
from isoshard.transport import Group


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
        tensor_parallel_group: ProcessGroup | None = None,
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
        ranks = () if tensor_parallel_mode is None else ranks_of(tensor_parallel_group)
        self._layer = ParallelLinear(
            ranks,
            tensor_parallel_mode if len(ranks) > 1 else None,
            sequence_parallel and len(ranks) > 1,
            input_quantizer,
            weight_quantizer,
            grad_output_quantizer,
        )
        self.weight = self._parameter([out_features, in_features], device, dtype)
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", self._parameter([out_features], device, dtype) if bias else None
        )
        self.register_load_state_dict_pre_hook(weights.cut_loaded)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw what `nn.Linear` would, and keep this rank's slice."""
        like = self.weight
        dense = nn.Linear(
            self.in_features, self.out_features, self.bias is not None, like.device, like.dtype
        )
        with torch.no_grad():
            for param, whole in zip(self.parameters(), dense.parameters(), strict=True):
                if rows.is_unsharded_slice(param) and (split := marks.split_of(param)):
                    param.to_local().copy_(split.cut(whole))  # with no check that ranks agree
                else:
                    param.copy_(whole)

    @never_compiled
    def forward(self, input: Tensor) -> Tensor:
        weight = own_slice(self.weight)
        if input.ndim < 1 + self.sequence_parallel or input.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"This rank's part of {self} takes {'tokens of ' * self.sequence_parallel}"
                f"{weight.shape[1]} features; got the shape {list(input.shape)}."
            )
        return self._layer(input, weight, own_slice(self.bias))

    def extra_repr(self) -> str:
        names = "in_features", "out_features", "tensor_parallel_mode", "sequence_parallel"
        shown = [f"{name}={getattr(self, name)!r}" for name in names]
        return ", ".join([*shown, f"bias={self.bias is not None}"])

    def _parameter(
        self, shape: list[int], device: torch.device | str | None, dtype: torch.dtype | None
    ) -> nn.Parameter:
        ranks, dim = self._layer.ranks, 0 if self._layer.mode == "column" else 1
        if self._layer.mode is None or dim == len(shape):
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        lengths = divide(shape[dim], len(ranks))
        shape[dim] = lengths[ranks.index(dist.get_rank())]
        mine = torch.empty(shape, device=device, dtype=dtype)
        split = split_between(ranks, dim, [lengths])
        name = f"BasicLinear.{'weight' if len(shape) == 2 else 'bias'}"
        return weights.new_slice(mine, split, name, weights.cut_by_hand, trainable=True)


class _GroupModule(nn.Module):
    def __init__(self, process_group: ProcessGroup | None = None) -> None:
        super().__init__()
        self._ranks = ranks_of(process_group)

    @property
    def _group(self) -> Group:
        return Group.of(self._ranks)  # on first use, since making a group is collective

    def extra_repr(self) -> str:
        return f"ranks={list(self._ranks)}"


class _AlongDim(_GroupModule):
    def __init__(self, process_group: ProcessGroup | None = None, *, dim: int = 0) -> None:
        super().__init__(process_group)
        self.dim = dim

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dim={self.dim}"

    def _shares(self, whole: Tensor) -> list[int]:
        return divide(whole.size(checked_dim(whole, self.dim)), self._group.size)


class AllReduce(_GroupModule):
    """Sums over the ranks. Backward passes the gradient on."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.all_reduce(input, self._group)


class Copy(_GroupModule):
    """Passes its input on. Backward sums over the ranks."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.copy(input, self._group)


class AllGather(_AlongDim):
    """Joins the ranks' inputs along `dim`. Backward is a reduce-scatter."""

    def forward(self, input: Tensor) -> Tensor:
        lengths = lengths_of(input, self._group, checked_dim(input, self.dim))
        return functional.all_gather(input, self._group, self.dim, lengths, partial=True)


class ReduceScatter(_AlongDim):
    """Sums over the ranks, and keeps this rank's part along `dim`. Backward is an all-gather."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.reduce_scatter(input, self._group, self.dim, self._shares(input))


class Split(_AlongDim):
    """Keeps this rank's part along `dim`. Backward is an all-gather."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.split(input, self._group, self.dim, self._shares(input))
