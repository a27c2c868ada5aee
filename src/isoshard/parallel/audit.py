"""Checking that gradients enter and leave a border only where it sums them.

Inside a border gradients are partial (see Note [Partial gradients]), so each path through the
autograd graph must cross it at the nodes that it has marked. A loss on an activation that a hook or
an attribute has kept breaks that rule, and so does a tensor that a region uses without being passed
it. The graph is walked before backward starts: whenever it looks new, and from time to time.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Literal

import torch
import wrapt
from torch import Tensor

from isoshard.runtime import internals
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_job
from isoshard.runtime.errors import ConversionError
from isoshard.tensor import slices

Kind = Literal["enter", "inside", "leave"]

_OWNED, _PLACE, _DIFFERENTIATED = "_isoshard_owned", "_isoshard_place", "_isoshard_differentiated"
_INTERVAL = 16  # a graph that looks as before is still walked this often
_MOST_OUTLINES = 4096


def owned(tensor: Any) -> Any:
    """Mark a weight whose layer sees to its gradient, on whichever side of a border."""
    if tensor is not None and tensor.requires_grad:
        node = tensor.grad_fn
        (vars(tensor) if node is None else node.metadata)[_OWNED] = True
    return tensor


class Doubts:
    """Shared by one model's oracles. Only some ranks may see a module take a new path."""

    def __init__(self) -> None:
        self.is_raised = False
        self.count = 0  # of the times that the ranks have agreed to check all modules again


class Audit:
    """That of one border."""

    def __init__(self) -> None:
        self.has_hidden_crossings = False  # in a reentrant checkpoint, from the pass around it
        self._trails = _Trail(), _Trail()  # of forward passes, and of recomputations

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
            trail = self._trails[internals.graph_task() != -1]
            if trail.is_over:
                current_job().once("audits", _Audits).live.add(self)
            trail.extend(node, name, is_function=kind != "inside")
        return tensor

    def before_backward(self, roots: list[Any], *, create_graph: bool) -> None:
        checkpoint = internals.running_node()  # a reentrant one starts a pass of its own
        start = checkpoint.metadata.get((_PLACE, self)) if checkpoint else None
        trail = self._trails[checkpoint is not None]
        is_due = trail.is_new(roots) or start or create_graph or internals.faking()
        if not is_due or (self.has_hidden_crossings and checkpoint is None):
            return
        try:
            self._walk([(root, start) for root in roots], create_graph, checkpoint is not None)
        except ConversionError:
            trail.forget()  # so that it is refused again
            raise

    def _walk(self, pending: list[tuple[Any, Any]], create_graph: bool, is_nested: bool) -> None:
        """Each node is reached with the name of the module that it is inside, or with None."""
        places: dict[Any, str | None] = {}
        leaks: dict[Any, str | None] = {}
        may_start_inside = is_nested or slices.running.where is not None
        while pending:
            node, place = pending.pop()
            leaf = getattr(node, "variable", None)
            if _OWNED in (node.metadata if leaf is None else vars(leaf)):
                continue
            if is_nested and type(leaf) is Tensor:  # one of the checkpoint's inputs
                continue
            # The nodes that `create_graph` adds use what is inside, and have no marks.
            may_start_inside |= _DIFFERENTIATED in node.metadata
            kind, name = node.metadata.get(self, (None, place))
            if place is None and kind in ("enter", "inside"):
                leaks[node] = name
            if place is not None and (kind == "leave" or not node.next_functions):
                raise _stowaway(place)
            if node not in places:
                places[node] = place and name
                pending += ((each, None if kind == "enter" else name) for each in _inputs(node))
            elif (places[node] is None) != (place is None):
                leaks[node] = name or places[node]
        if leaks and not may_start_inside:
            latest_first = sorted(leaks, key=internals.node_number, reverse=True)
            raise _leak(next(filter(None, map(leaks.get, latest_first)), "a converted module"))
        for node, place in places.items():
            if place is not None:
                node.metadata[_PLACE, self] = place
                if create_graph:
                    node.metadata[_DIFFERENTIATED] = True


class _Trail:
    """The marks since the last backward pass, from which to tell cheaply whether a graph is new."""

    def __init__(self) -> None:
        self.is_over = True
        self._first = self._last = 0  # the nodes' numbers
        self._name = ""
        self._latest: Any = lambda: None  # a weak reference, which dies with the graph
        self._left: dict[object, int] = {}  # for each outline, the passes until its next walk

    def extend(self, node: Any, name: str, *, is_function: bool) -> None:
        self._last, self._name = internals.node_number(node), name
        if self.is_over:
            self._first, self.is_over = self._last, False
        if is_function:
            self._latest = weakref.ref(node)

    def is_new(self, roots: list[Any]) -> bool:
        was_over, self.is_over = self.is_over, True
        if was_over and self._latest() is None:
            return False
        if len(self._left) > _MOST_OUTLINES:
            self._left.clear()
        left = self._left.get(outline := (self._name, self._outline(roots)), 0)
        self._left[outline] = (left - 1) % _INTERVAL
        return not left

    def forget(self) -> None:
        self._left.clear()

    def _outline(self, roots: list[Any]) -> object:
        """The nodes that are newer than the last mark, and the older ones that they use."""
        numbers, pending = set(), list(roots)
        while pending:
            node = pending.pop()
            if node.next_functions and (number := internals.node_number(node)) not in numbers:
                numbers.add(number)
                if number > self._last:
                    pending += _inputs(node)
        return frozenset(number - self._first for number in numbers)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    audits = current_job().once("audits", _Audits)
    audits.is_suspended = True
    try:
        yield
    finally:
        audits.is_suspended = False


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
        self.is_suspended = False
        self._wrapper = wrapt.wrap_function_wrapper(
            torch.autograd, internals.RUN_BACKWARD, self._backward
        )

    def close(self) -> None:
        if getattr(torch.autograd, internals.RUN_BACKWARD) is self._wrapper:
            setattr(torch.autograd, internals.RUN_BACKWARD, self._wrapper.__wrapped__)

    @internals.never_compiled_alone
    def _backward(self, run: Any, _: object, args: Any, kwargs: Any) -> Any:
        if self.live and not self.is_suspended:
            self._audit(args[0], create_graph=args[3])
        return run(*args, **kwargs)

    @never_compiled
    def _audit(self, outputs: Any, *, create_graph: bool) -> None:
        nodes = (each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs)
        roots = [node for node in nodes if node is not None]
        for audit in list(self.live):
            audit.before_backward(roots, create_graph=create_graph)
