"""Quantizing and gathering parts of a tensor, with the bytes that the whole would get."""

import dataclasses
import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from isoshard.parallel.peers import Peers, finish
from isoshard.quant import Float8Tensor, MXFP8Quantizer, MXFP8Tensor, QuantizedTensor, Quantizer
from isoshard.quant.formats import BLOCK
from isoshard.transport import Handle


def check_quantizer(name: str, quantizer: object) -> None:
    if quantizer is not None and not isinstance(quantizer, Quantizer):
        raise TypeError(f"{name} must be a quantizer from isoshard.quant; got {quantizer!r}.")


def quantize_part(part: Tensor, quantizer: Quantizer, peers: Peers) -> QuantizedTensor:
    if isinstance(quantizer, MXFP8Quantizer):
        return quantizer(part)
    return quantizer(part, amax=peers.stack(quantizer.amax(part)).max())


def gather(
    part: Tensor | QuantizedTensor, quantizer: Quantizer, peers: Peers, lengths: Sequence[int]
) -> tuple[QuantizedTensor, Handle]:
    """Join the parts along dimension 0, sending FP8 bytes wherever that gives the same result."""
    if not isinstance(part, Tensor) and part.quantizer != quantizer:
        part = part.dequantize()
    if isinstance(part, Float8Tensor):
        part = _on_one_scale(part, peers)
    elif isinstance(part, Tensor):
        if isinstance(quantizer, MXFP8Quantizer) and not _in_whole_blocks(part, lengths):
            return _gather_densely(part, quantizer, peers, lengths), Handle()
        part = quantize_part(part, quantizer, peers)
    if isinstance(part, MXFP8Tensor):
        return _gather_blocks(part, peers, lengths)
    data, handle = peers.gather(part.data, 0, lengths)
    return dataclasses.replace(part, data=data), handle


def _on_one_scale(part: Float8Tensor, peers: Peers) -> Float8Tensor:
    """Parts that already share a scale keep their bytes. The host never reads which it is."""
    shared = (peers.stack(part.scale_inv) == part.scale_inv).all()
    fresh = quantize_part(part.dequantize(), part.quantizer, peers)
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
    part: Tensor, quantizer: MXFP8Quantizer, peers: Peers, lengths: Sequence[int]
) -> MXFP8Tensor:
    whole = quantizer(finish(peers.gather(part, 0, lengths)))
    warnings.warn(
        f"Cannot quantize input tensor for MXFP8 before gathering it: a part of shape "
        f"{list(part.shape)} would cut through blocks. It was gathered in {part.dtype}. Give each "
        f"rank a multiple of {BLOCK} rows to send FP8.",
        stacklevel=4,
    )
    return whole


def _gather_blocks(
    part: MXFP8Tensor, peers: Peers, lengths: Sequence[int]
) -> tuple[MXFP8Tensor, Handle]:
    rows = [length * math.prod(part.shape[1:-1]) for length in lengths]
    fields = {
        "rowwise_data": lengths,
        "rowwise_scale_inv": rows,
        "columnwise_data": lengths,
        "columnwise_scale_inv": [count // BLOCK for count in rows],
    }
    started = {
        name: peers.gather(getattr(part, name), 0, counts)
        for name, counts in fields.items()
        if getattr(part, name) is not None
    }

    def wait() -> None:
        for each in started.values():
            finish(each)

    wholes = (started[name][0] if name in started else None for name in fields)
    data, scales, column_data, column_scales = wholes
    whole = MXFP8Tensor(data, scales, column_data, column_scales, part.quantizer, part.dtype)
    return whole, Handle(wait)
