"""Whether torch.compile works on a device."""

import functools

import torch

from isoshard.runtime import internals
from isoshard.runtime.compiling import repeatable


def compiler_problem(device: torch.device) -> str | None:
    """Why `torch.compile` makes no kernels for this device, or None if it does."""
    if internals.compiler_is_off() or internals.faking():
        return "it is turned off"
    return _trial(device)


@functools.cache
def _trial(device: torch.device) -> str | None:
    try:
        repeatable(lambda x: x + 1)(torch.zeros(8, device=device))
    except Exception as error:  # each backend and each missing tool has a type of its own
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None
