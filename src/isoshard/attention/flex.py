"""Attention on an accelerator, by torch's flex attention, whose backward pass has no atomics.

A batch is padded to one of a few sizes and lengths, so kernels are compiled for those alone,
whatever shapes the batches have. The padding's blocks are skipped.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from isoshard.runtime.compiling import compiler_problem, repeatable

BLOCK = 128  # queries, and keys
_SMALLEST_HEAD = 16  # that Triton's products take
# For wide heads, torch's tiles need more shared memory than many devices have. It tries no others.
_SMALL_TILES: Any = {
    "fwd_BLOCK_M": 32,
    "fwd_BLOCK_N": 16,
    "fwd_num_stages": 2,
    "bwd_BLOCK_M1": 16,
    "bwd_BLOCK_N1": 32,
    "bwd_BLOCK_M2": 32,
    "bwd_BLOCK_N2": 16,
    "bwd_num_stages": 1,
}


class Blocks(NamedTuple):
    """The mask of the padded batch, and the tables of a `BlockMask` in its constructor's order."""

    start: Tensor
    stop: Tensor
    keep: Tensor | None
    tables: tuple[Tensor, ...]


def runs_on(device: torch.device) -> bool:
    """Flex attention has no backward pass on CPU, and without a compiler it holds all scores."""
    if device.type in ("cpu", "meta"):
        return False
    return torch.compiler.is_compiling() or compiler_problem(device) is None


def takes(query: Tensor) -> bool:
    """A subclass may have no memory of its own, and must see an operator."""
    is_plain = torch.compiler.is_compiling() or type(query) in (Tensor, torch.nn.Parameter)
    return is_plain and query.dtype != torch.float64 and query.numel() > 0


def rounded_up(size: int, unit: int = 1) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16 and so on units: two in each doubling."""
    while 4 * unit <= size:
        unit *= 2
    return max(-(-size // unit), 1) * unit


def find_blocks(start: Tensor, stop: Tensor, keys: int, keep: Tensor | None) -> Blocks:
    """For each block of queries, the blocks of keys that it sees in part and in full."""
    start, stop = _padded(start, keys), _padded(stop, keys)  # the added queries see nothing
    left = torch.arange(0, rounded_up(keys, BLOCK), BLOCK, device=start.device)
    right = left + BLOCK
    first_start, last_start = start.view(len(start), 1, -1, BLOCK).aminmax(dim=3, keepdim=True)
    first_stop, last_stop = stop.view(len(stop), 1, -1, BLOCK).aminmax(dim=3, keepdim=True)
    seen = (first_start < right) & (left < last_stop)
    full = (last_start <= left) & (right <= first_stop)
    if keep is not None:
        keep = _padded(keep, False).contiguous()
        full = full & keep.view(len(keep), 1, 1, -1, BLOCK).all(4)
    partial = seen & ~full
    tables = tuple(t for each in (partial, full, partial.mT, full.mT) for t in _listed(each))
    return Blocks(start, stop, keep, tables)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    blocks: Blocks,
    scale: float,
    softcap: float | None,
) -> Tensor:
    q, k, v = (
        _padded(x.transpose(1, 2), 0, _SMALLEST_HEAD).transpose(1, 2) for x in (query, key, value)
    )
    output = _attend(q, k, v, sinks, blocks, scale, softcap)
    if q.shape == query.shape and v.shape[3] == value.shape[3]:
        return output
    return output[: len(query), :, : query.shape[2], : value.shape[3]]


@repeatable
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    blocks: Blocks,
    scale: float,
    softcap: float | None,
) -> Tensor:
    start, stop, keep, tables = blocks

    def sees(row: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        within = (start[row, q] <= k) & (k < stop[row, q])
        return within if keep is None else within & keep[row, k]

    def capped(score: Tensor, row: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    lengths = query.shape[2], key.shape[2]
    mask = BlockMask(lengths, *tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[misc, arg-type]
    wanted = AuxRequest(lse=sinks is not None)
    widest = max(operator.index(query.shape[3]), operator.index(value.shape[3]))  # not symbolic
    fits = _usual_tiles_fit(query.device, widest, query.dtype)
    output, extra = flex_attention(
        query,
        key,
        value,
        capped,
        mask,
        scale,
        enable_gqa=True,
        kernel_options=None if fits else _SMALL_TILES,
        return_aux=wanted,
    )
    if sinks is None or extra.lse is None:
        return output
    share = torch.sigmoid(extra.lse - sinks[:, None].float())  # what the sink leaves of the softmax
    return (output * share[..., None]).to(output.dtype)


@torch.compiler.assume_constant_result
def _usual_tiles_fit(device: torch.device, head_size: int, dtype: torch.dtype) -> bool:
    """They hold about 390 heads. A device that reports no limit is left to torch."""
    head_bytes = (1 << (head_size - 1).bit_length()) * dtype.itemsize
    properties = torch.get_device_module(device).get_device_properties(device)
    return 390 * head_bytes <= getattr(properties, "shared_memory_per_block_optin", math.inf)


def _padded(rows: Tensor, fill: float, width: int = 0) -> Tensor:
    """[batch, length, ...] with both rounded up, and a last dimension of at least `width`."""
    batch, length = rows.shape[:2]
    padding = [0] * (2 * rows.ndim)  # from the last dimension to the first
    padding[1] = max(width - rows.shape[-1], 0)
    padding[-3], padding[-1] = rounded_up(length, BLOCK) - length, rounded_up(batch) - batch
    return F.pad(rows, padding, value=fill) if any(padding) else rows


def _listed(table: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a table, how many columns are true, and all columns with those first."""
    table = table.to(torch.int8, memory_format=torch.contiguous_format)
    return table.sum(-1).int(), table.argsort(dim=-1, descending=True, stable=True).int()
