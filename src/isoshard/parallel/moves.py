"""Collectives inside autograd. Each docstring gives the forward pass, then the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isoshard.parallel.peers import Peers, finish
from isoshard.runtime.errors import MismatchError

Step = Callable[[Tensor], Tensor]


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Step, backward: Step) -> Tensor:
        ctx.steps = backward, forward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():  # a second derivative makes the forward move again
            return _Move.apply(gradient, *ctx.steps), None, None
        return ctx.steps[0](gradient), None, None


class _Pin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor.new_empty(0))
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        _ = ctx.saved_tensors
        return gradient


@torch.compiler.disable
def pin(tensor: Tensor, lengths: Sequence[int]) -> Tensor:
    """Nothing; make any checkpoint around this point recompute, up to here at least.

    Dropout saves nothing on a rank without tokens, which would otherwise start on the collectives
    of backward while its peers repeat those of forward.
    """
    return tensor if all(lengths) else _Pin.apply(tensor)


@torch.compiler.disable
def move(tensor: Tensor, forward: Step, backward: Step) -> Tensor:
    return _Move.apply(tensor, forward, backward)


def skip_backward(moved: Tensor) -> None:
    """Make the move that gave this tensor pass its gradient on unchanged."""
    node: Any = moved.grad_fn
    node.steps = _same, node.steps[1]


def copy(tensor: Tensor, peers: Peers) -> Tensor:
    """Nothing; all-reduce."""
    return move(tensor, _same, _summing(peers)) if tensor.requires_grad else tensor


def all_reduce(tensor: Tensor, peers: Peers, *, partial: bool = False) -> Tensor:
    """All-reduce; nothing, or all-reduce if the gradient is `partial`."""
    return move(tensor, _summing(peers), _summing(peers) if partial else _same)


def count_once(tensor: Tensor, peers: Peers) -> Tensor:
    """Nothing; zero on all ranks but the first, which makes a complete gradient partial."""
    if not tensor.requires_grad:
        return tensor
    return move(tensor, Tensor.detach, torch.zeros_like if peers.index else _same)


def scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    """Nothing; multiply."""
    if factor == 1 or not tensor.requires_grad:
        return tensor
    return move(tensor, Tensor.detach, lambda gradient: gradient * factor)


def all_gather(
    part: Tensor, peers: Peers, dim: int, lengths: Sequence[int], *, partial: bool
) -> Tensor:
    """All-gather; reduce-scatter if the gradient is `partial`, and else this rank's part of it."""
    backward = _scattering if partial else _taking
    return move(part, _gathering(peers, dim, lengths), backward(peers, dim, lengths))


def reduce_scatter(whole: Tensor, peers: Peers, dim: int, lengths: Sequence[int]) -> Tensor:
    """Reduce-scatter; all-gather."""
    return move(whole, _scattering(peers, dim, lengths), _gathering(peers, dim, lengths))


def split(whole: Tensor, peers: Peers, dim: int, lengths: Sequence[int]) -> Tensor:
    """This rank's part; all-gather."""
    return move(whole, _taking(peers, dim, lengths), _gathering(peers, dim, lengths))


@torch.compiler.disable
def lengths_of(part: Tensor, peers: Peers, dim: int) -> list[int]:
    """How long each rank's part is. Asking every time lets lengths change between calls."""
    others = list(part.shape)
    lengths, rests = peers.tell(others.pop(dim), abs(hash(tuple(others))) >> 1)
    if len(set(rests)) > 1:
        raise MismatchError(
            f"Ranks can gather along dimension {dim} only if their other sizes are equal; they "
            f"have the shapes {peers.channel.gather(list(part.shape))}."
        )
    return lengths


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _summing(peers: Peers) -> Step:
    return lambda tensor: finish(peers.all_reduce(tensor))


def _gathering(peers: Peers, dim: int, lengths: Sequence[int]) -> Step:
    return lambda part: finish(peers.gather(part, dim, lengths))


def _scattering(peers: Peers, dim: int, lengths: Sequence[int]) -> Step:
    return lambda whole: finish(peers.reduce_scatter(whole, dim, lengths))


def _taking(peers: Peers, dim: int, lengths: Sequence[int]) -> Step:
    return lambda whole: peers.own(whole, dim, lengths).clone(memory_format=torch.contiguous_format)
