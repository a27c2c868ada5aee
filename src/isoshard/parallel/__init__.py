"""Tensor, sequence and context parallelism. `isoshard.comm` and `isoshard.nn` live here too."""

from isoshard.parallel.context import context_parallel
from isoshard.parallel.tensor import tensor_parallel

__all__ = ["context_parallel", "tensor_parallel"]
