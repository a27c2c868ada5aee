"""Tensor, sequence, context and expert parallelism, and `isoshard.comm` and `isoshard.nn`."""

from isoshard.parallel.context import context_parallel
from isoshard.parallel.expert import expert_parallel
from isoshard.parallel.tensor import tensor_parallel

__all__ = ["context_parallel", "expert_parallel", "tensor_parallel"]
