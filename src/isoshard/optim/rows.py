"""The norm of each row of some gradients, with the same bits wherever the row lies.

Note [Order within a row]: the CPU's norm kernel adds a row's elements in an order that depends
only on the row's length, so we use it. An accelerator's kernel shares a row between more threads
when there are fewer rows, and groups elements by their address. There we add the halves of each row
elementwise until one column is left, which leaves the kernel no order to choose.

Note [One pass]: halving a row eagerly moves five times its bytes. So for wide rows the squares and
the first halvings are one compiled kernel, which adds the same pairs. The width alone decides that,
since it is the same on every layout.
"""

import functools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from isoshard.runtime.compiling import on_first_call

# The device types whose norm kernel has a fixed order. See Note [Order within a row].
FIXED_ORDER = frozenset({"cpu"})
# Elsewhere this many elements are reduced at a time, in scratch memory of about 12 bytes for each.
BATCH = 1 << 24
# CPU kernels run on one thread up to this many elements.
SERIAL = 32768
# The compiled kernel makes rows this many times shorter, if they have at least this width.
_FOLD, _FOLDED_WIDTH = 32, 512


def row_norms(gradients: Iterable[Tensor], order: float) -> Iterator[Tensor]:
    """The norms of all rows, in any order."""
    wide, rest = [], []
    for gradient in gradients:
        if gradient.device.type in FIXED_ORDER:
            yield _norms(as_rows(gradient), order)
        elif order == 2 and _folds(gradient):
            wide.append(gradient)
        else:
            rest.append(gradient)
    # Joining costs two more passes, so only gradients that are too small for a launch are joined.
    folded = map(torch.ops.isoshard.fold_squares, _batched(wide, BATCH // 16))
    for terms in _batched(folded, BATCH // 4):
        yield _row_sums(terms).pow_(1 / order)
    for rows in _batched(rest, BATCH):
        yield _norms(rows, order)


def as_rows(gradient: Tensor) -> Tensor:
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        gradient = gradient.coalesce().values()
    elif gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    if gradient.ndim < 2 or not gradient.numel():
        return gradient.reshape(-1, 1)
    return gradient.contiguous().flatten(1)


def _batched(tensors: Iterable[Tensor], limit: int) -> Iterator[Tensor]:
    """Join rows of one width, up to `limit` elements, so that they share launches."""
    waiting: dict[object, tuple[list[Tensor], int]] = {}
    for rows in map(as_rows, tensors):
        batch, size = waiting.get(kind := (rows.device, rows.dtype, rows.size(1)), ([], 0))
        if batch and size + rows.numel() > limit:
            yield _joined(batch)
            batch, size = [], 0
        batch.append(rows)
        waiting[kind] = batch, size + rows.numel()
    yield from (_joined(batch) for batch, _ in waiting.values())


def _joined(batch: list[Tensor]) -> Tensor:
    return batch[0] if len(batch) == 1 else torch.cat(batch)


def _norms(rows: Tensor, order: float) -> Tensor:
    """See Note [Order within a row]."""
    count, width = rows.shape
    if not count or (width == 1 and not rows.is_complex()):
        return rows.reshape(-1).abs()
    if rows.device.type not in FIXED_ORDER and order != math.inf:
        sums = [
            functools.reduce(torch.add, (_power_sums(x, order) for x in block.split(BATCH, 1)))
            for block in rows.split(max(BATCH // width, 1))
        ]
        return _joined(sums).pow_(1 / order)
    if count == 1 and width >= SERIAL and rows.is_cpu:  # threads would share a lone row
        return _norms(rows.repeat(2, 1), order)[:1]
    if rows.dtype in (torch.bfloat16, torch.float16):
        return torch.linalg.vector_norm(rows, order, 1, dtype=torch.float32)
    return torch.linalg.vector_norm(rows, order, 1)


def _power_sums(rows: Tensor, order: float) -> Tensor:
    """Each row's sum of `abs(x) ** order`."""
    if order != 2 or rows.is_complex():
        rows = rows.abs()
    return _row_sums(rows.to(_sum_dtype(rows)).pow(order))


def _row_sums(terms: Tensor) -> Tensor:
    """Add each row pairwise, by elementwise kernels. It overwrites `terms`."""
    width = terms.size(1)
    while half := width // 2:
        width -= half
        terms.narrow(1, 0, half).add_(terms.narrow(1, width, half))
    return terms.select(1, 0).to(torch.float64, copy=True)


def _sum_dtype(rows: Tensor) -> torch.dtype:
    return torch.promote_types(rows.dtype, torch.float32)


def _folds(gradient: Tensor) -> bool:
    if gradient.layout is not torch.strided or gradient.is_complex() or not gradient.numel():
        return False
    width = math.prod(gradient.shape[1:])
    return _FOLDED_WIDTH <= width <= BATCH and width % _FOLD == 0


def fold_squares(rows: Tensor) -> Tensor:
    """The squares, after the first halvings of `_row_sums`. See Note [One pass]."""
    parts = rows.to(_sum_dtype(rows)).unflatten(1, (_FOLD, -1)).unbind(1)
    terms = [part * part for part in parts]
    while half := len(terms) // 2:
        terms = [terms[index] + terms[half + index] for index in range(half)]
    return terms[0]


def _fold_shape(rows: Tensor) -> Tensor:
    return rows.new_empty(len(rows), rows.size(1) // _FOLD, dtype=_sum_dtype(rows))


# An operator, so that profilers and dispatch modes see one call and stay out of the compiler's way.
_library = torch.library.Library("isoshard", "FRAGMENT")
_library.define("fold_squares(Tensor rows) -> Tensor")
_library.impl("fold_squares", on_first_call(fold_squares), "CompositeExplicitAutograd")
_library.impl("fold_squares", fold_squares, "CPU")
torch.library.register_fake("isoshard::fold_squares", _fold_shape, lib=_library)
