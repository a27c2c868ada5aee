"""Building blocks for models that are written to be tensor-parallel."""

from isoshard.parallel.loss import cross_entropy
from isoshard.parallel.modules import AllGather, AllReduce, BasicLinear, Copy, ReduceScatter, Split
from isoshard.parallel.slices import mark_sharded

__all__ = [
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "Copy",
    "ReduceScatter",
    "Split",
    "cross_entropy",
    "mark_sharded",
]
