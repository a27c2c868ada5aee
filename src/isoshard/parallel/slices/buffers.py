"""The user's own buffers, once slices have been written into parts of them.

Such a buffer is marked as a reshaped slice, whose `runs` tell which elements are of slices.
"""

from typing import Any

from torch import Tensor

from isoshard.parallel.slices.call import Call
from isoshard.parallel.slices.mark import Mark, Runs, mark_of
from isoshard.runtime import internals

# Reductions that count elements. Which of a buffer's are padding is unknown.
COUNTING = ("logsumexp", "mean", "median", "nanmean", "std", "std_mean", "var", "var_mean")


def is_buffer(tensor: Any) -> bool:
    mark = mark_of(tensor)
    return type(tensor) is Tensor if mark is None else mark.buffer


def after_write(base: Tensor, view: Tensor, written: Mark) -> Mark:
    """The mark of the buffer `base`, now that `view` of it holds values with the mark `written`."""
    if view.is_set_to(base):
        return written
    before = ((base.numel(), False),) if (mark := mark_of(base)) is None else mark.runs
    start, new, runs = _offset(view, base), written.runs_of(view), None
    if before and new and start is not None and sum(count for count, _ in new) == view.numel():
        head, tail = (
            _between(before, 0, start),
            _between(before, start + view.numel(), base.numel()),
        )
        runs = None if head is None or tail is None else _merged((*head, *new, *tail))
    return (mark or written).but(dim=None, runs=runs, indexed=False, buffer=True)


def of_part(part: Tensor, buffer: Tensor, mark: Mark) -> Mark | None:
    """The mark of what indexing a buffer gave. None if no slice is in it."""
    start = _offset(part, buffer)
    known = mark.runs is not None and start is not None
    runs = _between(mark.runs or (), start or 0, (start or 0) + part.numel()) if known else None
    if runs is not None and not any(cut for _, cut in runs):
        return None
    return mark.but(runs=runs)


def assigned_view(call: Call) -> Tensor | None:
    """`buffer[index]`, if the call assigns this rank's own values to that."""
    if call.name != "__setitem__" or not is_buffer(buffer := call.args[0]):
        return None
    _, index, value = call.args
    mark = mark_of(value)
    if mark_of(index) or (mark is None and mark_of(buffer) is None):
        return None
    view = buffer[index]
    fits = mark is None or (view.shape == value.shape and len(mark.split.ranks) > 1)
    return view if fits and _shares_memory(view, buffer) else None


def _offset(part: Tensor, whole: Tensor) -> int | None:
    dense = part.is_contiguous() and whole.is_contiguous() and part.dtype == whole.dtype
    if not dense or not _shares_memory(part, whole):
        return None
    return int(part.storage_offset() - whole.storage_offset())


def _between(runs: Runs, start: int, stop: int) -> Runs | None:
    """None if an end lies inside a slice."""
    found, at = [], 0
    for count, cut in runs:
        if (overlap := min(stop, at + count) - max(start, at)) > 0:
            if cut and overlap < count:
                return None
            found.append((overlap, cut))
        at += count
    return tuple(found)


def _merged(runs: Runs) -> Runs:
    """Join neighbours that are not of slices."""
    merged: list[tuple[int, bool]] = []
    for count, cut in runs:
        joins = merged and not cut and not merged[-1][1]
        merged.append((count + merged.pop()[0] if joins else count, cut))
    return tuple(merged)


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return internals.storage_identity(first) == internals.storage_identity(second)
