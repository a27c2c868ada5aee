"""Finding out whether a skipped block gives the model anything but its output.

A block may leave a loss in an attribute, a list or a hook. A later stage would miss that without a
sign. So a stage runs each earlier block once on placeholders, which then reach whatever needs them.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.runtime import internals, marks, trees
from isoshard.runtime.absent import Absent, Watch, first_absent, watching
from isoshard.runtime.seeding import generator_states, restore_generators

_MISSING = object()


@contextlib.contextmanager
def rehearsed(block: nn.Module, origin: str, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
    """Run a twin of the block. The attributes that it sets are the block's until the end."""
    twins = {module: object.__new__(type(module)) for module in block.modules()}
    for module, twin in twins.items():
        _imitate(module, twin, twins, origin)
    before = {twin: dict(vars(twin)) for twin in twins.values()}
    states = generator_states()
    args, kwargs = trees.map_tensors(
        lambda t: Absent.like(t, t.device, origin) if isinstance(t, Absent) else t, (args, kwargs)
    )
    # A kernel that reads memory directly stops the rehearsal early.
    with watching(Watch(lambda: None, rehearsal=0)), contextlib.suppress(Exception):
        twins[block](*args, **kwargs)
    restore_generators(states)
    with contextlib.ExitStack() as undo:
        for module, twin in twins.items():
            for key, value in vars(twin).items():
                if value is not before[twin].get(key) and first_absent(value) is not None:
                    undo.callback(_restore, module, key, vars(module).get(key, _MISSING))
                    vars(module)[key] = value
        yield


def _imitate(module: nn.Module, twin: Any, twins: dict[nn.Module, Any], origin: str) -> None:
    """The twin has no weights, and none of the wrappers through which ranks communicate."""

    def absent(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        whole = torch.empty(marks.global_shape(tensor), dtype=tensor.dtype, device="meta")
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


def _restore(module: nn.Module, key: str, value: object) -> None:
    if value is _MISSING:
        vars(module).pop(key, None)
    else:
        vars(module)[key] = value
