"""Sends and receives, for CPU ranks on several hosts.

Gloo's reduce-scatter sends as much as an all-reduce, and its all-gather copies through a scratch
buffer. Here each byte crosses once, straight to its place.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from isoshard.transport.base import Consumer, Handle, Transport
from isoshard.transport.pool import Pool

# What to send to each rank, and where to put what it sends.
Swap = tuple[Sequence[Tensor], Sequence[Tensor]]


class PointToPoint(Transport):
    _tag = 0

    def gather(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> Handle:
        swaps = [
            ([part] * self.size, whole.view(self.size, -1).unbind())
            for whole, part in zip(wholes, parts, strict=True)
        ]
        works = self.channel.watch(self._start, swaps)
        for sent, places in swaps:
            places[self.index].copy_(sent[0])
        return self._handle(works)

    def scatter(
        self, wholes: Sequence[Tensor], consume: Consumer, *, ordered: bool, pool: Pool
    ) -> Handle:
        sent = [whole.view(self.size, -1).unbind() for whole in wholes]
        addends = [
            [
                part if peer == self.index else pool.like(part, len(part))
                for peer, part in enumerate(parts)
            ]
            for parts in sent
        ]
        works = self.channel.watch(self._start, list(zip(sent, addends, strict=True)))
        return self._handle(works, lambda: consume(addends))

    def _start(self, swaps: Sequence[Swap]) -> list[Any]:
        # Starting at the next rank spreads the first sends over all receivers.
        peers = [(self.index + step) % self.size for step in range(1, self.size)]
        group, receives, sends = self._group, [], []
        for outgoing, incoming in swaps:
            self._tag = tag = (self._tag + 1) % (1 << 24)
            for peer in peers:
                receives.append(dist.P2POp(dist.irecv, incoming[peer], None, group, tag, peer))
                sends.append(dist.P2POp(dist.isend, outgoing[peer], None, group, tag, peer))
        # Gloo sends once the receiver is ready, and that notice would queue behind our own data.
        return dist.batch_isend_irecv(receives + sends) if swaps else []
