"""Quantizing and gathering parts of a tensor, with the bytes that the whole would get."""

import dataclasses
import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from isoshard.parallel import collectives
from isoshard.parallel.collectives import wait
from isoshard.quant import Float8Tensor, MXFP8Quantizer, MXFP8Tensor, QuantizedTensor, Quantizer
from isoshard.quant.formats import BLOCK
from isoshard.transport import Group, Handle


def check_quantizer(name: str, quantizer: object) -> None:
    if quantizer is not None and not isinstance(quantizer, Quantizer):
        raise TypeError(f"{name} must be a quantizer from isoshard.quant; got {quantizer!r}.")


def quantize_part(part: Tensor, quantizer: Quantizer, group: Group) -> QuantizedTensor:
    if isinstance(quantizer, MXFP8Quantizer):
        return quantizer(part)
    return quantizer(part, amax=collectives.stack(quantizer.amax(part), group).max())


def all_gather(
    part: Tensor | QuantizedTensor,
    quantizer: Quantizer,
    group: Group,
    lengths: Sequence[int],
    via: str = "auto",
) -> tuple[QuantizedTensor, Handle]:
    """Join the parts along dimension 0, sending FP8 bytes wherever that gives the same result."""
    if not isinstance(part, Tensor) and part.quantizer != quantizer:
        part = part.dequantize()
    if isinstance(part, Float8Tensor):
        part = _on_one_scale(part, group)
    elif isinstance(part, Tensor):
        if isinstance(quantizer, MXFP8Quantizer) and not _in_whole_blocks(part, lengths):
            return _gather_densely(part, quantizer, group, lengths), Handle()
        part = quantize_part(part, quantizer, group)
    if isinstance(part, MXFP8Tensor):
        return _gather_blocks(part, group, lengths, via)
    data, handle = collectives.all_gather(part.data, group, 0, lengths, via)
    return dataclasses.replace(part, data=data), handle


def _on_one_scale(part: Float8Tensor, group: Group) -> Float8Tensor:
    """Requantize unless all parts share a scale. `where` decides, to avoid a host sync."""
    shared = (collectives.stack(part.scale_inv, group) == part.scale_inv).all()
    fresh = quantize_part(part.dequantize(), part.quantizer, group)
    assert isinstance(fresh, Float8Tensor)
    return dataclasses.replace(
        part,
        data=torch.where(shared, part.data, fresh.data),
        scale_inv=torch.where(shared, part.scale_inv, fresh.scale_inv),
    )


def _in_whole_blocks(part: Tensor, lengths: Sequence[int]) -> bool:
    rows = (length * math.prod(part.shape[1:-1]) for length in lengths)
    return part.ndim >= 2 and all(size % BLOCK == 0 for size in (*rows, part.shape[-1]))


def _gather_densely(
    part: Tensor, quantizer: MXFP8Quantizer, group: Group, lengths: Sequence[int]
) -> MXFP8Tensor:
    whole = quantizer(wait(collectives.all_gather(part, group, 0, lengths)))
    warnings.warn(
        f"Cannot quantize input tensor for MXFP8 before gathering it: a part of shape "
        f"{list(part.shape)} would cut through blocks. It was gathered in {part.dtype}. Give each "
        f"rank a multiple of {BLOCK} rows to send FP8.",
        stacklevel=4,
    )
    return whole


def _gather_blocks(
    part: MXFP8Tensor, group: Group, lengths: Sequence[int], via: str
) -> tuple[MXFP8Tensor, Handle]:
    rows = [length * math.prod(part.shape[1:-1]) for length in lengths]
    fields = {
        "rowwise_data": lengths,
        "rowwise_scale_inv": rows,
        "columnwise_data": lengths,
        "columnwise_scale_inv": [count // BLOCK for count in rows],
    }
    pending = {
        name: collectives.all_gather(getattr(part, name), group, 0, counts, via)
        for name, counts in fields.items()
        if getattr(part, name) is not None
    }

    def wait_all() -> None:
        for each in pending.values():
            wait(each)

    wholes = (pending[name][0] if name in pending else None for name in fields)
    data, scales, column_data, column_scales = wholes
    whole = MXFP8Tensor(data, scales, column_data, column_scales, part.quantizer, part.dtype)
    return whole, Handle(wait_all)
