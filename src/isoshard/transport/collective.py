"""The backend's own collectives: the path that accelerators take."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.runtime import internals
from isoshard.transport.base import Consumer, Handle, Transport
from isoshard.transport.pool import Pool


class Collective(Transport):
    def gather(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> Handle:
        start, options = self.channel.watch, self._asynchronous
        works = [
            start(internals.all_gather, whole.view(torch.uint8), part.view(torch.uint8), **options)
            for whole, part in zip(wholes, parts, strict=True)
        ]
        return self._handle(works)

    def scatter(
        self, wholes: Sequence[Tensor], consume: Consumer, *, ordered: bool, pool: Pool
    ) -> Handle:
        start, options = self.channel.watch, self._asynchronous
        works, addends = [], []
        for whole in wholes:
            # A reduce-scatter adds in an order of the backend's choosing.
            if ordered:
                received = pool.like(whole, len(whole))
                raw = received.view(torch.uint8), whole.view(torch.uint8)
                works.append(start(dist.all_to_all_single, *raw, **options))
                addends.append(list(received.view(self.size, -1)))
            else:
                received = pool.like(whole, len(whole) // self.size)
                works.append(start(internals.reduce_scatter, received, whole, **options))
                addends.append([received])
        return self._handle(works, lambda: consume(addends))
