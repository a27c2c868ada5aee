"""Attention on an accelerator, by torch's flex attention, whose backward pass has no atomics.

A batch's rows are joined into one, which is padded to one of a few lengths. So kernels are compiled
for those lengths alone, whatever shapes the batches have. The padding's blocks are skipped.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from isoshard.runtime.compiler import compiler_problem
from isoshard.runtime.compiling import repeatable

BLOCK = 128  # queries, and keys
_SMALLEST_HEAD = 16  # that Triton's products take


class Blocks(NamedTuple):
    """The mask of the joined row, and the tables of a `BlockMask` in its constructor's order."""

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


def padded_length(tokens: int) -> int:
    """The next of 128, 256, 384, 512, 768, 1,024, 1,536 and so on: two in each doubling."""
    step = BLOCK
    while 4 * step <= tokens:
        step *= 2
    return max(-(-tokens // step), 1) * step


def find_blocks(start: Tensor, stop: Tensor, keys: int, keep: Tensor | None) -> Blocks:
    """For each block of queries, the blocks of keys that it sees in part and in full."""
    device, all_keys = start.device, len(start) * keys
    offsets = keys * torch.arange(len(start), dtype=start.dtype, device=device)[:, None]
    # The queries that pad the row see nothing.
    start, stop = (_joined(edge + offsets, all_keys) for edge in (start, stop))
    left = torch.arange(0, padded_length(all_keys), BLOCK, device=device)
    right = left + BLOCK
    earliest_start, latest_start = start.view(-1, BLOCK).aminmax(dim=1, keepdim=True)
    earliest_stop, latest_stop = stop.view(-1, BLOCK).aminmax(dim=1, keepdim=True)
    seen = (earliest_start < right) & (left < latest_stop)
    full = (latest_start <= left) & (right <= earliest_stop)
    if keep is not None:
        keep = _joined(keep, False)
        full = full & keep.view(-1, BLOCK).all(1)
    partial = seen & ~full
    tables = tuple(t for each in (partial, full, partial.T, full.T) for t in _listed(each))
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
    batch, _, queries, _ = query.shape
    q, k, v = (_joined(x.transpose(1, 2), 0, _SMALLEST_HEAD) for x in (query, key, value))
    output = _attend(q, k, v, sinks, blocks, scale, softcap)
    if output.shape[::2] != (batch * queries, value.shape[3]):
        output = output[: batch * queries, :, : value.shape[3]]
    return output.unflatten(0, (batch, queries)).transpose(1, 2)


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
    """The inputs and the result are [tokens, heads, head size]."""
    start, stop, keep, tables = blocks

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        within = (start[q] <= k) & (k < stop[q])
        return within if keep is None else within & keep[k]

    def capped(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    mask = BlockMask((len(query), len(key)), *tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[misc, arg-type]
    output, extra = flex_attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        score_mod=capped,
        block_mask=mask,
        scale=scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is not None and extra.lse is not None:  # A sink takes its share of the softmax.
        share = torch.sigmoid(extra.lse - sinks[:, None].float())
        output = (output * share[..., None]).to(output.dtype)
    return output[0].transpose(0, 1)


def _joined(rows: Tensor, fill: float, width: int = 0) -> Tensor:
    """[batch, length, ...] as [padded length, ...], with a last dimension of at least `width`."""
    row = rows.flatten(0, 1).contiguous()
    padding = [0] * (2 * row.ndim)
    padding[1] = max(width - row.shape[-1], 0)
    padding[-1] = padded_length(len(row)) - len(row)
    return F.pad(row, padding, value=fill) if any(padding) else row


def _listed(table: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a table, how many columns are true, and all columns with those first."""
    table = table.to(torch.int8, memory_format=torch.contiguous_format)[None, None]
    return table.sum(-1).int(), table.argsort(dim=-1, descending=True, stable=True).int()
