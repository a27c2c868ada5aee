"""Attention, losses, and building blocks for models that are written to be tensor-parallel."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isoshard import sharding
from isoshard.attention import attention, attention_mask
from isoshard.parallel import context, linear_loss, logits
from isoshard.parallel.loss import Reduction, check_options, cross_entropy
from isoshard.parallel.modules import AllGather, AllReduce, BasicLinear, Copy, ReduceScatter, Split
from isoshard.parallel.weights import mark_sharded
from isoshard.runtime import marks
from isoshard.runtime.compiling import never_compiled

__all__ = [
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "Copy",
    "ReduceScatter",
    "Split",
    "attention",
    "attention_mask",
    "cross_entropy",
    "linear_cross_entropy",
    "mark_sharded",
    "token_log_probs",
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
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """torch's cross-entropy of `head(hidden)`, without ever holding all of those logits.

    The head may be sharded, or cut by classes. Under `context_parallel` each rank computes a share
    of the tokens. Ranks that share a batch all pass it, and get the same loss, in fp32 at least.

    Args:
        hidden: Of shape (..., features).
        head: Its weight and bias are used. It is not called, so its hooks don't run.
        target: Class numbers, of shape (...). If it is on the CPU, wherever `hidden` is, ignored
            tokens cost nothing. Elsewhere they are computed, since the host never waits.
        logit_scale: Multiplies the head's output.
        softcap: The logits are then `softcap * tanh(logit_scale * head(hidden) / softcap)`.
    """
    check_options(label_smoothing, reduction)
    _require_positive(logit_scale=logit_scale, softcap=softcap)
    options = {"smoothing": label_smoothing, "scale": logit_scale, "cap": softcap}
    losses = _losses(hidden, head, target, ignore_index, summed=reduction != "none", **options)
    if reduction != "mean":
        return losses.squeeze(-1)
    # As in torch, the mean of no tokens is NaN, and its gradient zero.
    count = (target != ignore_index).sum().to(losses.device, non_blocking=True)
    return (losses / count.clamp_min(1)).where(count > 0, math.nan)


@never_compiled
def token_log_probs(
    hidden: Tensor,
    head: nn.Linear,
    target: Tensor,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Any:
    """Each target's log-probability under `softmax(head(hidden) / temperature)`.

    It is differentiable, and never holds all the logits. A target of -100 gets 0. The other
    arguments are those of `linear_cross_entropy`, and the temperature applies last.

    Args:
        entropy: Return a pair, whose second tensor has the entropy of each token's softmax.
    """
    _require_positive(temperature=temperature, logit_scale=logit_scale, softcap=softcap)
    options = {"scale": logit_scale / temperature, "cap": softcap and softcap / temperature}
    options |= {"smoothing": 0, "summed": False, "entropy": bool(entropy)}
    both = _losses(hidden, head, target, -100, **options)
    return (-both[..., 0], both[..., 1]) if entropy else -both[..., 0]


def _require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, or left out; got {value!r}.")


def _losses(hidden: Tensor, head: nn.Linear, target: Tensor, ignored: int, **options: Any) -> Any:
    """`linear_loss.losses`, for a head and tokens of any layout and shape."""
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

    def losses_of(hidden: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tokens = hidden.reshape(-1, hidden.shape[-1])
        classes, kept = target.flatten(), None
        counted = classes != ignored
        if logits.on_host(target):
            kept = counted.nonzero().squeeze(1)
            classes, kept = classes[kept], kept.to(hidden.device, non_blocking=True)
            tokens = tokens.index_select(0, kept)
        else:
            tokens = tokens.where(counted.unsqueeze(1), 0)  # padding may hold NaN
        losses = linear_loss.losses(tokens, weight, bias, classes, ignored=ignored, **options)
        if options["summed"]:
            return losses
        if kept is not None:
            losses = losses.new_zeros(target.numel(), losses.shape[1]).index_copy(0, kept, losses)
        return losses.view(*target.shape, losses.shape[1])

    def run(hidden: Tensor) -> Tensor:
        weight, bias = _checked(head.weight), head.bias
        if isinstance(hidden, context.SplitTensor):
            return context.token_losses(losses_of, hidden, target, weight, bias)
        return losses_of(hidden, target, weight, bias)

    return sharding.call_unsharded(head, run, hidden)


def _checked(weight: Tensor) -> Tensor:
    if isinstance(weight, DTensor) and not marks.split_of(weight):
        raise TypeError(
            "The head's weight is a DTensor that isoshard does not manage. Shard the model with "
            "isoshard.shard, or take the loss inside the forward pass that gathers the weight."
        )
    if (split := marks.split_of(weight)) and (split.dim != 0 or not all(split.lengths)):
        raise ValueError(
            "The head must be cut by classes, with some on every rank. Give it the style "
            "'colwise_gather_output', or leave it out of the plan."
        )
    return weight
