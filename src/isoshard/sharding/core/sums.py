"""Adding the ranks' gradients onto a total, one after another, in the total's dtype."""

from collections.abc import Iterable

import torch
from torch import Tensor

from isoshard.quant import wire
from isoshard.runtime import internals
from isoshard.runtime.compiling import on_first_call
from isoshard.transport import Addends

# The fused kernel is unrolled, so this bounds the time that it takes to compile.
FUSED_ROWS = 64
# The CPU first copies a term of another dtype. Above this many elements the copy misses the cache,
# and faults in fresh pages.
HOST_PIECE = 1 << 20


def accumulate(
    total: Tensor, terms: Addends, scale: float, compression: str | None, *, blank: bool
) -> None:
    """Add each term, times `scale`. A `blank` total is uninitialized, and counts as zero."""
    if not (terms.shape[0] if isinstance(terms, Tensor) else len(terms)):
        if blank:
            total.zero_()
    elif total.device != (device := (terms if isinstance(terms, Tensor) else terms[0]).device):
        # Offloaded. Both copies are queued, so the host must wait for the device before it reads.
        staged = torch.empty_like(total, device=device)
        if not blank:
            staged.copy_(total, non_blocking=True)
        accumulate(staged, terms, scale, compression, blank=blank)
        total.copy_(staged, non_blocking=True)
    elif compression:
        if blank:
            total.zero_()
        for term in terms:
            wire.decode(term.view(1, -1), compression, out=total.view(1, -1), add=scale)
    elif isinstance(terms, Tensor):
        torch.ops.isoshard.add_rows_(total, terms, scale, blank)
    else:
        add_each(total, terms, scale, blank)


def add_each(total: Tensor, terms: Iterable[Tensor], scale: float, blank: bool) -> None:
    for term in terms:
        if not blank:
            _add(total, term, scale)
        elif scale == 1:
            total.copy_(term)
        elif term.dtype == total.dtype:
            torch.mul(term, scale, out=total)
        else:
            total.copy_(term).mul_(scale)
        blank = False


def _add(total: Tensor, term: Tensor, scale: float) -> None:
    copies = total.is_cpu and term.dtype != total.dtype
    if copies and total.shape[0] > HOST_PIECE and not internals.faking():
        for place, piece in zip(total.split(HOST_PIECE), term.split(HOST_PIECE), strict=True):
            place.add_(piece, alpha=scale)
    else:
        total.add_(term, alpha=scale)


def add_fused(total: Tensor, rows: Tensor, scale: float, blank: bool) -> None:
    """`add_each` in one pass over memory. `torch.sum` would add in an order of its own."""
    for start in range(0, len(rows), FUSED_ROWS):
        _fused_sum(total, rows[start : start + FUSED_ROWS], scale, blank and not start)


@on_first_call
def _fused_sum(total: Tensor, rows: Tensor, scale: float, blank: bool) -> None:
    wide = torch.promote_types(total.dtype, rows.dtype)
    result = rows[0].to(total.dtype) * scale if blank else total
    for index in range(int(blank), len(rows)):
        result = (result + rows[index].to(wide) * scale).to(total.dtype)
    total.copy_(result)


def _add_rows(total: Tensor, rows: Tensor, scale: float, blank: bool) -> None:
    # On the host a launch costs little, and compiling would need a C++ compiler.
    fuses = not total.is_cpu and total.is_floating_point()
    (add_fused if fuses else add_each)(total, rows, scale, blank)


# An operator, so that profilers and dispatch modes see one call and stay out of the compiler's way.
_library = torch.library.Library("isoshard", "FRAGMENT")
_library.define("add_rows_(Tensor(a!) total, Tensor rows, float scale, bool blank) -> ()")
_library.impl("add_rows_", _add_rows, "CompositeExplicitAutograd")
torch.library.register_fake("isoshard::add_rows_", lambda *_: None, lib=_library)
