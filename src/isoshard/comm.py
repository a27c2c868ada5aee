"""Collectives under TransformerEngine's names, outside autograd.

Each returns a new tensor and, with `async_op`, a handle: until its `wait()` returns, don't read the
result or change the input. `group` defaults to all ranks, which pass equal shapes and options.
"""

import dataclasses
from typing import TypeVar

from torch import Tensor

from isoshard.parallel import quantized
from isoshard.parallel.peers import GroupArgument, Peers
from isoshard.parallel.slices import checked_dim
from isoshard.quant import QuantizedTensor, Quantizer
from isoshard.transport import Handle

__all__ = [
    "allreduce",
    "gather_along_dim",
    "gather_along_first_dim",
    "reduce_scatter_along_dim",
    "symmetric_all_reduce",
]

T = TypeVar("T")


def allreduce(
    x: Tensor, group: GroupArgument = None, *, async_op: bool = False
) -> tuple[Tensor, Handle | None]:
    """The sum of the ranks' tensors, with the same bits on all."""
    return _result(*_peers(x, group, async_op).all_reduce(x), async_op)


def symmetric_all_reduce(
    x: Tensor, group: GroupArgument = None, *, async_op: bool = False
) -> tuple[Tensor, Handle | None]:
    """`allreduce`, through shared memory between CPU ranks of one host even with `async_op`."""
    return _result(*_peers(x, group, background=False).all_reduce(x), async_op)


def gather_along_dim(
    x: Tensor, group: GroupArgument = None, *, dim: int = 0, async_op: bool = False
) -> tuple[Tensor, Handle | None]:
    """The ranks' tensors, joined along `dim`."""
    peers, dim = _peers(x, group, async_op), checked_dim(x, dim)
    return _result(*peers.gather(x, dim, [x.shape[dim]] * peers.size), async_op)


def gather_along_first_dim(
    x: Tensor | QuantizedTensor,
    group: GroupArgument = None,
    *,
    async_op: bool = False,
    quantizer: Quantizer | None = None,
) -> tuple[Tensor | QuantizedTensor, Handle | None]:
    """The ranks' tensors, joined along dimension 0.

    With a `quantizer` the result is `quantizer(whole)`, byte for byte, and FP8 is what is sent.
    An `x` that is already quantized brings its own quantizer.
    """
    quantized.check_quantizer("quantizer", quantizer)
    if isinstance(x, QuantizedTensor):
        quantizer = quantizer or x.quantizer
    elif quantizer is None:
        return gather_along_dim(x, group, async_op=async_op)
    else:
        checked_dim(x, 0)
    peers = _peers(x, group, async_op)
    return _result(*quantized.gather(x, quantizer, peers, [x.shape[0]] * peers.size), async_op)


def reduce_scatter_along_dim(
    x: Tensor, group: GroupArgument = None, *, dim: int = 0, async_op: bool = False
) -> tuple[Tensor, Handle | None]:
    """This rank's equal part, along `dim`, of the sum of the ranks' tensors."""
    peers, dim = _peers(x, group, async_op), checked_dim(x, dim)
    length, left = divmod(x.shape[dim], peers.size)
    if left:
        raise ValueError(
            f"{peers.size} ranks can't divide dimension {dim} of the shape {list(x.shape)} "
            "equally. Pad it, or use isoshard.nn.ReduceScatter, which takes any length."
        )
    return _result(*peers.reduce_scatter(x, dim, [length] * peers.size), async_op)


def _peers(x: Tensor | QuantizedTensor, group: GroupArgument, background: bool) -> Peers:
    if not isinstance(x, Tensor | QuantizedTensor):
        raise TypeError(f"Expected a tensor; got {type(x).__name__}.")
    peers = Peers.of(group)
    # Shared memory is faster, but nothing crosses it while this rank does something else.
    return dataclasses.replace(peers, via="p2p") if background and x.device.type == "cpu" else peers


def _result(value: T, handle: Handle, async_op: bool) -> tuple[T, Handle | None]:
    if async_op:
        return value, handle
    handle.wait()
    return value, None
