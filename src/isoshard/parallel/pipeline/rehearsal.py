"""Finding out whether a skipped block gives the model anything but its output.

A block may leave a loss in an attribute, a list or a hook, or edit its arguments. A later stage
would miss that without a sign. So a stage runs each earlier block on placeholders, which then reach
whatever needs them. One rehearsal is enough for a block that leaves no trace.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isoshard.runtime import internals, trees
from isoshard.runtime.absent import Absent, Watch, first_absent, watching
from isoshard.runtime.seeding import generator_states, restore_generators

MISSING = object()


@contextlib.contextmanager
def rehearsed(block: nn.Module, name: str, args: Any, kwargs: dict[str, Any]) -> Iterator[bool]:
    """Run a twin of the block, and say whether it left a trace.

    The attributes that it sets are the block's until the end.
    """
    origin = f"a value from inside `{name}`"
    twins = {module: object.__new__(type(module)) for module in block.modules()}
    for module, twin in twins.items():
        _imitate(module, twin, twins, origin)
    before = {twin: dict(vars(twin)) for twin in twins.values()}
    states, given = generator_states(), _summary((args, kwargs))
    watch = Watch(lambda: None, rehearsal=0)
    # A kernel that reads memory directly stops the rehearsal early.
    with (
        watching(watch),
        contextlib.suppress(Exception),
        torch.autograd.graph.saved_tensors_hooks(_unless_absent, _unless_absent),
    ):
        twins[block](
            *(_fresh(each, origin) for each in args),
            **{key: _fresh(each, origin) for key, each in kwargs.items()},
        )
    restore_generators(states)
    has_trace = given != _summary((args, kwargs))
    if has_trace and watch.guessed:
        raise RuntimeError(
            f"pipeline_parallel can't divide this model: `{name}` edits its arguments, which a "
            "later stage can't repeat. Return the new values from the block."
        )
    with contextlib.ExitStack() as undo:
        for module, twin in twins.items():
            for key, value in vars(twin).items():
                is_absent = value is not before[twin].get(key) and first_absent(value) is not None
                if is_absent or (watch.guessed and value is not before[twin].get(key)):
                    has_trace = True
                    undo.callback(assign, vars(module), key, vars(module).get(key, MISSING))
                    unknown = Absent.like(torch.empty(()), torch.device("cpu"), origin)
                    vars(module)[key] = value if is_absent else unknown
        yield has_trace or _has_survivors(watch, (args, kwargs))


def collector() -> dict[str, Any]:
    """The lists in which transformers collects router logits and hidden states, if it does."""
    home, name = internals.HUGGING_FACE_COLLECTOR
    active = getattr(sys.modules.get(home), name, None)
    return (active and active.get()) or {}


def is_cache(value: object) -> bool:
    """Whether this is transformers' cache of keys and values, which has an entry for each block."""
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def assign(table: dict[str, Any], key: str, value: object) -> None:
    if value is MISSING:
        table.pop(key, None)
    else:
        table[key] = value


def _fresh(value: Any, origin: str) -> Any:
    """New placeholders, without autograd history. Lists and dicts stay the caller's own."""
    if type(value) is tuple:
        return tuple(_fresh(each, origin) for each in value)
    return Absent.like(value, value.device, origin) if isinstance(value, Absent) else value


def _unless_absent(tensor: Tensor) -> Tensor:
    """What autograd saves, so that a graph keeps no placeholder alive."""
    return torch.empty(0) if isinstance(tensor, Absent) else tensor.detach()


def _contents(value: Any, seen: set[int], *, caches: bool) -> Iterator[Any]:
    """The leaves of containers, and of other objects' attributes."""
    for leaf in trees.leaves(value):
        is_closed = isinstance(leaf, Tensor) or callable(leaf) or inspect.ismodule(leaf)
        if is_closed or not hasattr(leaf, "__dict__"):
            yield leaf
        elif id(leaf) not in seen and (caches or not is_cache(leaf)):
            seen.add(id(leaf))
            yield from _contents(vars(leaf), seen, caches=caches)


def _summary(arguments: Any) -> list[object]:
    """A value that changes when the arguments are edited, other than by adding placeholders."""

    def state(leaf: Any) -> object:
        if isinstance(leaf, Tensor):
            return id(leaf), leaf.is_inference() or internals.version(leaf)
        if isinstance(leaf, torch.Generator):
            return leaf.get_state().numpy().tobytes()
        if isinstance(leaf, np.random.Generator):
            return repr(leaf.bit_generator.state)
        return repr(leaf) if isinstance(leaf, int | float | str | set) else id(leaf)

    leaves = _contents(arguments, set(), caches=False)
    return [state(leaf) for leaf in leaves if leaf is not None and not isinstance(leaf, Absent)]


def _has_survivors(watch: Watch, arguments: Any) -> bool:
    """Whether anything but transformers' cache and collector has kept a rehearsal's placeholder."""
    known = [collector(), *filter(is_cache, trees.leaves(arguments))]
    kept = [leaf for leaf in _contents(known, set(), caches=True) if isinstance(leaf, Absent)]
    expected = {id(None), *map(id, kept), *(id(internals.view_base(each)) for each in kept)}
    return any(id(made()) not in expected for made in watch.made)


def _imitate(module: nn.Module, twin: Any, twins: dict[nn.Module, Any], origin: str) -> None:
    """The twin has no weights, and none of the wrappers through which ranks communicate."""

    def absent(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return Absent.like(whole, tensor.device, origin)

    for key, value in vars(module).items():
        if not inspect.isfunction(inspect.getattr_static(type(module), key, None)):
            vars(twin)[key] = value
    children = internals.child_table(module)
    internals.set_tables(
        twin,
        {key: absent(param) for key, param in internals.parameter_table(module).items()},
        {key: twins.get(child) for key, child in children.items()},
    )
    buffers = trees.map_tensors(absent, dict(internals.buffer_table(module)))
    vars(twin).update(internals.with_tables(twin, internals.parameter_table(twin), buffers))
