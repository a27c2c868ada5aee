"""Calling a module for a trial, so that neither the model nor its caller can tell afterwards."""

import collections
import contextlib
import copy
import random
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isoshard.runtime import internals
from isoshard.runtime.seeding import generator_states, restore_generators

_COPIED_WHOLE = np.ndarray, np.random.Generator, np.random.RandomState, random.Random
_MODULE_KEYS = frozenset(vars(nn.Module()))
# How many levels of objects are copied. A cache keeps its tensors three levels down. An attribute
# may refer to anything, such as a trainer with all its data.
_ARGUMENT_DEPTH, _ATTRIBUTE_DEPTH = 3, 1


@contextlib.contextmanager
def isolated(
    module: nn.Module, inputs: Any, substitute: Callable[[Tensor], Tensor] | None = None
) -> Iterator[Any]:
    """Yields a copy of `inputs`, and meanwhile gives the module copies of all but its parameters.

    Gradients, forward hooks, dispatch modes, compiled calls and warnings are off, and the random
    generators are put back. Each tensor goes through `substitute` before it is copied.
    """
    saved, states = {part: dict(vars(part)) for part in module.modules()}, generator_states()
    copier = _Copier(substitute or (lambda tensor: tensor))
    try:
        with torch.no_grad(), internals.real_tensors(), warnings.catch_warnings(action="ignore"):
            for part, attributes in saved.items():
                for key in attributes.keys() - _MODULE_KEYS:
                    if not _is_ours(key):
                        vars(part)[key] = copier.copy(attributes[key], _ATTRIBUTE_DEPTH)
                internals.set_buffer_table(part, copier.copy(internals.buffer_table(part), 0))
                internals.call_plainly(part)
            yield copier.copy(inputs, _ARGUMENT_DEPTH)
    finally:
        restore_generators(states)
        for part, attributes in saved.items():
            ours = {key: value for key, value in vars(part).items() if _is_ours(key)}
            vars(part).clear()
            vars(part).update(attributes | ours)


def _is_ours(key: str) -> bool:
    return key.startswith("_isoshard")


class _Copier:
    """Unlike `deepcopy`, it shares modules, parameters and functions, and takes any activation."""

    def __init__(self, substitute: Callable[[Tensor], Tensor]) -> None:
        self._substitute = substitute
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # in case it refers to itself
            self._copies[id(value)] = self._new(value, depth)
        return self._copies[id(value)]

    def _new(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            value = self._substitute(value)
            return value.clone() if type(value) is Tensor else value
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, (set, *_COPIED_WHOLE)):
            return copy.copy(value) if isinstance(value, set) else copy.deepcopy(value)
        if callable(value) or isinstance(value, nn.Module | ModuleType):
            return value
        if isinstance(value, tuple | list | collections.deque):
            items = [self.copy(item, depth) for item in value]
            if isinstance(value, tuple):
                return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
            (clone := copy.copy(value)).clear()
            clone.extend(items)
            return clone
        if isinstance(value, dict | collections.UserDict):
            mapping: MutableMapping[Any, Any] = copy.copy(value)
            for key, item in value.items():
                mapping[key] = self.copy(item, depth)
            return mapping
        return self._new_object(value, depth - 1) if depth else value

    def _new_object(self, value: Any, depth: int) -> Any:
        # The copy of an object with a finalizer would close what the original still uses.
        if not hasattr(value, "__dict__") or hasattr(value, "__del__"):
            return value
        try:
            clone = copy.copy(value)
        except TypeError:  # a handle of something outside Python
            return value
        if clone is not value:
            vars(clone).update({key: self.copy(item, depth) for key, item in vars(value).items()})
        return clone
