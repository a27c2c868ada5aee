"""One call of a module of experts on their owner, and the autograd graph that it leaves."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from isoshard.runtime import internals
from isoshard.sharding.core.param import ExpertLayer


class ExpertGraph:
    """Some sources' rows, through some of an owner's experts.

    It holds no weights, which may be casts or copies: backward is given them again.
    """

    def __init__(self, layer: ExpertLayer, counts: dict[int, list[int]], experts: slice) -> None:
        self.sources, self.experts = list(counts), experts
        self._layer, self._runs = layer, [each[experts] for each in counts.values()]
        self._starts = [sum(each[: experts.start]) for each in counts.values()]
        self._weight_rows = experts if layer.fused else slice(None)
        self._leaves: list[Tensor] = []  # the rows and the weights
        self._edge: Any = None  # to the output
        self._weights: list[Tensor] = []  # only during backward

    def forward(
        self, inputs: dict[int, Tensor], weights: list[Tensor], needs: int, **how: Any
    ) -> dict[int, Tensor]:
        """Each source's output. `needs` has a bit for each weight that may get a gradient."""
        if self._layer.fused and not any(map(any, self._runs)):
            return {}
        leaves = [
            weight[self._weight_rows].detach().requires_grad_(bool(needs >> index & 1))
            for index, weight in enumerate(weights)
        ]
        self._leaves = [self._join(inputs).requires_grad_(), *leaves]
        rows, *views = (leaf.view_as(leaf) for leaf in self._leaves)
        refuse = functools.partial(_refuse_escape, self._layer)
        unpack = functools.partial(_unpack, refuse, self._weights)
        with saved_tensors_hooks(functools.partial(_pack, leaves), unpack):
            output = self._layer.run(views, rows, self._runs, **how)
        self._edge = get_gradient_edge(output) if output.grad_fn else None
        for leaf in self._leaves:
            leaf.data = leaf.new_empty(()).expand_as(leaf)  # autograd needs only the shape
            if leaf.requires_grad:
                leaf.register_post_accumulate_grad_hook(refuse)
        return self._split(output)

    def backward(
        self, gradients: dict[int, Tensor], weights: list[Tensor], needs: int
    ) -> tuple[dict[int, Tensor], list[Tensor | None]]:
        """The gradient of each source's rows, and those of the weights. None stands for zeros."""
        if not self._leaves:
            return {}, [None] * needs.bit_count()
        rows, *leaves = self._leaves
        wanted = [rows, *(leaf for index, leaf in enumerate(leaves) if needs >> index & 1)]
        found: list[Tensor | None] = [None] * len(wanted)
        if self._edge is not None:
            self._weights += (weight[self._weight_rows] for weight in weights)
            with torch.autocast(rows.device.type, enabled=False):
                given = self._join(gradients)
                found = list(torch.autograd.grad([self._edge], wanted, [given], allow_unused=True))
            self._weights.clear()
        return self._split(torch.zeros_like(rows) if found[0] is None else found[0]), found[1:]

    def _join(self, tensors: dict[int, Tensor]) -> Tensor:
        spans = zip(self.sources, self._starts, map(sum, self._runs), strict=True)
        return torch.cat([tensors[source].narrow(0, *span) for source, *span in spans])

    def _split(self, tensor: Tensor) -> dict[int, Tensor]:
        pieces = tensor.detach().split(list(map(sum, self._runs)))
        return dict(zip(self.sources, pieces, strict=True))


def _pack(weights: list[Tensor], tensor: Tensor) -> Any:
    base = internals.view_base(tensor)
    for index, weight in enumerate(weights):
        if base is weight and tensor.dtype == weight.dtype:
            offset = tensor.storage_offset() - weight.storage_offset()
            return index, tensor.shape, tensor.stride(), offset
    return tensor.detach()


def _unpack(refuse: Callable[[], None], weights: list[Tensor], packed: Any) -> Tensor:
    if not weights:
        refuse()
    if isinstance(packed, Tensor):
        return packed
    index, shape, strides, offset = packed
    return weights[index].as_strided(shape, strides, weights[index].storage_offset() + offset)


def _refuse_escape(layer: ExpertLayer, *leaf: Tensor) -> None:
    """Backward has come into an owner's graph, and not through a dispatch."""
    raise layer.refusal("a loss uses a tensor that it computes and does not return")
