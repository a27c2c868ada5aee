"""Sends and receives, for CPU ranks on several hosts.

Gloo's reduce-scatter sends as much as an all-reduce, and its all-gather copies through a scratch
buffer. Here each byte crosses once, straight to its place.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from isoshard.transport.base import Consumer, Handle, Landing, Transport

# What to send to each rank, and where to put what it sends.
Swap = tuple[Sequence[Tensor], Sequence[Tensor]]


class PointToPoint(Transport):
    def gather(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> Handle:
        swaps = [
            ([part] * self.size, whole.view(self.size, -1).unbind())
            for whole, part in zip(wholes, parts, strict=True)
        ]
        works = self.group.watch(self._start, swaps)
        for sent, places in swaps:
            places[self.index].copy_(sent[0])
        return self._handle(works, parts)

    def scatter(self, wholes: Sequence[Tensor], consume: Consumer, landing: Landing) -> Handle:
        sent = [whole.view(self.size, -1).unbind() for whole in wholes]
        blanks = () if landing.ordered else landing.blanks
        first = int(self.index == 0)  # the lowest rank that sends to this one

        def place(peer: int, number: int) -> Tensor:
            own = sent[number][self.index]
            if peer == self.index:
                return own
            return blanks[number] if blanks and peer == first else landing.pool.like(own, len(own))

        places = [[place(peer, n) for peer in range(self.size)] for n in range(len(sent))]
        works = self.group.watch(self._start, list(zip(sent, places, strict=True)))
        if blanks and self.index == 0:
            places = [[blank, own, *rest] for own, blank, *rest in places]
        return self._handle(works, wholes, lambda: consume(places))

    def _start(self, swaps: Sequence[Swap]) -> list[Any]:
        # Starting at the next rank spreads the first sends over all receivers.
        peers = [(self.index + step) % self.size for step in range(1, self.size)]
        receives, sends = [], []
        for outgoing, incoming in swaps:
            for peer in peers:
                receives.append(self._operation(dist.irecv, incoming[peer], peer))
                sends.append(self._operation(dist.isend, outgoing[peer], peer))
        # Gloo sends once the receiver is ready, and that notice would queue behind our own data.
        return dist.batch_isend_irecv(receives + sends)
