"""Keeping marks through the constructors that never consult `__torch_function__`.

A function mode would see them, but would slow every torch call. So they are wrapped, once a
process has cut a model.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable

from isoshard.parallel.slices.loaded import LoadedSlice, as_loaded
from isoshard.parallel.slices.mark import mark_of, set_mark
from isoshard.runtime import internals


@functools.cache
def wrap_constructors() -> None:
    for name in "tensor", "as_tensor", "asarray":
        internals.replace_constructor(name, _keeping_mark(getattr(torch, name), 0))
    for kind in Tensor, Variable:
        kind.__new__ = staticmethod(_keeping_mark(kind.__new__, 1))  # type: ignore[method-assign]


def _keeping_mark(construct: Callable[..., Any], position: int) -> Callable[..., Any]:
    @functools.wraps(construct)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = construct(*args, **kwargs)
        data = args[position] if len(args) > position else kwargs.get("data", kwargs.get("obj"))
        if not isinstance(data, Tensor) or result is data or (mark := mark_of(data)) is None:
            return result
        if isinstance(data, LoadedSlice):
            return as_loaded(result, data.saved)
        return set_mark(result, mark)

    return wrapper
