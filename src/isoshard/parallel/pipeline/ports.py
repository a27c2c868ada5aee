"""The tensors that go from stage to stage, and their gradients.

Note [Ports]: each tensor that enters or leaves a part has the same number on all stages. A stage
catches the gradients at the ports of replayed calls, and the stage that made the call goes on from
there. So code that several stages run is differentiated once, and sums keep one process's order.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from isoshard.parallel import functional, oracle
from isoshard.parallel.borders import Border
from isoshard.parallel.pipeline.line import Form
from isoshard.parallel.snapshot import Path, version
from isoshard.runtime import internals
from isoshard.runtime.compiling import never_compiled

Port = tuple[int, Path | int]  # a call's number, and an argument's path or a result's number


class Label(NamedTuple):
    """What a later stage must know of a result, beside its values."""

    form: Form
    is_inside: bool  # of tensor parallelism's border, as shared keys and values are
    split: Any


class Ports:
    """Those of one stage's forward pass."""

    def __init__(self, received: dict[Port, Tensor], border: Border | None) -> None:
        self._received, self._audit = received, border and border.audit
        self._outgoing: dict[Port, tuple[Tensor, int]] = {}  # with their versions
        self.anchor = torch.empty(0, requires_grad=True)  # the received tensors' autograd leaf
        self.edges: dict[Port, GradientEdge] = {}
        self.gradients: dict[Port, Tensor] = {}

    def label(self, tensor: Tensor) -> Label:
        is_inside = bool(self._audit and self._audit.is_inside(tensor))
        return Label(Form.of(tensor), is_inside, vars(tensor).get(oracle.SPLIT))

    def arrive(self, port: Port, label: Label, name: str) -> Tensor:
        """A placeholder, if the values have not been sent."""
        if (value := self._received.pop(port, None)) is None:
            return label.form.placeholder(f"the output of `{name}`")
        value = _Arrival.apply(self.anchor, [value]) if label.form.requires_grad else value
        if self._audit and label.is_inside:
            self._audit.mark(value, "enter", f"`{name}`")
        if label.split is not None:
            vars(value)[oracle.SPLIT] = label.split
        return value

    def connect(self, port: Port, tensor: Tensor, *, is_replayed: bool) -> None:
        edge = self.edges[port] = get_gradient_edge(tensor)
        if is_replayed:
            internals.drop_hooks(tensor)  # the stage that made the call has them too
            catch = functools.partial(_catch, self.gradients, port, edge.output_nr)
            edge.node.register_prehook(catch)
        if self._audit and self._audit.is_inside(tensor):  # the next stage goes on inside
            alias = functional.apply(tensor, Tensor.detach, lambda gradient: gradient)
            self.edges[port] = get_gradient_edge(self._audit.mark(alias, "leave", "a stage"))

    def send(self, port: Port, tensor: Tensor) -> None:
        self._outgoing[port] = tensor, version(tensor)

    def withhold(self, port: Port) -> None:
        del self._outgoing[port]

    def take_outgoing(self) -> dict[Port, Tensor]:
        """Without those that have since been edited in place."""
        outgoing, self._outgoing = self._outgoing, {}
        return {port: t.detach() for port, (t, then) in outgoing.items() if version(t) == then}


@never_compiled
def _catch(found: dict[Port, Tensor], port: Port, place: int, gradients: Any) -> Any:
    if torch.is_grad_enabled() or port in found:
        raise RuntimeError(
            "loss_fn differentiates through the pipeline, which only forward_backward can do, "
            "and only once. Return the loss without calling backward or autograd.grad."
        )
    if gradients[place] is not None:
        found[port] = gradients[place]
    return *gradients[:place], None, *gradients[place + 1 :]


class _Arrival(torch.autograd.Function):
    """Puts a received tensor in the graph. The list keeps autograd from making it a view."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, value: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: None) -> tuple[None, None]:
        return None, None
