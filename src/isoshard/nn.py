"""Building blocks for models that are written to be tensor-parallel, and the losses for them."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isoshard import sharding
from isoshard.parallel import linear_loss
from isoshard.parallel.loss import Reduction, check_options, cross_entropy
from isoshard.parallel.modules import AllGather, AllReduce, BasicLinear, Copy, ReduceScatter, Split
from isoshard.parallel.slices import mark_sharded
from isoshard.runtime import marks
from isoshard.runtime.compiling import never_compiled
from isoshard.transport import Group

__all__ = [
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "Copy",
    "ReduceScatter",
    "Split",
    "cross_entropy",
    "linear_cross_entropy",
    "mark_sharded",
]


@never_compiled
def linear_cross_entropy(
    hidden: Tensor,
    head: nn.Linear,
    target: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """torch's cross-entropy of `head(hidden)`, without ever holding all of those logits.

    The head may be sharded, or cut by classes. Under `context_parallel` each rank computes a share
    of the tokens. Ranks that share a batch all pass it, and get the same loss, in fp32 at least.

    Args:
        hidden: Of shape (..., features).
        head: Its weight and bias are used. It is not called, so its hooks don't run.
        target: Class numbers, of shape (...). Ignored tokens cost nothing.
    """
    check_options(label_smoothing, reduction)
    if getattr(type(head), "forward", None) is not nn.Linear.forward or "weight" in vars(head):
        raise TypeError(
            f"head must be a plain nn.Linear, with no adapters; got a {type(head).__name__}. "
            "Call it, and pass its logits to a cross-entropy."
        )
    if hidden.ndim == 0 or target.shape != hidden.shape[:-1] or target.dtype != torch.int64:
        raise ValueError(
            f"hidden of shape {list(hidden.shape)} needs an int64 target of shape "
            f"{list(hidden.shape[:-1])}; got {target.dtype} of shape {list(target.shape)}."
        )
    ranks = vars(head).get(marks.CONTEXT_RANKS)

    def run(hidden: Tensor, target: Tensor) -> Tensor:
        weight, flat = _checked(head.weight), target.flatten()
        counted = (flat != ignore_index).nonzero().squeeze(1)
        losses = linear_loss.losses(
            hidden.reshape(-1, hidden.shape[-1]).index_select(0, counted),
            weight,
            head.bias,
            flat.index_select(0, counted),
            context=ranks and Group.of(ranks),
            smoothing=label_smoothing,
            summed=reduction != "none",
        )
        if reduction == "none":
            return losses.new_zeros(flat.shape).index_copy(0, counted, losses).view_as(target)
        return losses / len(counted) if reduction == "mean" else losses

    return sharding.call_unsharded(head, run, hidden, target)


def _checked(weight: Tensor) -> Tensor:
    if isinstance(weight, DTensor):
        raise TypeError(
            "The head's weight is a DTensor that isoshard does not manage. Shard the model with "
            "isoshard.shard, or take the loss inside the forward pass that gathers the weight."
        )
    if (split := marks.split_of(weight)) and (
        split.dim != 0 or not all(sum(b - a for a, b in spans) for spans in split.spans)
    ):
        raise ValueError(
            "The head must be cut by classes, with some on every rank. Give it the style "
            "'colwise_gather_output', or leave it out of the plan."
        )
    return weight
