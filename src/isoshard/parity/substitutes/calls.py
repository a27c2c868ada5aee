"""Changing the arguments of calls, and telling a script's own code from its libraries'."""

import contextlib
import functools
import inspect
import site
import sysconfig
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import wrapt
from torch.overrides import TorchFunctionMode

from isoshard.runtime import internals

Tell = Callable[[str], None]  # reports a substitution
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Rewrite = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Call]

_suspended = ContextVar("suspended", default=False)
_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[2]) + "/",
    "<frozen",
)


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


def edit_arguments(owner: object, name: str, edit: Callable[[dict[str, Any]], object]) -> None:
    """Before each call of `owner.name`, let `edit` change its arguments, which it gets by name."""
    function = getattr(owner, name)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def edited(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        edit(bound.arguments)
        return function(*bound.args, **bound.kwargs)

    setattr(owner, name, edited)


def rewrite_calls(rewrite: Rewrite) -> None:
    """Pass every torch call of this thread through `rewrite`."""

    def backward(run: Any, _: object, args: Any, kwargs: Any) -> Any:
        with _Rewriting(rewrite):  # A mode is off inside the calls that it handles.
            return run(*args, **kwargs)

    wrapt.wrap_function_wrapper(torch.autograd, internals.RUN_BACKWARD, backward)
    _Rewriting(rewrite).__enter__()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For the check's own calls."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


class _Rewriting(TorchFunctionMode):
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _suspended.get():
            func, args, kwargs = self._rewrite(func, args, kwargs)
        return func(*args, **kwargs)
