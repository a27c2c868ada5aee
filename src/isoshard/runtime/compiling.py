"""Keeping our own functions out of torch.compile, or compiling them to bits that repeat."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import any_torch_dispatch_mode_on_stack

from isoshard.runtime import internals

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

# torch.compile's settings for kernels that depend on nothing but the arguments' shapes and dtypes.
# A dynamic kernel is tuned to the first shape that a rank happens to see, and autotuning picks
# among orders of addition by timing them. Either would make the bits depend on the rank.
REPEATABLE: dict[str, Any] = {"dynamic": False, "options": {"deterministic": True}}


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, which keeps the function's type. It covers all that it calls.

    Inside a compiled function, such as a whole training step, dynamo compiles every Python frame
    that starts, autograd's callbacks included. It would replace our numpy records and shared
    buffers with tensors of its own. So each way into the engine or a transport needs this.
    """
    return torch.compiler.disable(function)


def repeatable(function: F) -> F:
    """Compile with `REPEATABLE`. Every new shape is compiled, so the caller must keep them few."""
    return _compile(function, as_eager=False, **REPEATABLE)


def compiler_problem(device: torch.device) -> str | None:
    """Why `torch.compile` makes no kernels for this device, or None if it does."""
    if internals.compiler_is_off() or internals.faking():
        return "it is turned off"
    return _try_compiling(device)


@cache
def _try_compiling(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(8, device=device))
    except Exception as error:  # each backend and each missing tool has a type of its own
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


@contextmanager
def without_recompile_limits() -> Iterator[None]:
    """At either limit dynamo would run eagerly, with other bits. In torch 2.11 both are global."""
    config: Any = torch._dynamo.config
    limits = config.recompile_limit, config.accumulated_recompile_limit
    config.recompile_limit = config.accumulated_recompile_limit = sys.maxsize
    try:
        yield
    finally:
        config.recompile_limit, config.accumulated_recompile_limit = limits


def _elementwise(kernel: F) -> F:
    """For all shapes, with every rounding of the function: in particular, no fused multiply-add."""
    return _compile(kernel, as_eager=True, dynamic=True, options={"emulate_precision_casts": True})


def on_first_call(
    kernel: Callable[..., R],
    *,
    compiler: Callable[[Callable[..., R]], Callable[..., R]] = _elementwise,
    fallback: Callable[..., R] | None = None,
) -> Callable[..., R]:
    """Compile when first called. With no working compiler, run `fallback`, or `kernel` itself."""
    eager = fallback or kernel
    chosen: Callable[..., R] | None = None

    @wraps(kernel)
    def run(*args: Any) -> R:
        nonlocal chosen
        if not torch.compiler.is_dynamo_compiling() and internals.faking():
            return eager(*args)  # a compiled kernel needs memory
        try:
            chosen = chosen or compiler(kernel)
            # Or each grad mode, and each shape of a view's base, would compile a copy of its own.
            with torch.no_grad():
                return chosen(*[a.detach() if isinstance(a, torch.Tensor) else a for a in args])
        except Exception as error:
            if chosen is eager or isinstance(error, torch.OutOfMemoryError):
                raise
            # If this fails too, the compiler was not at fault.
            result, chosen = eager(*args), eager
            warnings.warn(
                f"torch.compile failed on {kernel.__name__}, so it will be slower: {error}",
                stacklevel=2,
            )
            return result

    return run


def _compile(function: F, *, as_eager: bool, **settings: Any) -> F:
    """`torch.compile`, which never gives up in silence. `as_eager`: it has eager code's bits."""
    # On first use, because this imports Inductor, which takes most of a second.
    compiled = cache(partial(torch.compile, function, **settings))

    @wraps(function, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it joins the caller's graph
            return function(*args, **kwargs)
        if any_torch_dispatch_mode_on_stack():  # dynamo would skip it now, and ever after
            if not as_eager:
                warnings.warn(
                    "Under a dispatch mode, such as a FLOP counter, compiled code runs eagerly and "
                    "may round differently.",
                    stacklevel=2,
                )
            return function(*args, **kwargs)
        with without_recompile_limits():
            return compiled()(*args, **kwargs)

    return cast(F, run)
