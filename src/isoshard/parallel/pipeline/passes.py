"""The forward and backward passes of one rank's stages, and what is kept between the two.

Note [Tied ends]: one process adds a tied weight's two gradients, and then accumulates the sum. So
the part after the blocks is a stage of the first rank's. Its backward pass only returns gradients,
which join the first stage's pass of the same item.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from isoshard.parallel.functional import Parted
from isoshard.parallel.pipeline import escapes
from isoshard.parallel.pipeline.call import StageCall
from isoshard.parallel.pipeline.comparison import Verdicts
from isoshard.parallel.pipeline.convert import Pipeline
from isoshard.parallel.pipeline.line import Message, take_apart
from isoshard.parallel.pipeline.ports import Ports
from isoshard.parallel.pipeline.state import States
from isoshard.parallel.snapshot import is_cache
from isoshard.runtime import internals, trees
from isoshard.runtime.absent import first_absent, holder_of, in_stage, refusal

_THOROUGH_EVERY = 64  # steps; see Note [Sampled checks]


class _Graph(NamedTuple):
    loss: Tensor | None  # of the final stage
    ports: Ports
    search: escapes.Search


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

    def __init__(
        self, pipeline: Pipeline, divided: nn.Module, loss_fn: Any, last_round: int
    ) -> None:
        """From the index `last_round` on, each item is the last that its ranks run."""
        self.results: dict[int, Any] = {}  # of the final stage, detached
        stages, self._history = pipeline.stages, pipeline.history
        self.states = States(stages, pipeline.place, self._history, divided, loss_fn)
        self._stages, self._border, self._final = stages, pipeline.border, len(stages.holders) - 1
        self._is_ring = self._final not in stages.last_blocks  # see Note [Tied ends]
        self._overlaps = last_round > 0
        self._first_sample = last_round if self._history.steps % _THOROUGH_EVERY else 0
        self._history.steps += 1
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._held: dict[int, list[tuple[GradientEdge, Tensor]]] = {}
        self._leaves: dict[int, list[set[Tensor]]] = {}  # of a stage's first item, and if any, next
        self._suspects: escapes.Suspects = []
        self._verdicts: Verdicts = []

    def forward(
        self, stage: int, index: int, run: Callable[[], Any], received: Message | None
    ) -> Message:
        is_final = stage == self._final
        scanned = self._history.scanned if index < self._first_sample else None
        call = StageCall(self._stages, self.states, self._border, stage, received, scanned)
        result = call.run(run)
        self._verdicts += call.verdicts
        if is_final:
            _check_result(result)
            self.results[index] = trees.map_tensors(_detached, result)
        if torch.is_grad_enabled():
            loss = loss_in(result) if is_final else None
            graph = self._graphs[stage, index] = _Graph(loss, call.ports, call.search)
            del call  # it holds tensors too
            graph.search.suspects = escapes.still_held(graph.search.suspects, [0])
            if len(leaves := self._leaves.setdefault(stage, [])) < 2 and all(leaves):
                nodes = [edge.node for edge in graph.ports.edges.values()]
                found = _strangers(nodes if loss is None else [loss.grad_fn], *leaves)
                leaves.append(found - {graph.ports.anchor})
        return Message(None) if is_final else result

    def backward(self, stage: int, index: int, received: Message | None) -> Message:
        """A message's note has the ports of its gradients. See Note [Ports]."""
        loss, ports, search = self._graphs.pop((stage, index))
        escapes.require_held(search.suspects)
        self._suspects += search.suspects
        roots: list[tuple[Any, Tensor | None]] = [(loss, None)]
        if loss is None:
            assert received is not None
            received.arrival.wait()
            pairs = zip(received.note, received.tensors, strict=True)
            roots = [(ports.edges[port], gradient) for port, gradient in pairs]
        if loss is not None and self._is_ring:
            self._held[index] = _gradients_of_leaves(loss, ports.anchor)
        elif roots := [*roots, *(self._held.pop(index, ()) if stage == 0 else ())]:
            torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots])
        return Message(list(ports.gradients), list(ports.gradients.values()))

    def problem(self) -> str | None:
        """Why the step that has ended is not that of one process, if it is not."""
        if survivors := escapes.still_held(self._suspects, [1, 2]):
            return str(escapes.escaped(survivors[0][0]))
        if self._overlaps and (name := self.states.reordered):
            cause = f"a checkpoint updates the buffers of {name} again, after later batches have"
            return str(refusal(cause, "Put that module in eval mode, or outside the checkpoint."))
        if self._verdicts and not internals.faking():
            refusals, flags = zip(*self._verdicts, strict=True)
            for error in itertools.compress(refusals, torch.stack(flags).tolist()):
                return str(error())
        return None


def _detached(tensor: Tensor) -> Tensor:
    return (tensor.whole() if isinstance(tensor, Parted) else tensor).detach()


def _check_result(result: Any) -> None:
    """All ranks will be sent what `loss_fn` has returned."""
    if any(map(is_cache, trees.leaves(result))):
        raise TypeError(
            "loss_fn returned `past_key_values`, of which each pipeline stage has only its own "
            "part. Call the model with use_cache=False, or return only the logits."
        )
    try:
        take_apart(result)
    except TypeError as error:
        raise TypeError(
            f"loss_fn returned a value that can't be sent to the other ranks ({error}). Return "
            "tensors, numbers and containers of them."
        ) from error
    if (absent := first_absent(result)) is not None:
        with in_stage():
            raise absent.error()


def accumulators(nodes: list[Any]) -> Iterator[Any]:
    """The nodes of the leaves that lie behind these."""
    seen: set[Any] = set()
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node


def _gradients_of_leaves(loss: Tensor, anchor: Tensor) -> list[tuple[GradientEdge, Tensor]]:
    nodes = list(accumulators([loss.grad_fn]))
    edges = [GradientEdge(node, 0) for node in nodes]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            stack.enter_context(internals.without_hooks(node.variable))
        # With no leaf, autograd raises its usual error for a loss that needs no gradient.
        found = torch.autograd.grad(loss, edges or anchor, allow_unused=True)
    return [(edge, grad) for edge, grad in zip(edges, found, strict=True) if grad is not None]


def _strangers(nodes: list[Any], earlier: Collection[Tensor] = ()) -> set[Tensor]:
    """The leaves that are not the pipeline's. Raises for one that outlives its item."""
    leaves = (node.variable for node in accumulators(nodes))
    found = {leaf for leaf in leaves if holder_of(leaf) is None}
    for leaf in found:
        if isinstance(leaf, nn.Parameter) or leaf in earlier:
            raise RuntimeError(
                f"loss_fn uses a trainable tensor of shape {list(leaf.shape)} that is not in the "
                "pipeline, and that only some stages would train. Make it a parameter of the model "
                "before pipeline_parallel, or freeze it."
            )
    return found
