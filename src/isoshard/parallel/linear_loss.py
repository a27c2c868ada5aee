"""An output layer and its cross-entropy in one step, a chunk of tokens at a time.

A chunk's logits are turned into their gradient in place, and are at once multiplied into the
gradients of the inputs. So a summed loss takes the plain one's three products, all in the forward
pass, and backward only scales. A loss for each token takes a fourth, to recompute the logits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from isoshard.parallel import collectives, functional, slices
from isoshard.parallel.collectives import divide, own_part
from isoshard.parallel.regions import Border
from isoshard.runtime import marks
from isoshard.transport import Group

CHUNK_LOGITS = 1 << 26  # 256 MiB in fp32
_CLASSES_AT_ONCE = 8192


@torch.compiler.disable
def losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    *,
    context: Group | None,
    smoothing: float,
    summed: bool,
) -> Tensor:
    """The loss of each of `hidden` [tokens, features], or their sum. All ranks get all of it.

    The `context` ranks divide the tokens, and the ranks that cut `weight` divide the classes.
    """
    split = marks.split_of(weight)
    head = _Head(split, len(weight) if split is None else split.size, smoothing)
    # Indexing refuses a class outside the vocabulary as torch does, on all ranks.
    target = torch.arange(head.classes, device=target.device).index_select(0, target)
    params = [None if p is None else _for_tokens(p, context) for p in (weight, bias)]
    if context is not None:  # see Note [Partial gradients]
        lengths = divide(len(target), context.size)
        hidden = functional.scale_gradient(hidden, 1 / context.size)
        hidden = functional.split(hidden, context, 0, lengths)
        target = own_part(target, context, 0, lengths)
    if split is not None:
        hidden = functional.copy(hidden, Group.of(split.ranks))
    inputs, kind = [hidden, *params], hidden.device.type
    if torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64:
        inputs = [t if t is None else t.to(torch.get_autocast_dtype(kind)) for t in inputs]
    result = _Loss.apply(*inputs, target, head, summed, torch.is_grad_enabled())
    if context is None:
        return result
    result = functional.scale_gradient(result, context.size)
    if summed:
        return functional.all_reduce(result, context)
    return functional.all_gather(result, context, 0, lengths, partial=False)


def _for_tokens(param: Tensor, context: Group | None) -> Tensor:
    """`shard` averages gradients over the context ranks. Without it, that is done here."""
    values = slices.unwrap(param)
    if context is None or vars(param).get(marks.MANAGED):
        return values
    return Border(context, mean=True).enter(values)


@dataclass(frozen=True)
class _Head:
    split: marks.Slicing | None
    classes: int  # on all ranks
    smoothing: float

    def run(
        self, inputs: Sequence[Any], target: Tensor, wanted: Sequence[bool], scales: Tensor | None
    ) -> tuple[Tensor, list[Any]]:
        """Each token's loss, and the `wanted` gradients of their sum, weighted by `scales`."""
        hidden, weight, bias = inputs
        wide = torch.promote_types(hidden.dtype, torch.float32)
        sharing = 1 if self.split is None else len(self.split.ranks)
        size = max(CHUNK_LOGITS * sharing // self.classes, 1)  # the same on all ranks
        result = hidden.new_empty(len(hidden), dtype=wide)
        totals: list[Any] = [
            torch.zeros_like(t, dtype=wide, memory_format=torch.contiguous_format) if w else None
            for t, w in zip(inputs, wanted, strict=True)
        ]
        products = hidden.new_empty(min(size, len(hidden)), len(weight))
        widened = products if products.dtype == wide else torch.empty_like(products, dtype=wide)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            rows = hidden[chunk]
            product, logits = products[: len(rows)], widened[: len(rows)]
            if bias is None:
                torch.mm(rows, weight.t(), out=product)
            else:
                torch.addmm(bias, rows, weight.t(), out=product)
            result[chunk] = self._differentiate(logits.copy_(product), target[chunk], any(wanted))
            if not any(wanted):
                continue
            gradient = product.copy_(logits if scales is None else logits.mul_(scales[chunk, None]))
            if wanted[0]:
                totals[0][chunk] = gradient @ weight
            if wanted[1]:
                _add_product(totals[1], gradient.t(), rows)
            if wanted[2]:
                totals[2] += logits.sum(0)
        return result, totals

    def _differentiate(self, logits: Tensor, target: Tensor, needed: bool) -> Tensor:
        """The tokens' losses. If it is `needed`, `logits` then holds their gradient."""
        local, here = self._local(target.unsqueeze(1))
        expected = logits.gather(1, local).where(here, 0)
        if self.smoothing:  # otherwise a masked logit of -inf would give NaN
            mean = logits.sum(1, keepdim=True) / self.classes
            expected = (1 - self.smoothing) * expected + self.smoothing * mean
        highest = logits.amax(1, keepdim=True).clamp_min_(torch.finfo(logits.dtype).min)
        total = logits.sub_(highest).exp_().sum(1, keepdim=True)
        if self.split is not None:
            group = Group.of(self.split.ranks)
            highests, totals, terms = collectives.stack(
                torch.stack([highest, total, expected]), group
            ).unbind(1)
            own, highest, expected = highest, highests.amax(0), terms.sum(0)
            total = (totals * (highests - highest).exp()).sum(0)
            factor = (own - highest).exp() / total
        else:
            factor = total.reciprocal()
        if needed:
            logits.mul_(factor)
            if self.smoothing:
                logits.sub_(self.smoothing / self.classes)
            logits.scatter_add_(1, local, here.to(logits.dtype) * (self.smoothing - 1))
        return (total.log() + (highest - expected)).squeeze(1)

    def _local(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's row in this rank's weight, and whether it has one."""
        local, here, row = torch.zeros_like(target), torch.zeros_like(target, dtype=torch.bool), 0
        for start, stop in [(0, self.classes)] if self.split is None else self.split.mine:
            inside = (start <= target) & (target < stop)
            local, here = (target - start + row).where(inside, local), here | inside
            row += stop - start
        return local, here


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    # Chunks are summed in fp32, as the terms of one product would be.
    for rows, part in zip(total.split(_CLASSES_AT_ONCE), left.split(_CLASSES_AT_ONCE), strict=True):
        rows += part @ right


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *inputs, target, ctx.head, summed, differentiating = args
        wanted = [summed and differentiating and each for each in ctx.needs_input_grad[:3]]
        with torch.autocast(target.device.type, enabled=False):
            each, totals = ctx.head.run(inputs, target, wanted, None)
        ctx.save_for_backward(*inputs, target)
        ctx.totals = totals if summed else None
        return each.sum() if summed else each

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # They are scaled in place, so a second backward pass has to compute them again.
        totals, ctx.totals = ctx.totals, None
        if totals is not None:
            totals = [total if total is None else total.mul_(gradient) for total in totals]
        else:
            *inputs, target = ctx.saved_tensors
            scales = gradient.expand(len(target))
            with torch.autocast(target.device.type, enabled=False):
                _, totals = ctx.head.run(inputs, target, ctx.needs_input_grad[:3], scales)
        return *totals, None, None, None, None  # autograd casts each to its input's dtype
