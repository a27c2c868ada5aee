"""Gradient clipping by a norm that does not depend on the layout.

Note [Exact sum]: a row of a gradient is never divided between data-parallel ranks, so its norm can
have the same bits wherever it is computed. The rows' powers are then added as integers, in one bin
for each binary exponent. That sum is exact, so its order doesn't matter, and takes one all-reduce.

Note [Order within a row]: the CPU's norm kernel adds a row's elements in an order that depends
only on the row's length, so we use it. An accelerator's kernel shares a row between more threads
when there are fewer rows, and groups elements by their address. There we add the halves of each row
elementwise until one column is left, which leaves the kernel no order to choose.
"""

import functools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard import sharding
from isoshard.runtime import internals, marks
from isoshard.runtime.absent import Absent, holder_of
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_device
from isoshard.runtime.marks import this_rank
from isoshard.transport import Transport, open_transport

_CALL = "clip_grad_norm_"
# The device types whose norm kernel has a fixed order. See Note [Order within a row].
_FIXED_ORDER = frozenset({"cpu"})
# Elsewhere this many elements are reduced at a time, in scratch memory of about 12 bytes for each.
_BATCH = 1 << 24
# CPU kernels run on one thread up to this many elements, and round alike in blocks of this many.
_SERIAL, _BLOCK = 32768, 64
# A float64 goes into two bins, as integers of this many bits, which leaves room for 2**36 terms.
_LIMB = 27
_LOWEST, _HIGHEST = -1073 - 2 * _LIMB, 1024 - _LIMB
_BINS = _HIGHEST - _LOWEST + 1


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
            gradients = {param: grad for param in members if (grad := param.grad) is not None}
        mine = list(map(marks.local, gradients.values()))
        local += mine
        if isinstance(members[0], DTensor) and not sharding.is_sharded(members[0]):  # not ours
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
    norms = [_row_norms(gradient, order).to(device) for gradient in _batched(counted)]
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
    return _as_rows(gradient).split(list(split.my_strips), 1)


def _batched(gradients: list[Tensor]) -> Iterator[Tensor]:
    """The gradients' rows in any order. Those of one length are joined, to share launches."""
    waiting: dict[object, tuple[list[Tensor], int]] = {}
    for gradient in gradients:
        if gradient.device.type in _FIXED_ORDER:
            yield gradient
            continue
        rows = _as_rows(gradient)
        batch, size = waiting.get(kind := (rows.device, rows.dtype, rows.size(1)), ([], 0))
        if batch and size + rows.numel() > _BATCH:
            yield _joined(batch)
            batch, size = [], 0
        batch.append(rows)
        waiting[kind] = batch, size + rows.numel()
    yield from (_joined(batch) for batch, _ in waiting.values())


def _joined(batch: list[Tensor]) -> Tensor:
    return batch[0] if len(batch) == 1 else torch.cat(batch)


def _as_rows(gradient: Tensor) -> Tensor:
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        gradient = gradient.coalesce().values()
    elif gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    if gradient.ndim < 2 or not gradient.numel():
        return gradient.reshape(-1, 1)
    return gradient.contiguous().flatten(1)


def _row_norms(gradient: Tensor, order: float) -> Tensor:
    """See Note [Order within a row]."""
    rows = _as_rows(gradient)
    count, width = rows.shape
    if not count or (width == 1 and not rows.is_complex()):
        return rows.reshape(-1).abs()
    if rows.device.type not in _FIXED_ORDER and order != math.inf:
        sums = [
            functools.reduce(torch.add, (_power_sums(x, order) for x in block.split(_BATCH, 1)))
            for block in rows.split(max(_BATCH // width, 1))
        ]
        return _joined(sums).pow_(1 / order)
    if count == 1 and width >= _SERIAL and rows.is_cpu:  # threads would share a lone row
        return _row_norms(rows.repeat(2, 1), order)[:1]
    if rows.dtype in (torch.bfloat16, torch.float16):
        return torch.linalg.vector_norm(rows, order, 1, dtype=torch.float32)
    return torch.linalg.vector_norm(rows, order, 1)


def _power_sums(rows: Tensor, order: float) -> Tensor:
    """Each row's sum of `abs(x) ** order`, added pairwise by elementwise kernels."""
    if order != 2 or rows.is_complex():
        rows = rows.abs()
    terms = rows.to(torch.promote_types(rows.dtype, torch.float32)).pow(order)
    width = terms.size(1)
    while half := width // 2:
        width -= half
        terms.narrow(1, 0, half).add_(terms.narrow(1, width, half))
    return terms.select(1, 0).to(torch.float64, copy=True)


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
    size = _SERIAL if padding.is_cpu else _BATCH // 16
    for chunk in torch.cat([*norms, padding]).split(size):
        terms = chunk.pow(order)
        bins[-2:] += torch.stack([terms.isinf(), terms.isnan()]).sum(1)
        fractions, exponents = terms.nan_to_num_(0.0, 0.0).frexp()
        high = fractions.mul_(2.0**_LIMB).floor()
        low = fractions.sub_(high).mul_(2.0**_LIMB)
        places = exponents.long().sub_(_LOWEST + 2 * _LIMB)
        bins.scatter_add_(0, places, low.long())
        bins[_LIMB:].scatter_add_(0, places, high.long())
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
