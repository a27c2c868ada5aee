"""Checking that gradients enter and leave a border only where it sums them.

Inside a border gradients are partial (see Note [Partial gradients]), so each path through the
autograd graph must cross it at the nodes that it has marked. A loss on an activation that a hook or
an attribute has kept breaks that rule, and so does a tensor that a region uses without being passed
it. The graph is walked before backward starts, whenever its size or its top is new.
"""

import weakref
from collections.abc import Iterator
from typing import Any, Literal

import torch
import wrapt
from torch import Tensor

from isoshard.parallel.oracle import INTERVAL
from isoshard.runtime import internals
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_job
from isoshard.runtime.errors import ConversionError

Kind = Literal["enter", "inside", "leave"]

_OWNED = "_isoshard_owned"


def owned(tensor: Any) -> Any:
    """Mark a weight whose layer sees to its gradient, on whichever side of a border."""
    if tensor is not None and tensor.requires_grad:
        node = tensor.grad_fn
        (vars(tensor) if node is None else node.metadata)[_OWNED] = True
    return tensor


class Audit:
    """That of one border."""

    def __init__(self) -> None:
        self.is_possible = True  # False once part of the graph has been hidden or mirrored
        self._start: int | None = None  # the number of the first node since the last backward
        self._first = self._last = 0
        self._latest: Any = lambda: None  # a weak reference to the newest node of ours
        self._seen: set[object] = set()
        self._passes = 0

    def __deepcopy__(self, memo: object) -> "Audit":
        return Audit()

    def is_inside(self, tensor: Tensor) -> bool:
        node: Any = tensor.grad_fn
        return node is not None and node.metadata.get(self, ("leave",))[0] != "leave"

    def mark(self, tensor: Tensor, kind: Kind, name: str) -> Tensor:
        """Note the tensor's node. Unless it is "inside", it must be an autograd Function's."""
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata.setdefault(self, (kind, name))
            if kind != "inside" and internals.graph_task() == -1:
                self._latest, self._last = weakref.ref(node), internals.node_number(node)
                if self._start is None:
                    self._start = self._first = self._last
                    current_job().once("audits", _Audits).live.add(self)
        return tensor

    def before_backward(self, roots: list[Any], *, create_graph: bool) -> None:
        self._start = None
        if self._latest() is None or not self.is_possible:
            return
        self._passes += 1
        if self._passes % INTERVAL == 0:
            self._seen.clear()
        outline = self._outline(roots)
        if outline not in self._seen or create_graph or internals.faking():
            is_reached = self._walk(roots)
            self._seen.add(outline)
            # The nodes that this pass creates cross the border backwards, and have no marks.
            self.is_possible = not (create_graph and is_reached)

    def _outline(self, roots: list[Any]) -> object:
        """The nodes that are newer than the last crossing, and the older ones that they use."""
        numbers, pending = set(), list(roots)
        while pending:
            node = pending.pop()
            if node.next_functions and (number := internals.node_number(node)) not in numbers:
                numbers.add(number)
                if number > self._last:
                    pending += _inputs(node)
        return frozenset(number - self._first for number in numbers)

    def _walk(self, roots: list[Any]) -> bool:
        """Each node is reached with the name of the module that it is inside, or with None."""
        places: dict[Any, str | None] = {}
        leaks: list[str | None] = []
        pending: list[tuple[Any, str | None]] = [(root, None) for root in roots]
        while pending:
            node, place = pending.pop()
            weight = getattr(node, "variable", None)
            if _OWNED in (node.metadata if weight is None else vars(weight)):
                continue
            kind, name = node.metadata.get(self, (None, place))
            if place is None and kind in ("enter", "inside"):
                leaks.append(name)
            elif place is not None and (kind == "leave" or weight is not None):
                raise _stowaway(place)
            elif node not in places:
                places[node] = place
                pending += ((each, None if kind == "enter" else name) for each in _inputs(node))
            elif (places[node] is None) != (place is None):
                leaks.insert(0, place or places[node])
        if leaks:
            raise _leak(next(filter(None, leaks), "a converted module"))
        return any(places.values())


def _inputs(node: Any) -> Iterator[Any]:
    return (each for each, _ in node.next_functions if each is not None)


def _leak(name: str) -> ConversionError:
    return ConversionError(
        f"The loss depends on a tensor from inside {name} that it did not return, or that holds "
        "only this rank's features or tokens, so the gradient would be wrong. A hook, an attribute "
        "or a list may have kept it. To only look at it, call `.detach()`. Otherwise leave that "
        "module out of the plan, and sequence_parallel off."
    )


def _stowaway(name: str) -> ConversionError:
    return ConversionError(
        f"The code of {name} uses a tensor that is neither among its arguments nor one of its "
        "parameters, so each rank would get only a share of that tensor's gradient. Pass it as an "
        "argument, by itself or in a tuple, list, dict or dataclass."
    )


class _Audits:
    """Autograd shows a pass's roots to nobody, so its entry is wrapped while the job lasts."""

    def __init__(self) -> None:
        self.live: weakref.WeakSet[Audit] = weakref.WeakSet()
        self._wrapper = wrapt.wrap_function_wrapper(
            torch.autograd, internals.RUN_BACKWARD, self._backward
        )

    def close(self) -> None:
        if getattr(torch.autograd, internals.RUN_BACKWARD) is self._wrapper:
            setattr(torch.autograd, internals.RUN_BACKWARD, self._wrapper.__wrapped__)

    @internals.never_compiled_alone
    def _backward(self, run: Any, _: object, args: Any, kwargs: Any) -> Any:
        if self.live and internals.graph_task() == -1:  # not a reentrant checkpoint's pass
            self._audit(args[0], create_graph=args[3])
        return run(*args, **kwargs)

    @never_compiled
    def _audit(self, outputs: Any, *, create_graph: bool) -> None:
        nodes = (each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs)
        roots = [node for node in nodes if node is not None]
        for audit in list(self.live):
            audit.before_backward(roots, create_graph=create_graph)
