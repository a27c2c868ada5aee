"""Changing the arguments of calls, and telling a script's own code from its libraries'."""

import contextlib
import functools
import inspect
import site
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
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


def user_frame() -> FrameType | None:
    """The innermost frame of the script's own code."""
    frame = inspect.currentframe()
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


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


def rewrite_calls(rewrites: Sequence[Rewrite]) -> None:
    """Pass every torch call of this thread through `rewrites`."""

    def backward(run: Any, _: object, args: Any, kwargs: Any) -> Any:
        with _Rewriting(rewrites):  # A mode is off inside the calls that it handles.
            return run(*args, **kwargs)

    wrapt.wrap_function_wrapper(torch.autograd, internals.RUN_BACKWARD, backward)
    _Rewriting(rewrites).__enter__()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For the check's own calls."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


class _Rewriting(TorchFunctionMode):
    def __init__(self, rewrites: Sequence[Rewrite]) -> None:
        self._rewrites = rewrites

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for rewrite in () if _suspended.get() else self._rewrites:
            func, args, kwargs = rewrite(func, args, kwargs)
        return func(*args, **kwargs)
