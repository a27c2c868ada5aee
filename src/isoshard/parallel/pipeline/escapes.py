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

from torch import Tensor

from isoshard.runtime import internals

Suspects = list[tuple[str, weakref.ref[Tensor]]]  # with the name of the module that made each


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def made_in(calls: dict[range, str]) -> Suspects:
    """The tensors that Python holds. `calls` has the numbers of each call's autograd nodes."""
    young = [each for each in gc.get_objects(generation=0) if issubclass(type(each), Tensor)]
    references = list(map(weakref.ref, young))
    del young
    found: Suspects = []
    with internals.without_overrides():
        for reference in filter(is_held, references):
            if (node := reference().grad_fn) is not None:  # type: ignore[union-attr]
                number = internals.node_number(node)
                found += [(name, reference) for span, name in calls.items() if number in span]
    return found


def is_held(reference: weakref.ref[Tensor]) -> bool:
    """torch's own references to a tensor count as one, and so does this function's."""
    if reference() is None:
        return False
    with internals.without_overrides():
        return sys.getrefcount(reference()) > 1 + (internals.tensor_users(reference()) > 1)  # type: ignore[arg-type]


def still_held(suspects: Suspects, generations: Iterable[int]) -> Suspects:
    """Garbage is collected only as far as some tensor may be held by that."""
    for generation in generations:
        if any(is_held(tensor) for _, tensor in suspects):
            gc.collect(generation)
    return [(name, tensor) for name, tensor in suspects if is_held(tensor)]


def require_held(suspects: Suspects) -> None:
    for name, tensor in suspects:
        if not is_held(tensor):
            raise RuntimeError(refusal(name))


def refusal(name: str) -> str:
    return (
        f"pipeline_parallel can't divide this model: `{name}` leaves a tensor with a gradient "
        "where later stages can't get it, such as in a global. Return it, or keep it in an "
        "attribute or an argument. To only look at it, call `.detach()`."
    )
