"""The two passes over a chunk's logits: one sums up each row, and one writes its gradient in place.

On an accelerator each is a compiled kernel, which widens the logits only in registers. Otherwise
the same code runs eagerly on a few rows at a time, so that its temporaries stay small.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.runtime import internals
from isoshard.runtime.compiling import on_first_call, repeatable

_HOST_TILE = 1 << 19  # logits that stay in the cache
_DEVICE_TILE = 1 << 24  # enough to hide the launches
_NO_PROBABILITY = -1000.0  # its exponential is 0, even in fp64


class Options(NamedTuple):
    """Each is None when it is off. They are tensors, as every new float would be compiled again."""

    scale: Tensor | None
    cap: Tensor | None
    smoothing: Tensor | None
    classes: int  # on all ranks
    entropy: bool


def on_host(tensor: Tensor) -> bool:
    """There, reading values waits for nothing, and compiling would need a C++ compiler."""
    return tensor.is_cpu


def _by_rows(kernel: Callable[..., None]) -> Callable[..., None]:
    """For a kernel that takes `Options`, and then matrices that have a row for each token."""

    def tiled(options: Options, logits: Tensor, *others: Tensor) -> None:
        size = max((_HOST_TILE if logits.is_cpu else _DEVICE_TILE) // logits.shape[1], 1)
        for start in range(0, len(logits), size):
            kernel(options, *[each[start : start + size] for each in (logits, *others)])
            if internals.faking():  # there are no values, and one tile shows the memory
                break

    compiled = on_first_call(kernel, compiler=repeatable, fallback=tiled)

    @wraps(kernel)
    def run(options: Options, logits: Tensor, *others: Tensor) -> None:
        (tiled if on_host(logits) else compiled)(options, logits, *others)

    return run


@_by_rows
def summarize(options: Options, products: Tensor, column: Tensor, out: Tensor) -> None:
    """Each row's highest logit, its sum of exp(logit - highest), and the logit that is expected.

    `products` are the head's outputs. `column` is the target's, or -1 if it is not among them.
    For the entropy there follows the sum of exp(logit - highest) * (logit - highest).
    """
    logits = _logits(options, products)
    # Inductor makes one pass of exactly these operations. A row of -inf may give a total of NaN.
    highest = logits.amax(dim=1, keepdim=True)
    total = _exp_(logits - highest).sum(dim=1, keepdim=True)
    expected = _logits(options, products.gather(1, column.clamp_min(0))).where(column >= 0, 0)
    if options.smoothing is not None:
        mean = logits.sum(1, keepdim=True) / options.classes
        expected = (1 - options.smoothing) * expected + options.smoothing * mean
    columns = [highest, total, expected]
    if options.entropy:
        shifted = _finite_(logits - highest)
        columns.append(_exp_(shifted.clone()).mul_(shifted).sum(dim=1, keepdim=True))
    out.copy_(torch.cat(columns, 1))


@_by_rows
def differentiate(options: Options, products: Tensor, column: Tensor, terms: Tensor) -> None:
    """Replace `products` by their gradient.

    `terms` has each row's highest logit and total over all classes, and its loss's gradient.
    For the entropy there follow its gradient, and the mean of logit - highest under the softmax.
    """
    highest, total, weight = terms[:, :3].split(1, 1)
    scale = 1 if options.scale is None else options.scale
    weight = factor = weight * scale
    logits = _logits(options, products)
    slope = None if options.cap is None else 1 - (logits / options.cap).square()
    shifted = logits.sub_(highest)
    if options.entropy:  # its slope is probability * (mean - shifted)
        factor = (terms[:, 4:5] - _finite_(shifted)).mul_(terms[:, 3:4] * scale).add_(weight)
    gradient = _exp_(shifted).mul_(factor / total)
    if options.smoothing is not None:
        gradient.sub_(weight * options.smoothing / options.classes)
        weight = weight * (1 - options.smoothing)
    if torch.compiler.is_dynamo_compiling():  # a scatter would not be fused
        columns = torch.arange(products.shape[1], device=products.device)
        gradient = gradient.where(columns != column, gradient - weight)
    else:
        gradient.scatter_add_(1, column.clamp_min(0), -weight.where(column >= 0, 0))
    products.copy_(gradient if slope is None else gradient.mul_(slope))


def _logits(options: Options, products: Tensor) -> Tensor:
    """In fp32 at least. The result may be `products` itself."""
    logits = products.to(torch.promote_types(products.dtype, torch.float32))
    if options.scale is not None:
        logits = logits * options.scale
    if options.cap is not None:
        logits = (logits / options.cap).tanh_().mul_(options.cap)
    return logits


def _finite_(shifted: Tensor) -> Tensor:
    """A masked logit of -inf would give NaN, times its probability of 0."""
    return shifted.clamp_min_(_NO_PROBABILITY)


def _exp_(exponents: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return exponents.exp_()
    return exponents.mul_(math.log2(math.e)).exp2_()  # on AMD's CPUs, MKL's exp takes 3x as long
