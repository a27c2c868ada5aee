"""Collectives inside autograd. Each docstring gives the forward pass, then the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isoshard.parallel import collectives
from isoshard.parallel.collectives import wait
from isoshard.runtime.compiling import never_compiled
from isoshard.transport import Group

Step = Callable[[Tensor], Tensor]


class Parted(Tensor):
    """A tensor of which this rank holds only some tokens, under context parallelism."""

    def parts(self) -> Sequence[Tensor]:
        """This rank's tokens, in ordinary tensors."""
        raise NotImplementedError

    def whole(self) -> Tensor:
        raise NotImplementedError

    def per_part(self, function: Step) -> Tensor:
        """Apply a function that treats each token alone, and keeps the dimensions' order."""
        raise NotImplementedError

    def portable(self) -> tuple[Any, ...]:
        """What `__reduce__` would give, for a pickle to another pipeline stage."""
        raise NotImplementedError


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Step, backward: Step) -> Tensor:
        ctx.steps = backward, forward
        return forward(tensor)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():  # the derivative of the backward step is the forward step
            return _Collective.apply(gradient, *ctx.steps), None, None
        return ctx.steps[0](gradient), None, None


class _SaveEmpty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor.new_empty(0))
        return tensor.detach()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        _ = ctx.saved_tensors
        return gradient


@never_compiled
def force_recompute(tensor: Tensor) -> Tensor:
    """Identity; make any activation checkpoint around this point recompute up to here.

    A checkpoint recomputes from its first use of a saved tensor, and stops at the last one saved.
    Dropout saves nothing for an empty input, so a rank without tokens would otherwise repeat other
    collectives than its peers, or at another time.
    """
    return _SaveEmpty.apply(tensor)


@never_compiled
def apply(tensor: Tensor, forward: Step, backward: Step) -> Tensor:
    if isinstance(tensor, Parted):
        return tensor.per_part(lambda part: _Collective.apply(part, forward, backward))
    return _Collective.apply(tensor, forward, backward)


def skip_backward(result: Tensor) -> None:
    """Make the collective that gave this tensor pass its gradient on unchanged."""
    node: Any = result.grad_fn
    node.steps, node.skipped = (_identity, node.steps[1]), True


def is_skipped(node: Any) -> bool:
    """Whether `skip_backward` has been applied to the result of this autograd node."""
    return getattr(node, "skipped", False)


def copy(tensor: Tensor, group: Group) -> Tensor:
    """Identity; all-reduce."""
    return apply(tensor, _identity, _summing(group)) if tensor.requires_grad else tensor


def all_reduce(tensor: Tensor, group: Group, *, partial: bool = False) -> Tensor:
    """All-reduce; identity, or all-reduce if the gradient is `partial`."""
    return apply(tensor, _summing(group), _summing(group) if partial else _identity)


def summed_already(total: Tensor, group: Group) -> Tensor:
    """Identity; all-reduce. Unlike `copy`, the result may be edited in place."""
    return apply(total, Tensor.detach, _summing(group))


def count_once(tensor: Tensor, group: Group) -> Tensor:
    """Identity; zero on all ranks but the first, which makes a complete gradient partial."""
    if not tensor.requires_grad:
        return tensor
    return apply(tensor, Tensor.detach, torch.zeros_like if group.index else _identity)


def leave_out(tensor: Tensor) -> Tensor:
    """Zero; identity. For an addend that another rank supplies, and whose gradient all need."""
    if torch.compiler.is_compiling():  # which has no second derivatives
        return tensor - tensor.detach()
    return apply(tensor, torch.zeros_like, _identity)


def scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    """Identity; multiply."""
    if factor == 1 or not tensor.requires_grad:
        return tensor
    return apply(tensor, Tensor.detach, lambda gradient: gradient * factor)


def all_gather(
    part: Tensor, group: Group, dim: int, lengths: Sequence[int], *, partial: bool
) -> Tensor:
    """All-gather; reduce-scatter if the gradient is `partial`, and else this rank's part of it."""
    backward = _scattering if partial else _taking
    return apply(part, _gathering(group, dim, lengths), backward(group, dim, lengths))


def reduce_scatter(whole: Tensor, group: Group, dim: int, lengths: Sequence[int]) -> Tensor:
    """Reduce-scatter; all-gather."""
    return apply(whole, _scattering(group, dim, lengths), _gathering(group, dim, lengths))


def split(whole: Tensor, group: Group, dim: int, lengths: Sequence[int]) -> Tensor:
    """This rank's part; all-gather."""
    return apply(whole, _taking(group, dim, lengths), _gathering(group, dim, lengths))


def _identity(tensor: Tensor) -> Tensor:
    return tensor


def _summing(group: Group) -> Step:
    return lambda tensor: wait(collectives.all_reduce(tensor, group))


def _gathering(group: Group, dim: int, lengths: Sequence[int]) -> Step:
    return lambda part: wait(collectives.all_gather(part, group, dim, lengths))


def _scattering(group: Group, dim: int, lengths: Sequence[int]) -> Step:
    return lambda whole: wait(collectives.reduce_scatter(whole, group, dim, lengths))


def _taking(group: Group, dim: int, lengths: Sequence[int]) -> Step:
    def take(whole: Tensor) -> Tensor:
        part = collectives.own_part(whole, group, dim, lengths)
        return part.clone(memory_format=torch.contiguous_format)

    return take
