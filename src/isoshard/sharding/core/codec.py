"""How the weights of FP8 products travel: one byte an element, under one scale for each weight.

The scale comes from the whole weight's largest magnitude, which no layout changes. So the ranks'
bytes join into those that one process would make, and are multiplied as they arrive.
"""

import torch
from torch import Tensor

from isoshard.parallel.products import FORWARD
from isoshard.quant import Float8Tensor
from isoshard.runtime import internals
from isoshard.transport import Transport


class Fp8Codec:
    """One for each engine, so that a single collective finds the scales of all its weights."""

    def __init__(self) -> None:
        self._transports: dict[Tensor, Transport] = {}  # of each shard; they all have the same
        self._maxima: dict[Tensor, Tensor] = {}

    def track(self, shards: dict[Tensor, Transport]) -> None:
        self._transports, self._maxima = shards, {}

    def expire(self) -> None:
        """Assume that the weights have changed. All ranks call this between the same gathers."""
        self._maxima = {}

    def encode(self, shard: Tensor, device: torch.device) -> Float8Tensor:
        """This rank's part of a weight's bytes. The first call after `expire` is collective."""
        if not self._maxima:
            self._maxima = dict(zip(self._transports, self._find_maxima(shard), strict=True))
        return FORWARD(shard.to(device, non_blocking=True), amax=self._maxima[shard])

    def _find_maxima(self, shard: Tensor) -> tuple[Tensor, ...]:
        transport = self._transports[shard]
        mine = torch.stack(internals.norm_of_each(list(self._transports), torch.inf))
        mine = mine.to(transport.device, torch.float32)
        everyones = mine.new_empty(transport.size, len(mine))
        transport.gather([everyones.view(-1)], [mine]).wait()
        return everyones.amax(0).unbind()
