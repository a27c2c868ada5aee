"""The user's own collectives between the ranks that hold a tensor's slices."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp

from isoshard.parallel.slices.dispatch import drop_mark
from isoshard.parallel.slices.mark import LOCAL_REMEDY, Mark, mark_of
from isoshard.parallel.slices.totals import drop_share, set_share, share_of
from isoshard.runtime import trees
from isoshard.runtime.collectives import CollectiveHooks
from isoshard.runtime.device import current_job


def watch_collectives() -> None:
    current_job().once("collectives", CollectiveHooks).adapt = _adapt


def contribution(tensor: Tensor, ranks: Collection[int]) -> Tensor:
    """What this rank gives to a sum or a gather over `ranks`, inside autograd."""
    if (mark := mark_of(tensor)) is not None and _covers(ranks, mark):
        return tensor.as_subclass(Tensor)
    if (share := share_of(tensor)) is None or not _covers(ranks, share.mark):
        return tensor
    problem = "a sum or norm over it is already the whole tensor's"
    if share.stale:
        remedy = f"Leave out this second collective. {LOCAL_REMEDY}"
        raise share.mark.error(f"{problem}, so it would count once for each slice", remedy)
    warnings.warn(
        f"`{share.mark.name}` is cut between tensor-parallel ranks, and {problem}. This "
        "collective is given only each rank's own share of it, so that nothing counts twice. "
        f"Leave the collective out, or average with ReduceOp.AVG. {LOCAL_REMEDY}",
        stacklevel=2,
    )
    if not tensor.requires_grad:
        return share.value
    whole = tensor.as_subclass(Tensor)
    return share.value + (whole - whole.detach())  # the whole's gradient is already this slice's


def _adapt(method: str, ranks: frozenset[int], args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The first argument of a ProcessGroup's method is its output, and may be its input too."""
    outputs, rest = list(trees.tensors(args[:1])), args[1:]
    adds = "reduce" in method and getattr(args[-1], "reduceOp", ReduceOp.SUM) == ReduceOp.SUM
    in_place = "reduce" in method and "scatter" not in method
    with torch.no_grad():
        if adds or "gather" in method:
            rest = trees.map_tensors(lambda t: contribution(t, ranks) if share_of(t) else t, rest)
        for output in outputs:
            if mark := mark_of(output):
                # It will hold other ranks' values, unless a scatter is handing out slices.
                is_kept = "scatter" in method or isinstance(output, nn.Parameter)
                if _covers(ranks, mark) and not is_kept:
                    drop_mark(output)
            elif share := share_of(output):
                sent = contribution(output, ranks) if adds and in_place else output
                drop_share(output)
                if sent is not output:
                    output.copy_(sent)
                elif in_place and not _covers(ranks, share.mark):
                    set_share(output, share._replace(stale=share.stale or len(ranks) > 1))
    return *args[:1], *rest


def _covers(ranks: Collection[int], mark: Mark) -> bool:
    return len(mark.split.ranks) > 1 and all(rank in ranks for rank in mark.split.ranks)
