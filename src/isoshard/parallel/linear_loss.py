"""An output layer and its cross-entropy in one step, a chunk of tokens at a time.

A chunk's logits are turned into their gradient in place, and are at once multiplied into the
gradients of the inputs. So a summed loss takes the plain one's three products, all in the forward
pass, and backward only scales. A loss for each token takes a fourth, to recompute the logits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from isoshard.parallel import collectives, functional, slices
from isoshard.parallel.collectives import divide, own_part
from isoshard.parallel.regions import Border
from isoshard.parallel.strips import Strips, each_strip
from isoshard.runtime import marks
from isoshard.runtime.compiling import never_compiled
from isoshard.transport import Group

CHUNK_LOGITS = 1 << 26  # 256 MiB in fp32
_CLASSES_AT_ONCE = 8192


@never_compiled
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
    if split is not None and not split.strips:  # strips add up their own terms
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
        # The same on all ranks, and with strips for any rank count.
        sharing = 1 if self.split is None or self.split.strips else len(self.split.ranks)
        size = max(CHUNK_LOGITS * sharing // self.classes, 1)
        result = hidden.new_empty(len(hidden), dtype=wide)
        totals: list[Any] = [
            torch.zeros_like(t, dtype=wide, memory_format=torch.contiguous_format) if w else None
            for t, w in zip(inputs, wanted, strict=True)
        ]
        weights, biases, weight_totals, bias_totals = map(self._parts, (weight, bias, *totals[1:]))
        all_products = [hidden.new_empty(min(size, len(hidden)), len(part)) for part in weights]
        widened = [p if p.dtype == wide else torch.empty_like(p, dtype=wide) for p in all_products]
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            rows = hidden[chunk]
            products, logits = ([t[: len(rows)] for t in each] for each in (all_products, widened))
            for index, product in enumerate(products):
                if bias is None:
                    torch.mm(rows, weights[index].t(), out=product)
                else:
                    torch.addmm(biases[index], rows, weights[index].t(), out=product)
                logits[index].copy_(product)
            result[chunk] = self._differentiate(logits, target[chunk], any(wanted))
            for index, values in enumerate(logits if any(wanted) else ()):
                products[index].copy_(
                    values if scales is None else values.mul_(scales[chunk, None])
                )
                if wanted[1]:
                    _add_product(weight_totals[index], products[index].t(), rows)
                if wanted[2]:
                    bias_totals[index] += values.sum(0)
            if wanted[0]:
                totals[0][chunk] = self._input_gradient(products, weights)
        for total, parts in zip(totals[1:], (weight_totals, bias_totals), strict=True):
            if total is not None:  # a strip that wasn't aligned is a copy
                for place, part in zip(total.split(list(map(len, parts))), parts, strict=True):
                    place.copy_(part)
        return result, totals

    def _parts(self, tensor: Tensor | None) -> list[Any]:
        """This rank's classes: all at once, or strip by strip. See Note [Strips]."""
        if tensor is None or self.split is None or not self.split.strips:
            return [tensor]
        return list(each_strip(tensor, 0, self.split.my_strips))

    def _input_gradient(self, gradients: list[Tensor], weights: list[Tensor]) -> Tensor:
        if self.split is None or not self.split.strips:
            return gradients[0] @ weights[0]
        strips = Strips(sum(map(len, self.split.strips)), Group.of(self.split.ranks))
        return strips.total(lambda index: gradients[index] @ weights[index], new=True)

    def _differentiate(self, parts: list[Tensor], target: Tensor, needed: bool) -> Tensor:
        """The tokens' losses. If it is `needed`, the logits in `parts` then hold their gradient."""
        places, summaries = list(self._places(target.unsqueeze(1), parts)), []
        for logits, (local, here) in zip(parts, places, strict=True):
            expected = logits.gather(1, local).where(here, 0)
            if self.smoothing:  # otherwise a masked logit of -inf would give NaN
                mean = logits.sum(1, keepdim=True) / self.classes
                expected = (1 - self.smoothing) * expected + self.smoothing * mean
            highest = logits.amax(1, keepdim=True).clamp_min_(torch.finfo(logits.dtype).min)
            total = logits.sub_(highest).exp_().sum(1, keepdim=True)
            summaries.append(torch.stack([highest, total, expected]))
        if self.split is not None:
            table = collectives.stack(torch.stack(summaries), Group.of(self.split.ranks))
            highests, totals, terms = table.flatten(0, 1).unbind(1)
            highest, expected = highests.amax(0), terms.sum(0)
            total = (totals * (highests - highest).exp()).sum(0)
            factors = [(own[0] - highest).exp() / total for own in summaries]
        else:
            factors = [total.reciprocal()]
        if needed:
            for logits, factor, (local, here) in zip(parts, factors, places, strict=True):
                logits.mul_(factor)
                if self.smoothing:
                    logits.sub_(self.smoothing / self.classes)
                logits.scatter_add_(1, local, here.to(logits.dtype) * (self.smoothing - 1))
        return (total.log() + (highest - expected)).squeeze(1)

    def _places(self, target: Tensor, parts: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """For each part, each class's column in it, and whether it has one."""
        local, row = torch.full_like(target, -1), 0
        for start, stop in [(0, self.classes)] if self.split is None else self.split.mine:
            local = (target - start + row).where((start <= target) & (target < stop), local)
            row += stop - start
        for logits in parts:
            here = (local >= 0) & (local < logits.shape[1])
            yield local.where(here, 0), here
            local = local - logits.shape[1]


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
    @never_compiled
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
