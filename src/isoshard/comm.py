"""Collectives under TransformerEngine's names, outside autograd.

Each returns a new tensor and, with `async_op`, a handle: until its `wait()` returns, don't read the
result or change the input. `group` defaults to all ranks, which pass equal shapes and options.
"""

from typing import TypeVar

from torch import Tensor
from torch.distributed import ProcessGroup

from isoshard.parallel import collectives, quantized
from isoshard.parallel.collectives import ranks_of
from isoshard.parallel.weights import checked_dim
from isoshard.quant import QuantizedTensor, Quantizer
from isoshard.runtime.compiling import never_compiled
from isoshard.transport import Group, Handle

__all__ = [
    "allreduce",
    "gather_along_dim",
    "gather_along_first_dim",
    "reduce_scatter_along_dim",
    "symmetric_all_reduce",
]

T = TypeVar("T")


@never_compiled
def allreduce(
    x: Tensor, group: ProcessGroup | None = None, *, async_op: bool = False
) -> tuple[Tensor, Handle | None]:
    """The sum of the ranks' tensors, with the same bits on all."""
    return _result(*_all_reduce(x, group, _via(x, async_op)), async_op)


@never_compiled
def symmetric_all_reduce(
    x: Tensor, group: ProcessGroup | None = None, *, async_op: bool = False
) -> tuple[Tensor, Handle | None]:
    """`allreduce`, through shared memory between CPU ranks of one host even with `async_op`."""
    return _result(*_all_reduce(x, group, _via(x, background=False)), async_op)


@never_compiled
def gather_along_dim(
    x: Tensor, group: ProcessGroup | None = None, *, dim: int = 0, async_op: bool = False
) -> tuple[Tensor, Handle | None]:
    """The ranks' tensors, joined along `dim`."""
    via, ranks, dim = _via(x, async_op), ranks_of(group), checked_dim(x, dim)
    lengths = [x.shape[dim]] * len(ranks)
    return _result(*collectives.all_gather(x, Group.of(ranks), dim, lengths, via), async_op)


@never_compiled
def gather_along_first_dim(
    x: Tensor | QuantizedTensor,
    group: ProcessGroup | None = None,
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
    via, ranks = _via(x, async_op), ranks_of(group)
    lengths = [x.shape[0]] * len(ranks)
    return _result(*quantized.all_gather(x, quantizer, Group.of(ranks), lengths, via), async_op)


@never_compiled
def reduce_scatter_along_dim(
    x: Tensor, group: ProcessGroup | None = None, *, dim: int = 0, async_op: bool = False
) -> tuple[Tensor, Handle | None]:
    """This rank's equal part, along `dim`, of the sum of the ranks' tensors."""
    via, ranks, dim = _via(x, async_op), ranks_of(group), checked_dim(x, dim)
    length, left = divmod(x.shape[dim], len(ranks))
    if left:
        raise ValueError(
            f"{len(ranks)} ranks can't divide dimension {dim} of the shape {list(x.shape)} "
            "equally. Pad it, or use isoshard.nn.ReduceScatter, which takes any length."
        )
    lengths = [length] * len(ranks)
    return _result(*collectives.reduce_scatter(x, Group.of(ranks), dim, lengths, via), async_op)


def _all_reduce(x: Tensor, group: ProcessGroup | None, via: str) -> tuple[Tensor, Handle]:
    ranks = ranks_of(group)
    return collectives.all_reduce(x, Group.of(ranks), via)


def _via(x: Tensor | QuantizedTensor, background: bool) -> str:
    """The transport. Shared memory is faster, but makes no progress while this rank computes."""
    if not isinstance(x, Tensor | QuantizedTensor):
        raise TypeError(f"Expected a tensor; got {type(x).__name__}.")
    return "p2p" if background and x.device.type == "cpu" else "auto"


def _result(value: T, handle: Handle, async_op: bool) -> tuple[T, Handle | None]:
    if async_op:
        return value, handle
    handle.wait()
    return value, None
