"""What a trainer needs for the same bits on any number of ranks: seeds, and a loss's scale."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from isoshard import sharding
from isoshard.runtime import internals


def seed_at(*place: int | str) -> int:
    """The seed of a micro-batch, from the run's seed, the epoch and its index over all ranks."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest(), "big")


@contextlib.contextmanager
def averaging(loss: Tensor, ranks: int) -> Iterator[None]:
    """Average the backward pass of `loss` over `ranks` by scaling the loss, not the gradients.

    Trainers multiply and divide a loss by rank counts and accumulation steps. Those constants are
    folded into one factor, which is rounded once and so is the same on any number of ranks. The
    ranks' gradients are then only added.
    """
    if loss.grad_fn is None:  # autograd will say so
        yield
        return
    node: Any = loss.grad_fn
    factor, output = 1 / ranks, loss.output_nr
    while (constant := internals.constant_factor(node)) is not None:
        factor *= constant
        node, output = node.next_functions[0]
    incoming: list[Tensor] = []  # one, or a gradient scaler's power of two

    def replace(gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        gradient = (incoming.pop().double() * factor).to(gradients[output].dtype)
        return (*gradients[:output], gradient, *gradients[output + 1 :])

    with loss.register_hook(incoming.append), node.register_prehook(replace), sharding.summing():
        yield
