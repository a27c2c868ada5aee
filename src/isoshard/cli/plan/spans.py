"""Cutting one micro-batch's forward and backward pass at the model's blocks.

Note [Repeats]: a fake operation takes longer than most real ones, and a large model has many blocks
that are alike. Only one of each kind runs. The others hand their input on, and copy its figures.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from isoshard.cli.plan.faking import tensors_in
from isoshard.cli.plan.meter import Meter, Usage
from isoshard.parallel.context import SplitTensor
from isoshard.runtime import internals, trees
from isoshard.runtime.wrapping import Call, wrap
from isoshard.sharding.module.units import repeated_blocks

_NUMBERING = re.compile(r"(^|_)layer_?(idx|id|num|number)$")


@dataclass
class Span:
    """One call of a block, or else some of the code around the blocks."""

    block: str = ""
    forward: Usage = field(default_factory=Usage)
    backward: Usage = field(default_factory=Usage)
    handed: int = 0  # the bytes of its differentiable inputs
    twin: str = ""  # the block that ran in its place


class Recorder:
    """Wraps the blocks. Call the model once, and then `backward`."""

    def __init__(
        self, model: nn.Module, meter: Meter, twins: Mapping[str, str] | None = None
    ) -> None:
        """`twins` is from `twins_in`, for a model whose repeated blocks are hollow."""
        self._meter, self._twins = meter, twins or {}
        self.heads: set[Tensor] = set()  # the parameters whose gradients the last span completes
        self._model = model
        self._spans: list[Span] = []
        self._traced: dict[Hashable, tuple[str, int | None, int]] = {}
        self._masks: list[object] = []
        self._differentiating: int | None = None  # the index of the span
        names = {module: name for name, module in model.named_modules()}
        found = [*map(names.__getitem__, repeated_blocks(model)), *self._twins]
        self.blocks = {name: model.get_submodule(name) for name in found}
        for name, block in self.blocks.items():
            siblings = list(model.get_submodule(name.rpartition(".")[0]).children())
            wrap(block, partial(self._run, name, block is siblings[0], block is siblings[-1]))
        self._open(Span(), [])

    def backward(self, loss: Tensor) -> list[Span]:
        self._differentiating = len(self._spans) - 1
        self._meter.usage = self._spans[-1].backward
        loss.backward()
        self._reach(-1)
        ran = {span.block: span for span in self._spans if not span.twin}
        for span in self._spans:
            if span.twin:
                span.forward, span.backward = ran[span.twin].forward, ran[span.twin].backward
        return self._spans

    def _run(
        self, name: str, first: bool, last: bool, block: nn.Module, call: Call, /, *a: Any, **k: Any
    ) -> Any:
        if self._differentiating is not None:  # a checkpoint is recomputing it
            return call(*a, **k)
        inputs = tensors_in((a, k))
        # A mask is freed by the last block to use it, which its twins would do again.
        self._masks += [each for each in trees.leaves((a, k)) if not isinstance(each, Tensor)]
        differentiable = [tensor for tensor in inputs if tensor.requires_grad]
        span = Span(name, handed=sum(map(_held_bytes, differentiable or inputs[:1])))
        self._open(span, inputs[:1])
        # The ends differ: other code holds the first one's input and the last one's output.
        kind = None if first or last else self._twins.get(name) or _kind(block, inputs)
        routed = internals.hugging_face_collected().get("router_logits", [])
        if kind in self._traced:
            span.twin, extra, routers = self._traced[kind]
            output = inputs[0] if extra is None else (inputs[0], *[None] * extra)
            # The balancing loss has a term for each block.
            routed += [logits.clone() for logits in routed[len(routed) - routers :]]
        else:
            before, output = len(routed), call(*a, **k)
            hidden, *rest = output if type(output) is tuple else (output,)
            is_alike = isinstance(hidden, Tensor) and _facts(hidden) == _facts(inputs[0])
            if kind and is_alike and all(each is None for each in rest):
                extra = len(rest) if type(output) is tuple else None
                self._traced[kind] = name, extra, len(routed) - before
        if last:
            self._open(Span(), tensors_in(output)[:1])
        return output

    def _open(self, span: Span, hidden: list[Tensor]) -> None:
        """Backward leaves `span` for the one before when `hidden` gets its gradient."""
        before = len(self._spans) - 1
        for tensor in hidden:
            if tensor.requires_grad:
                tensor.register_hook(lambda _: self._reach(before))
        self._spans.append(span)
        self._meter.usage, self._meter.operations = span.forward, 0 if span.block else None

    def _reach(self, index: int) -> None:
        """The gradients of a block that backward has left are the engine's, and not counted."""
        assert self._differentiating is not None
        if index < self._differentiating:
            if self._differentiating == len(self._spans) - 1:
                self.heads = {p for p in self._model.parameters() if p.grad is not None}
            for span in self._spans[index + 1 : self._differentiating + 1]:
                if span.block:
                    self.blocks[span.block].zero_grad()
            self._differentiating = index
            self._meter.usage = self._spans[index].backward if index >= 0 else Usage()


def twins_in(spans: Sequence[Span]) -> dict[str, str]:
    """For each block, the one that runs in its place, or itself."""
    twins: dict[str, str] = {}
    for span in spans:
        if span.block:
            twins.setdefault(span.block, span.twin or span.block)
    return twins


def hollow_out(block: nn.Module) -> None:
    """Hide its parts from conversions, whose time grows faster than the number of blocks."""
    for table in internals.child_table(block), internals.parameter_table(block):
        vars(block).update(table)  # the model's own code may still look at them
        table.clear()


def _held_bytes(tensor: Tensor) -> int:
    parts = tensor.parts() if isinstance(tensor, SplitTensor) else [tensor]
    return sum(part.nbytes for part in parts)


def _kind(block: nn.Module, inputs: list[Tensor]) -> Hashable:
    """What is equal for blocks that do the same work."""
    settings = [
        (type(module), name, value)
        for module in block.modules()
        for name, value in vars(module).items()
        if type(value) in (bool, int, str) and not _NUMBERING.search(name)
    ]
    return *settings, *map(_facts, (*block.parameters(), *inputs))


def _facts(tensor: Tensor) -> Hashable:
    return tuple(tensor.shape), tensor.dtype, tensor.requires_grad
