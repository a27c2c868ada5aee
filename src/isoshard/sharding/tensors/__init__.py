"""Weights, gradients and optimizer state in the user's hands, between passes.

Each is a `ShardedTensor`: a DTensor that is cut by rows or replicated, as is whatever is computed
from it. torch calls on it give the one-process value, or raise. `uses.py` sorts the calls, and
`dispatch.py` sends each to the cheapest route that is right:

- `elementwise.py` runs it on each rank's rows, with no communication. Optimizers need no more.
- `reductions.py` combines one number from each rank.
- `gathering.py` runs anything else on gathered tensors, and cuts what it writes.

Only compiled code reaches DTensor's own dispatch, through `operators.py`. That dispatch leaves
reductions pending, so that `.item()` reads one rank's part; repeats random numbers in every shard;
and drops writes through an index.
"""

from isoshard.sharding.tensors.dispatch import ShardedTensor, adopt, dispatch, shard_like, untraced
from isoshard.sharding.tensors.sliced import dispatch_slices
from isoshard.sharding.tensors.uses import Use, operation_of

__all__ = [
    "ShardedTensor",
    "Use",
    "adopt",
    "dispatch",
    "dispatch_slices",
    "operation_of",
    "shard_like",
    "untraced",
]
