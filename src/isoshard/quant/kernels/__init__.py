"""Three implementations of the same six kernels, and the choice between them.

`reference` is plain torch and defines the results. `cpu` (numba) and `compiled` (torch.compile)
give the same bytes faster. On CPU, numba quantizes 50 times as fast as torch.compile's code.
"""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from torch import Tensor

from isoshard.quant.kernels import compiled, reference
from isoshard.runtime.backports import is_compiling


def kernels_for(*tensors: Tensor) -> ModuleType:
    """The fastest kernels that can work on these tensors."""
    # Fake tensors and other subclasses have no memory of their own, and must see every operation.
    if is_compiling() or any(
        type(tensor) is not Tensor or tensor.is_meta or tensor.numel() == 0 for tensor in tensors
    ):
        return reference
    return _cpu_kernels() if tensors[0].is_cpu else compiled


@cache
def _cpu_kernels() -> ModuleType:
    if find_spec("numba") is None:
        return reference
    try:
        return import_module("isoshard.quant.kernels.cpu")
    except ImportError as error:
        warnings.warn(
            f"numba is installed but does not load, so quantizing will be slower: {error}",
            stacklevel=2,
        )
        return reference
