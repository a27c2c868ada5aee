"""Cross-entropy over a vocabulary that is split between ranks."""

import functools
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from isoshard.parallel import activations, collectives, context, strips
from isoshard.parallel.collectives import lengths_of, ranks_of
from isoshard.runtime.compiling import never_compiled
from isoshard.transport import Group

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    group: ProcessGroup | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """torch's cross-entropy of the ranks' logits joined along their *last* dimension.

    Only three numbers a token are exchanged. The loss is the same on all ranks, in fp32 at least.

    Args:
        logits: Of shape (..., this rank's classes).
        target: Class numbers in the whole vocabulary, of shape (...), the same on all ranks.
    """
    check_options(label_smoothing, reduction)
    if logits.ndim == 0 or target.shape != logits.shape[:-1] or target.dtype != torch.int64:
        raise ValueError(
            f"Logits of shape {list(logits.shape)}, classes last, need an int64 target of shape "
            f"{list(logits.shape[:-1])}; got {target.dtype} of shape {list(target.shape)}."
        )
    ranks = ranks_of(group)
    return _loss(logits, target, Group.of(ranks), ignore_index, label_smoothing, reduction)


def check_options(label_smoothing: float, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is 'mean', 'sum' or 'none'; got {reduction!r}.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1; got {label_smoothing!r}.")


class CausalLoss:
    """A Hugging Face language model's `loss_function`, for logits that stay split."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        target = shift_labels.to(logits.device).reshape(logits.shape[:-1])
        if num_items_in_batch is None:
            return _loss(logits, target, self._group, ignore_index, 0.0, "mean")
        return _loss(logits, target, self._group, ignore_index, 0.0, "sum") / num_items_in_batch


@never_compiled
def _loss(
    logits: Tensor, target: Tensor, group: Group, ignored: int, smoothing: float, how: Reduction
) -> Tensor:
    if isinstance(logits, context.SplitTensor):
        each = functools.partial(
            _loss, group=group, ignored=ignored, smoothing=smoothing, how="none"
        )
        return _reduced(context.token_losses(each, logits, target), target != ignored, how)
    own = []  # the lengths of this rank's strips
    if isinstance(logits, activations.Activation):
        own, logits = activations.strip_lengths(logits, "the loss"), activations.plain(logits)
    lengths = lengths_of(logits, group, -1)
    if min(lengths) == 0:
        raise ValueError(f"Every rank needs at least one class; they have {lengths}.")
    counted = target != ignored
    # Indexing refuses a class outside the vocabulary as torch does: on all ranks, with no sync.
    classes = torch.arange(sum(lengths), device=target.device)
    target = classes.index_select(0, target.where(counted, 0).flatten()).view_as(target)
    parts = strips.separate(logits, -1, own) if own else [logits]
    losses = _CrossEntropy.apply(target, group, lengths, smoothing, *parts).where(counted, 0)
    return _reduced(losses, counted, how)


def _reduced(losses: Tensor, counted: Tensor, how: Reduction) -> Tensor:
    if how == "none":
        return losses
    return losses.sum() / counted.sum() if how == "mean" else losses.sum()


class _CrossEntropy(torch.autograd.Function):
    """`parts` are this rank's logits: one tensor, or one for each strip. See Note [Strips]."""

    @staticmethod
    def forward(
        ctx: Any, target: Tensor, group: Group, lengths: list[int], smoothing: float, *parts: Tensor
    ) -> Tensor:
        start, summaries = sum(lengths[: group.index]), []
        saved: list[Tensor] = []
        for logits in parts:
            local = target.unsqueeze(-1) - start
            here = (local >= 0) & (local < logits.shape[-1])
            local = local.where(here, 0)
            values = logits.to(torch.promote_types(logits.dtype, torch.float32))
            chosen = values.gather(-1, local).where(here, 0).squeeze(-1)
            summaries.append(torch.stack([values.logsumexp(-1), chosen, values.sum(-1)]))
            saved += logits, local, here
            start += logits.shape[-1]
        table = collectives.stack(torch.stack(summaries), group).flatten(0, 1)
        normalizer, expected = table[:, 0].logsumexp(0), table[:, 1].sum(0)
        if smoothing:  # otherwise a masked logit of -inf would give NaN
            expected = (1 - smoothing) * expected + smoothing / sum(lengths) * table[:, 2].sum(0)
        ctx.save_for_backward(normalizer, *saved)
        ctx.smoothing, ctx.classes = smoothing, sum(lengths)
        return normalizer - expected

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (normalizer, *saved), results = ctx.saved_tensors, []
        for logits, local, here in zip(saved[::3], saved[1::3], saved[2::3], strict=True):
            result = (logits - normalizer.unsqueeze(-1)).exp_().sub_(ctx.smoothing / ctx.classes)
            result.scatter_add_(-1, local, here.to(result.dtype) * (ctx.smoothing - 1))
            results.append(result.mul_(gradient.unsqueeze(-1)).to(logits.dtype))
        return None, None, None, None, *results
