"""What torch 2.13 does by itself and 2.11 does not. Private torch names, as in `internals.py`."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._guards import CompileContext
from torch.distributed.tensor import DTensor

from isoshard.runtime import internals, trees

# torch 2.11 gives a subclass of DTensor the dispatch of DTensor, and ignores its override.
SKIPS_OVERRIDES = torch.__version__ < "2.12"


def is_compiling() -> bool:
    """True also while the compiler runs a call on fake tensors, or traces autograd."""
    return torch.compiler.is_compiling() or CompileContext.try_get() is not None


def subclass_dispatch() -> AbstractContextManager[Any]:
    """In this block, a subclass of DTensor gets its own `__torch_dispatch__`."""
    return _SubclassDispatch() if SKIPS_OVERRIDES else nullcontext()


def install_subclass_dispatch(kind: type[DTensor]) -> None:
    """The same, for good, in the calls that never ask `__torch_function__`."""
    if SKIPS_OVERRIDES:
        _in_torchscript(kind)
        _in_constructors(kind)


def _in_torchscript(kind: type[DTensor]) -> None:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = any(isinstance(each, kind) for each in trees.tensors((args, kwargs)))
            with subclass_dispatch() if given else nullcontext():
                return original(*args, **kwargs)

        return call

    for script in torch.ScriptFunction, torch.ScriptMethod:
        script.__call__ = wrap(script.__call__)  # type: ignore[method-assign]


def _in_constructors(kind: type[DTensor]) -> None:
    """`torch.tensor(x)` and its kin come down to these operators."""
    aten = torch.ops.aten
    handlers: Any = DTensor._op_dispatcher._custom_op_handlers

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(args[0], kind):
            return kind.__torch_dispatch__(op, (kind,), args, kwargs)
        handlers.pop(op, None)  # a handler has no other way to decline
        try:
            return op(*args, **kwargs)
        finally:
            handlers[op] = handle

    for op in aten._to_copy, aten.alias, aten.clone, aten.detach:
        handlers[op.default] = handle


class _SubclassDispatch(internals.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in types:
            if issubclass(kind, DTensor) and kind is not DTensor:
                return kind.__torch_dispatch__(op, types, args, kwargs)
        return op(*args, **kwargs or {})
