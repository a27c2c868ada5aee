"""Programs that take a slice for this rank's alone, and combine the ranks' results themselves.

A call on a slice already gives the whole tensor's result, so such a program counts it once a rank.
Its collective looks like any other, such as the mean of a loss. So these are warnings, not errors.
"""

import warnings
from collections.abc import Collection
from typing import Any, Literal

from torch import Tensor
from torch.distributed import ReduceOp
from torch.utils.weak import WeakIdKeyDictionary

from isoshard.parallel.slices import ops
from isoshard.parallel.slices.mark import LOCAL_REMEDY, Mark, mark_of, running
from isoshard.runtime import internals, trees
from isoshard.runtime.collectives import CollectiveHooks
from isoshard.runtime.device import current_job

_ADDITIVE = (internals.NORMS_CALL, "count_nonzero", "linalg_vector_norm", "nansum", "norm", "sum")
# The outputs of the user's gathers and receives, each with the ranks that it came from.
_received = WeakIdKeyDictionary()


def watch_collectives() -> None:
    job = current_job()
    job.once("collectives", CollectiveHooks).observer = _before_collective
    job.once("slices in use", lambda: running)  # so that the job closes it


def note_whole(mark: Mark, call: str) -> None:
    """A call on a slice is about to give the whole tensor's result."""
    if len(mark.split.ranks) > 1 and running.where is None and ops.is_users_call():
        running.last_whole = mark, call
        if call in _ADDITIVE:
            note_reading(mark, "sum")


def note_reading(mark: Mark, reading: Literal["sum", "count"]) -> None:
    """A function that takes both may divide the whole tensor's sum by this rank's count."""
    if mark.role == "manual" or len(mark.split.ranks) == 1 or not ops.is_users_call():
        return
    frame = ops.calling_frame()
    mark.readers.add((frame.f_code, reading))
    if {(frame.f_code, "sum"), (frame.f_code, "count")} <= mark.readers:
        _warn(
            "A sum or norm over a tensor-parallel slice is the whole tensor's, but its `numel()` "
            f"is this rank's, and `{frame.f_code.co_name}` takes both. For their ratio, use "
            "`mean()`."
        )


def contribution(tensor: Tensor, ranks: Collection[int]) -> Tensor:
    """What this rank gives to a sum or a gather of the user's over `ranks`, inside autograd."""
    _warn_of_counting_twice(ranks)
    mark = mark_of(tensor)
    return tensor.as_subclass(Tensor) if mark and _joins_slices(ranks, mark) else tensor


def are_peers_slices(tensors: list[Tensor], mark: Mark) -> bool:
    """Whether the user has had all these tensors sent from the ranks that hold other slices."""
    return bool(tensors) and all(_joins_slices(_received.get(t, ()), mark) for t in tensors)


def _before_collective(name: str, ranks: Collection[int], args: tuple[Any, ...]) -> None:
    operation = getattr(args[-1], "reduceOp", ReduceOp.SUM) if args else ReduceOp.SUM
    if "gather" in name or ("reduce" in name and operation == ReduceOp.SUM):
        _warn_of_counting_twice(ranks)
    # The first argument is the output. A scatter may be handing out slices.
    for output in () if "scatter" in name else trees.tensors(args[:1]):
        if "gather" in name or name == "recv":
            _received[output] = ranks
        if (mark := mark_of(output)) and _joins_slices(ranks, mark) and hasattr(output, "unmark"):
            output.unmark()


def _warn_of_counting_twice(ranks: Collection[int]) -> None:
    if running.last_whole is None or not _joins_slices(ranks, running.last_whole[0]):
        return
    (mark, call), running.last_whole = running.last_whole, None
    _warn(
        f"`{mark.name}` is cut between tensor-parallel ranks, and `{call}` on it has already given "
        "the whole tensor's result. If this collective adds up or joins those results, it counts "
        "the tensor once a rank: leave it out. A mean over the ranks is right."
    )


def _joins_slices(ranks: Collection[int], mark: Mark) -> bool:
    return sum(rank in ranks for rank in mark.split.ranks) > 1


def _warn(message: str) -> None:
    """At the user's line, and by default once for each."""
    frame = ops.calling_frame(("isoshard.", "torch."))
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    place = frame.f_code.co_filename, frame.f_lineno
    warnings.warn_explicit(f"{message} {LOCAL_REMEDY}", UserWarning, *place, registry=registry)
