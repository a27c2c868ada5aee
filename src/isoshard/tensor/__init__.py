"""Weights, gradients and optimizer state that ranks hold parts of.

Each is a `ShardedTensor`: a DTensor with the one-process shape, which is a tensor-parallel slice,
is cut by rows, is both, or is replicated. So is whatever is computed from it. torch calls on it
give the one-process value, or raise. `uses.py` sorts the calls, and `dispatch.py` sends each to the
cheapest route that is right:

- `elementwise.py` runs it on each rank's part, with no communication. Optimizers need no more.
- `reductions.py` combines one number from each rank.
- `gathering.py` runs anything else on gathered tensors, and cuts what it writes.

Only compiled code reaches DTensor's own dispatch, through `operators.py`, and never with a slice.
That dispatch leaves reductions pending, so that `.item()` reads one rank's part; repeats random
numbers in every shard; and drops writes through an index.
"""

from isoshard.tensor.dispatch import ShardedTensor, adopt, dispatch, install, shard_like, untraced
from isoshard.tensor.uses import UNFIT, Operation, Use, operation_of

__all__ = [
    "UNFIT",
    "Operation",
    "ShardedTensor",
    "Use",
    "adopt",
    "dispatch",
    "install",
    "operation_of",
    "shard_like",
    "untraced",
]
