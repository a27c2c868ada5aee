"""Gradient clipping by a norm that does not depend on the layout.

Note [Exact sum]: a row of a gradient is never divided between data-parallel ranks, so its norm can
have the same bits wherever it is computed. The rows' powers are then added as integers, in one bin
for each binary exponent. That sum is exact, so its order doesn't matter, and takes one all-reduce.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from isoshard import sharding
from isoshard.optim import rows
from isoshard.runtime import internals, marks
from isoshard.runtime.absent import Absent, holder_of
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_device
from isoshard.runtime.marks import this_rank
from isoshard.transport import Transport, open_transport

_CALL = "clip_grad_norm_"
# CPU kernels round alike in blocks of this many elements.
_BLOCK = 64
# A float64 goes into two bins, as integers of this many bits, which leaves room for 2**36 terms.
_LIMB = 27
_LOWEST, _HIGHEST = -1073 - 2 * _LIMB, 1024 - _LIMB
_BINS = _HIGHEST - _LOWEST + 1
# An accelerator adds the terms of one bin in turn, so they are dealt to this many sets of bins.
_LANES = 256


@never_compiled
@torch.no_grad()
def clip_grad_norm_(
    params: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down to a total norm of at most `max_norm`, and return the norm.

    The result is a plain tensor, in float32 or wider, with the same bits on every rank and every
    data-parallel layout, and under `tensor_parallel(slices=...)` on any number of tensor ranks.
    All ranks that hold the parameters call this together.

    Args:
        norm_type: The order of the norm: a positive number, or `inf`.
        error_if_nonfinite: Raise, and leave the gradients alone, if the norm is NaN or infinite.
        foreach: Accepted for torch's signature; it has no effect.
    """
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be positive or inf; got {norm_type!r}.")
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0; got {max_norm!r}.")
    given = [params] if isinstance(params, Tensor) else params
    unique = dict.fromkeys(sharding.as_parameter(param, refuse_stale=True) for param in given)
    kinds = sharding.by_placement(unique)
    samples = [members[0] for members in kinds]
    kinds = [members for members in kinds if not isinstance(members[0], Absent)]
    placements = [sharding.placement_of(members[0], (this_rank(),)) for members in kinds]
    sharding.complete_gradients(_CALL, samples)
    group = sharding.together(_CALL, samples)
    ranks = (this_rank(),) if group is None else group.ranks

    local: list[Tensor] = []
    counted: list[Tensor] = []
    for members, placement in zip(kinds, placements, strict=True):
        with internals.without_overrides():
            found = zip(members, map(sharding.gradient_of, members), strict=True)
            gradients = {param: grad for param, grad in found if grad is not None}
        mine = list(map(marks.local, gradients.values()))
        local += mine
        if sharding.is_foreign(members[0]):
            mine = [grad.full_tensor() for grad in gradients.values()]  # type: ignore[attr-defined]
        # Of each set of replicas, the one that the first rank has a part in.
        first = holder.peers[0] if (holder := holder_of(members[0])) else ranks[0]
        if first in placement.ranks and this_rank() in placement.sources(first):
            for param, gradient in zip(gradients, mine, strict=True):
                counted += _by_strip(gradient, marks.split_of(param))

    device = next((marks.local(sample).device for sample in samples), torch.device("cpu"))
    transport = None
    if len(ranks) > 1:
        transport = open_transport("auto", ranks, current_device(), "norm")
    norms = [each.to(device) for each in rows.row_norms(counted, order)]
    norms.append(torch.zeros(1, dtype=torch.float64, device=device))
    total = _largest(norms, transport) if order == math.inf else _norm(norms, order, transport)
    wide = any(sample.dtype in (torch.float64, torch.complex128) for sample in samples)
    total = total.to(device, torch.float64 if wide else torch.float32)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The gradients' norm of order {order:g} is non-finite ({total.item()}), so they were "
            "not clipped. Skip this step, or pass error_if_nonfinite=False."
        )
    _scale(local, (max_norm / (total + 1e-6)).clamp(max=1.0))
    return total


def _by_strip(gradient: Tensor, split: marks.Slicing | None) -> Iterable[Tensor]:
    """Tensor parallelism does divide rows. Under `slices=`, it never divides a strip's rows."""
    if split is None or not (split.strips and split.dim and gradient.numel()):
        return [gradient]
    return rows.as_rows(gradient).split(list(split.my_strips), 1)


def _largest(norms: list[Tensor], transport: Transport | None) -> Tensor:
    largest = torch.cat(norms).max()
    if transport is None:
        return largest
    everyone = largest.new_empty(transport.size, device=current_device())
    transport.gather([everyone], [largest.to(everyone.device).view(1)]).wait()
    return everyone.max()


def _norm(norms: list[Tensor], order: float, transport: Transport | None) -> Tensor:
    """See Note [Exact sum]."""
    padding = norms[-1].new_zeros(-sum(map(Tensor.numel, norms)) % _BLOCK)
    bins = padding.new_zeros(_BINS + 2, dtype=torch.int64)  # then counts of inf and NaN
    on_host = padding.device.type in rows.FIXED_ORDER
    size = rows.SERIAL if padding.is_cpu else rows.BATCH // 16
    lanes = bins.new_zeros(1 if on_host else _LANES, _BINS)
    for chunk in torch.cat([*norms, padding]).split(size):
        terms = chunk.pow(order)
        bins[-2:] += torch.stack([terms.isinf(), terms.isnan()]).sum(1)
        fractions, exponents = terms.nan_to_num_(0.0, 0.0).frexp()
        high = fractions.mul_(2.0**_LIMB).floor()
        low = fractions.sub_(high).mul_(2.0**_LIMB)
        places = exponents.long().sub_(_LOWEST + 2 * _LIMB)
        if not on_host:
            places += torch.arange(len(places), device=places.device) % _LANES * _BINS
        lanes.view(-1).scatter_add_(0, places, low.long())
        lanes.view(-1)[_LIMB:].scatter_add_(0, places, high.long())
    bins[:_BINS] = lanes.sum(0)
    if transport is not None:
        bins = bins.to(current_device())
        transport.all_reduce(bins).wait()
        bins = bins.to(padding.device)  # one process would round offloaded gradients' norm there
    powers = torch.arange(_LOWEST, _HIGHEST + 1, dtype=torch.float64, device=bins.device).exp2()
    total = (bins[:_BINS] * powers).sum().pow(1 / order)
    return total.masked_fill(bins[-2] > 0, math.inf).masked_fill(bins[-1] > 0, math.nan)


def _scale(gradients: list[Tensor], factor: Tensor) -> None:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        groups.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    for (device, _), group in groups.items():
        internals.multiply_each_(group, factor.to(device))
