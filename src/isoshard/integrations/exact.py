"""What a trainer needs for the same bits on any number of ranks: seeds, and a loss's scale."""

import contextlib
import hashlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isoshard import sharding
from isoshard.runtime import internals


def seed_at(*place: object) -> int:
    """The seed of a micro-batch, from the run's seed, the epoch and its index over all ranks."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest(), "big")


@contextlib.contextmanager
def averaging(loss: Tensor, ranks: int) -> Iterator[None]:
    """Average the backward pass of `loss` over `ranks` by scaling the loss, not the gradients.

    Trainers multiply and divide a loss by rank counts and accumulation steps. Those constants are
    folded into one factor, which is rounded once and so is the same on any number of ranks. The
    ranks' gradients are then only added.
    """
    incoming: list[Tensor] = []  # one, or a gradient scaler's power of two
    seen: set[Any] = set()

    def scale(gradient: Tensor) -> Tensor:
        incoming.append(gradient.double())
        return gradient / ranks

    def fold(node: Any, factor: float) -> None:
        if node is None or node in seen:
            return
        seen.add(node)
        if node.name() == "AddBackward0":  # an auxiliary loss
            for term, _ in node.next_functions:
                fold(term, factor)
        elif (constant := internals.constant_factor(node)) is not None:
            hooks.enter_context(node.register_hook(partial(round_once, factor * constant)))
            fold(node.next_functions[0][0], factor * constant)

    def round_once(factor: float, gradients: Any, _: Any) -> Any:
        """A term that is also used elsewhere has another gradient, which stays."""
        if (found := gradients[0]) is None:
            return None
        folded = (incoming[-1] * factor).to(found.dtype)
        is_same = torch.isclose(found, folded, rtol=2 * torch.finfo(found.dtype).eps, atol=0)
        return folded.where(is_same, found), None

    with contextlib.ExitStack() as hooks, sharding.summing():
        if loss.requires_grad:  # or else autograd will say so
            hooks.enter_context(loss.register_hook(scale))
            fold(loss.grad_fn, 1 / ranks)
        yield
