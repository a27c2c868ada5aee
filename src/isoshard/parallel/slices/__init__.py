"""Keeping tensor-parallel slices from being taken for whole tensors.

A slice has this rank's shape, a `Mark`, and a class that sees every torch call on it. So have its
gradient, and tensors computed from either element by element. `ops.py` sorts the calls into kinds,
and `dispatch.py` makes each kind give the one-process result or raise.
"""

from isoshard.parallel.slices.by_hand import contribution
from isoshard.parallel.slices.dispatch import (
    Slice,
    SliceParameter,
    dispatch,
    mark_gradient,
    mark_like,
    register_class,
    unwrap,
)
from isoshard.parallel.slices.mark import GATHERING, mark_of, running, scope
from isoshard.parallel.slices.marking import checked_dim, keep_marks, make_slice, mark_sharded
from isoshard.parallel.slices.saving import save_pretrained

__all__ = [
    "GATHERING",
    "Slice",
    "SliceParameter",
    "checked_dim",
    "contribution",
    "dispatch",
    "keep_marks",
    "make_slice",
    "mark_gradient",
    "mark_like",
    "mark_of",
    "mark_sharded",
    "register_class",
    "running",
    "save_pretrained",
    "scope",
    "unwrap",
]
