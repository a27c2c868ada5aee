"""Finding the tensors with a gradient that a call has left somewhere, such as in a global.

While the collector is paused, all that a pass makes stays in the youngest generation, which is
short. A tensor's reference count then tells whether Python holds it. Checkpoints and autograd
Functions hold tensors too, but from the forward pass until the backward pass. So a tensor has
escaped if it is let go any earlier, or not at all.
"""

import contextlib
import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from isoshard.runtime import internals
from isoshard.runtime.absent import refusal

Suspects = list[tuple[str, Any]]  # a part's name, and a weak reference to a tensor that it made


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Search:
    """That of one forward pass."""

    def __init__(self) -> None:
        self.calls: dict[range, str] = {}  # each part, by the numbers of its autograd nodes
        self.holders: list[Any] = []  # such as caches: what they hold has not escaped
        self.stored: list[Tensor] = []  # nor have the tensors that later stages are told of
        self.outputs: Suspects = []
        self.suspects: Suspects = []

    def scan(self, known: Any) -> None:
        """Before the stack unwinds. `known` has the calls' arguments and results as its keys."""
        young: list[Any] = [
            weakref.ref(x) for x in gc.get_objects(0) if issubclass(type(x), Tensor)
        ]
        with internals.without_overrides():
            for reference in filter(is_held, young):
                if reference() not in known and (node := reference().grad_fn) is not None:
                    number = internals.node_number(node)
                    self.suspects += [(n, reference) for s, n in self.calls.items() if number in s]

    def after_unwinding(self, attributes: Iterable[Tensor]) -> None:
        """The model's own code may keep a part's output in one of these."""
        require_held(self.suspects)
        known = set(map(id, (*self.stored, *attributes)))
        self.suspects = [
            each for each in self.suspects + self.outputs if id(each[1]()) not in known
        ]
        self.holders = []


def is_held(reference: Any) -> bool:
    """torch's own references to a tensor count as one, and so does this function's."""
    if reference() is None:
        return False
    with internals.without_overrides():
        return sys.getrefcount(reference()) > 1 + (internals.tensor_users(reference()) > 1)


def still_held(suspects: Suspects, generations: Iterable[int]) -> Suspects:
    """Garbage is collected only as far as some tensor may be held by that."""
    for generation in generations:
        if any(is_held(tensor) for _, tensor in suspects):
            gc.collect(generation)
    return [(name, tensor) for name, tensor in suspects if is_held(tensor)]


def require_held(suspects: Suspects) -> None:
    for name, tensor in suspects:
        if not is_held(tensor):
            raise escaped(name)


def escaped(name: str) -> RuntimeError:
    return refusal(
        f"`{name}` leaves a tensor with a gradient where later stages can't get it, such as in a "
        "global",
        "Return it, or keep it in an attribute or an argument. To only look, call `.detach()`.",
    )
