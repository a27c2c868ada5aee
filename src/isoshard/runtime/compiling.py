"""Keeping our own functions out of torch.compile, or fusing them without changing their bits."""

import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, which keeps the function's type. It covers all that it calls.

    Inside a compiled function, such as a whole training step, dynamo compiles every Python frame
    that starts, autograd's callbacks included. It would replace our numpy records and shared
    buffers with tensors of its own. So each way into the engine or a transport needs this.
    """
    return torch.compiler.disable(function)


def repeatable(function: F) -> F:
    """`torch.compile`, to kernels that depend on nothing but the arguments' shapes and dtypes.

    A dynamic kernel is tuned to the first shape that a rank happens to see, and autotuning picks
    among orders of addition by timing them. Either would make the bits depend on the rank.
    Every new shape is compiled, so the caller must keep them few.
    """
    return _without_limit(function, dynamic=False, options={"deterministic": True})


def on_first_call(kernel: Callable[..., R]) -> Callable[..., R]:
    """Compile when first called. Where the device has no working compiler, run `kernel` itself."""
    chosen: Callable[..., R] | None = None

    @wraps(kernel)
    def run(*args: Any) -> R:
        nonlocal chosen
        try:
            chosen = chosen or _compile(kernel)
            # Or each grad mode, and each shape of a view's base, would compile a copy of its own.
            with torch.no_grad():
                return chosen(*[a.detach() if isinstance(a, torch.Tensor) else a for a in args])
        except Exception as error:
            if chosen is kernel or isinstance(error, torch.OutOfMemoryError):
                raise
            # If this fails too, the compiler was not at fault.
            result, chosen = kernel(*args), kernel
            warnings.warn(
                f"torch.compile failed on {kernel.__name__}, so it will be slower: {error}",
                stacklevel=2,
            )
            return result

    return run


def _compile(kernel: Callable[..., R]) -> Callable[..., R]:
    # Keep every rounding of the function: in particular, no fused multiply-add.
    return _without_limit(kernel, dynamic=True, options={"emulate_precision_casts": True})


def _without_limit(function: F, **settings: Any) -> F:
    """`torch.compile`. At dynamo's limit on recompiling it would run eagerly, with other bits."""
    compiled = torch.compile(function, **settings)

    @wraps(function, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it joins the caller's graph
            return function(*args, **kwargs)
        # torch.compile has no argument for the second limit, nor in torch 2.11 for the first.
        config: Any = torch._dynamo.config
        limits = config.recompile_limit, config.accumulated_recompile_limit
        config.recompile_limit = config.accumulated_recompile_limit = sys.maxsize
        try:
            return compiled(*args, **kwargs)
        finally:
            config.recompile_limit, config.accumulated_recompile_limit = limits

    return cast(F, run)
