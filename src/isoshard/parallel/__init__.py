"""Tensor, sequence, context, expert and pipeline parallelism, and their collectives."""

from isoshard.parallel.context import context_parallel
from isoshard.parallel.expert import expert_parallel
from isoshard.parallel.pipeline import pipeline_parallel
from isoshard.parallel.tensor import tensor_parallel

__all__ = ["context_parallel", "expert_parallel", "pipeline_parallel", "tensor_parallel"]
