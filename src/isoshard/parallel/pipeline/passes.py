"""The forward and backward passes of one rank's stages, and what is kept between the two.

Note [Tied ends]: one process adds a tied weight's two gradients, and then accumulates the sum. So
the part after the blocks is a stage of the first rank's. Its backward pass only returns gradients,
which join the first stage's pass of the same item.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from isoshard.parallel.pipeline.call import StageCall
from isoshard.parallel.pipeline.convert import Pipeline
from isoshard.parallel.pipeline.line import Message
from isoshard.runtime import internals, trees
from isoshard.runtime.absent import holder_of

LossFunction = Callable[[Any, Any], Any]


class _Graph(NamedTuple):
    call: StageCall
    outputs: list[Tensor]


def loss_in(result: Any) -> Tensor:
    """What to differentiate, of the value that the user's `loss_fn` has returned."""
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(
            f"loss_fn must return a tensor with one element, or a tuple that starts with one; got "
            f"{got}. To evaluate, call forward_backward under torch.no_grad()."
        )
    return loss


class Passes:
    """One step's. An item is known by its index in the global batch."""

    def __init__(self, pipeline: Pipeline, model: nn.Module, loss_fn: LossFunction) -> None:
        self.results: dict[int, Any] = {}  # of the final stage, detached
        self._pipeline, self._run = pipeline, functools.partial(loss_fn, model)
        self._final = len(pipeline.stages.holders) - 1
        self._is_ring = self._final not in pipeline.stage_of  # see Note [Tied ends]
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._held: dict[int, list[tuple[GradientEdge, Tensor]]] = {}
        self._leaves: dict[int, list[set[Tensor]]] = {}  # of each stage's first two items
        hooks = sum(len(each) for m in model.modules() for each in internals.forward_hooks(m))
        code = getattr(getattr(loss_fn, "func", loss_fn), "__code__", type(loss_fn))
        self._key = code, torch.is_grad_enabled(), hooks

    def forward(self, stage: int, index: int, item: Any, received: Message | None) -> Message:
        call, final = StageCall(self._pipeline, stage, received, self._key), stage == self._final
        result = call.run(functools.partial(self._run, item), final=final)
        if torch.is_grad_enabled():
            outputs = [loss_in(result)] if final else call.outputs
            self._graphs[stage, index] = _Graph(call, outputs)
            if len(leaves := self._leaves.setdefault(stage, [])) < 2:
                leaves.append(_strangers(outputs, *leaves))
        if not final:
            return result
        self.results[index] = trees.map_tensors(Tensor.detach, result)
        return Message(None)

    def backward(self, stage: int, index: int, received: Message | None) -> Message:
        """A message's note says which of the stage's inputs or outputs have a gradient."""
        call, outputs = self._graphs.pop((stage, index))
        roots: list[tuple[Any, Tensor | None]]
        if stage == self._final:
            roots = [(outputs[0], None)]
        else:
            assert received is not None
            received.arrival.wait()
            roots = list(zip((outputs[i] for i in received.note), received.tensors, strict=True))
        if stage == self._final and self._is_ring:
            self._held[index] = _gradients_of_leaves(outputs[0], call.anchor)
        elif roots := [*roots, *(self._held.pop(index, ()) if stage == 0 else ())]:
            torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots])
        found = {place: grad for place, grad in enumerate(call.gradients) if grad is not None}
        return Message(list(found), list(found.values()))


def _accumulators(outputs: list[Tensor]) -> Iterator[Any]:
    """The nodes of the leaves that these were computed from."""
    seen: set[Any] = set()
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node


def _gradients_of_leaves(loss: Tensor, anchor: Tensor) -> list[tuple[GradientEdge, Tensor]]:
    nodes = list(_accumulators([loss]))
    edges = [GradientEdge(node, 0) for node in nodes]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            stack.enter_context(internals.without_hooks(node.variable))
        # With no leaf, autograd raises its usual error for a loss that needs no gradient.
        found = torch.autograd.grad(loss, edges or anchor, allow_unused=True)
    return [(edge, grad) for edge, grad in zip(edges, found, strict=True) if grad is not None]


def _strangers(outputs: list[Tensor], earlier: Collection[Tensor] = ()) -> set[Tensor]:
    """The leaves that are not the pipeline's. Raises for one that outlives its item."""
    leaves = (node.variable for node in _accumulators(outputs))
    found = {leaf for leaf in leaves if holder_of(leaf) is None}
    for leaf in found:
        if isinstance(leaf, nn.Parameter) or leaf in earlier:
            raise RuntimeError(
                f"loss_fn uses a trainable tensor of shape {list(leaf.shape)} that is not in the "
                "pipeline, and that only some stages would train. Make it a parameter of the model "
                "before pipeline_parallel, or freeze it."
            )
    return found
