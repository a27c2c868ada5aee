"""An output layer and its cross-entropy in one step, a chunk of tokens at a time.

A chunk's logits are turned into their gradient in place, and are at once multiplied into the
gradients of the inputs. So a summed loss takes the plain one's three products, all in the forward
pass, and backward only scales. A loss for each token takes a fourth, to recompute the logits.

On an accelerator the host waits for nothing, and the compiled kernels see one shape: the last chunk
is padded for them, though not for the products.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from isoshard.parallel import collectives, functional, logits
from isoshard.parallel.strips import Strips, each_strip
from isoshard.parallel.weights import own_slice
from isoshard.runtime import internals, marks
from isoshard.runtime.compiling import never_compiled, on_first_call
from isoshard.transport import Group

CHUNK_LOGITS = 1 << 26  # on the host: 256 MiB in fp32
# On an accelerator, in bytes for each class: 2,048 tokens in bf16. Each chunk reads and writes the
# weight's whole gradient, and with fewer tokens that takes about as long as the product.
CHUNK_BYTES = 4096
_CLASSES_AT_ONCE = 8192


@never_compiled
def losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    *,
    ignored: int,
    smoothing: float,
    scale: float,
    cap: float | None,
    summed: bool,
    entropy: bool = False,
) -> Tensor:
    """A column with the loss of each of `hidden` [tokens, features], or its sum, on all ranks.

    The ranks that cut `weight` divide the classes. With `entropy`, a second column has the entropy
    of each token's softmax.
    """
    split = marks.split_of(weight)
    classes = len(weight)
    dtype, kind = None, hidden.device.type
    if torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    head = _Head(split, classes, smoothing, scale, cap, entropy, dtype)
    counted = target != ignored
    # Indexing refuses a class outside the vocabulary as torch does, on all ranks.
    target = torch.arange(classes, device=target.device).index_select(0, target.where(counted, 0))
    target = target.where(counted, -1).to(hidden.device, non_blocking=target.is_cpu)
    if split is not None and not split.strips:  # strips add up their own terms
        hidden = functional.copy(hidden, Group.of(split.ranks))
    params = own_slice(weight), own_slice(bias)
    return _LinearLoss.apply(hidden, *params, target, head, summed, torch.is_grad_enabled())


@dataclass(frozen=True)
class _Head:
    split: marks.Slicing | None
    classes: int  # on all ranks
    smoothing: float
    scale: float
    cap: float | None
    entropy: bool
    autocast: torch.dtype | None

    def run(
        self, inputs: Sequence[Any], target: Tensor, wanted: Sequence[bool], scales: Tensor | None
    ) -> tuple[Tensor, list[Any]]:
        """Each token's loss, and the `wanted` gradients of their sum, weighted by `scales`.

        A `target` of -1 is ignored. The result and `scales` have a second column for the entropy.
        """
        if self.autocast is not None:
            inputs = [t if t is None else t.to(self.autocast) for t in inputs]
        hidden, weight, bias = inputs
        tokens, wide = len(hidden), torch.promote_types(hidden.dtype, torch.float32)
        result = hidden.new_empty(tokens, 1 + self.entropy, dtype=wide)
        new = hidden.new_empty if tokens else hidden.new_zeros  # the first chunk overwrites them
        totals: list[Any] = [
            new(t.shape, dtype=wide) if w else None for t, w in zip(inputs, wanted, strict=True)
        ]
        weights, biases, weight_totals, bias_totals = map(self._parts, (weight, bias, *totals[1:]))
        size, options = self._chunk_size(hidden), self._options(result)
        target = target.unsqueeze(1)
        counted = target >= 0
        scales = counted.to(wide) if scales is None else scales.where(counted, 0)
        if not logits.on_host(hidden):
            target, scales = (F.pad(t, (0, 0, 0, -tokens % size)) for t in (target, scales))
        all_columns = list(self._columns(target, weights))
        buffers = [hidden.new_empty(min(size, len(target)), len(part)) for part in weights]
        for start in range(0, tokens, size):
            chunk = slice(start, start + size)
            rows, columns = hidden[chunk], [each[chunk] for each in all_columns]
            products = [buffer[: len(rows)] for buffer in buffers]
            padded = [buffer[: len(columns[0])] for buffer in buffers]
            for index, product in enumerate(products):
                if bias is None:
                    torch.mm(rows, weights[index].t(), out=product)
                else:
                    torch.addmm(biases[index], rows, weights[index].t(), out=product)
            highest, total, expected, *moment = self._summarize(options, padded, columns, wide)
            means = [each / total for each in moment]
            values = total.log().unsqueeze(1) - torch.stack([expected - highest, *means], 1)
            result[chunk] = values[: len(rows)]
            if not any(wanted):
                continue
            terms = torch.stack([highest, total, *scales[chunk].unbind(1), *means], 1)
            for index, gradient in enumerate(products):
                logits.differentiate(options, padded[index], columns[index], terms)
                if wanted[1]:
                    _add_product(weight_totals[index], gradient.t(), rows, first=start == 0)
                if wanted[2]:
                    term = gradient.sum(0, dtype=wide)
                    bias_totals[index].copy_(term if start == 0 else term + bias_totals[index])
            if wanted[0]:
                totals[0][chunk] = self._input_gradient(products, weights)
        for total, parts in zip(totals[1:], (weight_totals, bias_totals), strict=True):
            if total is not None and parts[0] is not total:  # a strip that wasn't aligned is a copy
                for place, part in zip(total.split(list(map(len, parts))), parts, strict=True):
                    place.copy_(part)
        return result.where(counted, 0), totals

    def _chunk_size(self, hidden: Tensor) -> int:
        """In tokens. It is the same on all ranks, and with strips for any rank count."""
        sharing = 1 if self.split is None or self.split.strips else len(self.split.ranks)
        if logits.on_host(hidden):
            return max(CHUNK_LOGITS * sharing // self.classes, 1)
        return CHUNK_BYTES * sharing // hidden.itemsize

    def _options(self, like: Tensor) -> logits.Options:
        return logits.Options(
            scale=None if self.scale == 1 else like.new_full((), self.scale),
            cap=None if self.cap is None else like.new_full((), self.cap),
            # Or a masked logit of -inf would give NaN.
            smoothing=None if self.smoothing == 0 else like.new_full((), self.smoothing),
            classes=self.classes,
            entropy=self.entropy,
        )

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

    def _summarize(
        self, options: logits.Options, parts: list[Tensor], columns: list[Tensor], wide: torch.dtype
    ) -> Sequence[Tensor]:
        """`logits.summarize`, over the classes of all ranks."""
        summaries = [part.new_empty(len(part), 3 + self.entropy, dtype=wide) for part in parts]
        for part, column, summary in zip(parts, columns, summaries, strict=True):
            logits.summarize(options, part, column, summary)
        if self.split is None:
            return summaries[0].unbind(1)
        table = collectives.stack(torch.stack(summaries), Group.of(self.split.ranks))
        highests, totals, terms, *moments = table.flatten(0, 1).unbind(2)
        highest = highests.amax(0)
        shifts = highests - highest

        def rescaled_sum(values: Tensor) -> Tensor:
            return (values * shifts.exp()).where(highests != -math.inf, 0).sum(0)

        moments = [rescaled_sum(each + totals * shifts) for each in moments]
        return highest, rescaled_sum(totals), terms.sum(0), *moments

    def _columns(self, target: Tensor, parts: list[Tensor]) -> Iterator[Tensor]:
        """For each part of the weight, each class's place in it, or -1."""
        if self.split is None:
            yield target
            return
        local, row = torch.full_like(target, -1), 0
        for start, stop in self.split.mine:
            local = (target - start + row).where((start <= target) & (target < stop), local)
            row += stop - start
        for part in parts:
            yield local.where((local >= 0) & (local < len(part)), -1)
            local = local - len(part)


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """Chunks are summed in fp32, as the terms of one product would be. The `first` overwrites."""
    beta = 0 if first else 1
    # In torch 2.11, `out_dtype` fails on fake tensors.
    on_device = not logits.on_host(total) and not internals.faking()
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif on_device and _widens_products(total.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        blocks = zip(total.split(_CLASSES_AT_ONCE), left.split(_CLASSES_AT_ONCE), strict=True)
        for rows, part in blocks:
            (rows.copy_ if first else rows.add_)(part @ right)


@functools.cache
def _widens_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `addmm` has `out_dtype`. That depends on the backend and the chip's generation."""
    factor = torch.zeros(8, 8, dtype=dtype, device=device)
    total = factor.float()
    try:
        torch.addmm(total, factor, factor, out_dtype=total.dtype, out=total)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


@on_first_call
def _scale_and_cast(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return (total * factor).to(dtype)


def _scaled(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """A gradient for an input of `dtype`. It may overwrite `total`."""
    if total.dtype == dtype or logits.on_host(total):
        return total.mul_(factor)  # autograd casts it
    return _scale_and_cast(total.flatten(), factor, dtype).view_as(total)


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *inputs, target, ctx.head, summed, differentiating = args
        wanted = [summed and differentiating and each for each in ctx.needs_input_grad[:3]]
        with torch.autocast(target.device.type, enabled=False):
            each, totals = ctx.head.run(inputs, target, wanted, None)
        ctx.save_for_backward(*inputs, target)
        ctx.totals = totals if summed else None
        ctx.dtypes = [t if t is None else t.dtype for t in inputs]
        return each.sum() if summed else each

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # They are scaled in place, so a second backward pass has to compute them again.
        totals, ctx.totals = ctx.totals, None
        if totals is not None:
            pairs = zip(totals, ctx.dtypes, strict=True)
            totals = [t if t is None else _scaled(t, gradient, dtype) for t, dtype in pairs]
        else:
            *inputs, target = ctx.saved_tensors
            scales = gradient.expand(len(target), 1 + ctx.head.entropy)
            with torch.autocast(target.device.type, enabled=False):
                _, totals = ctx.head.run(inputs, target, ctx.needs_input_grad[:3], scales)
        return *totals, None, None, None, None  # autograd casts each to its input's dtype
