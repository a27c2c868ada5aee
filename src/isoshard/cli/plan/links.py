"""The time that a transfer takes, and how much of it crosses the network between hosts."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from isoshard.cli.plan.job import Cluster
from isoshard.layout.spec import Layout

_LATENCY = 10e-6  # seconds for each doubling of a collective's ranks


@dataclass(frozen=True)
class Cost:
    """For one rank."""

    seconds: float = 0
    sent: float = 0  # bytes
    network: float = 0  # those of them that leave the host

    def __add__(self, other: "Cost") -> "Cost":
        """One after the other."""
        seconds = self.seconds + other.seconds
        return Cost(seconds, self.sent + other.sent, self.network + other.network)

    def __or__(self, other: "Cost") -> "Cost":
        """Both at once."""
        seconds = max(self.seconds, other.seconds)
        return Cost(seconds, self.sent + other.sent, self.network + other.network)


class Peers(NamedTuple):
    """`size` ranks, each `stride` from the next."""

    cluster: Cluster
    size: int
    stride: int

    @property
    def local(self) -> int:
        """How many of them share a host."""
        ranks, host = self.cluster.ranks, self.cluster.host_ranks
        if ranks <= host:
            return self.size
        return max(math.gcd(host, self.size * self.stride) // self.stride, 1)

    def ring(self, sent: float, transfers: int = 1) -> Cost:
        """A gather or a reduce-scatter. A ring leaves each host once, so its ranks share that."""
        return self._cost(sent, sent / self.local * (self.local < self.size), transfers)

    def all_to_all(self, sent: float, transfers: int = 1) -> Cost:
        """Each rank sends to every other one itself."""
        return self._cost(sent, sent * (self.size - self.local) / max(self.size - 1, 1), transfers)

    def neighbour(self, sent: float) -> Cost:
        return Peers(self.cluster, 2, 1)._cost(sent, sent * (self.local < self.size), 1)

    def _cost(self, sent: float, network: float, transfers: int) -> Cost:
        if not sent:
            return Cost()
        seconds = max((sent - network) / self.cluster.host_link, network / self.cluster.network)
        return Cost(seconds + transfers * _LATENCY * math.log2(self.size), sent, network)


class Axes:
    """The peers along each axis of a layout. See `AXES` for their order."""

    def __init__(self, cluster: Cluster, layout: Layout) -> None:
        tensor, shards, replicas = layout.tensor, layout.shards, layout.replicas
        self.tensor = Peers(cluster, tensor, 1)
        self.context = Peers(cluster, layout.context, tensor)
        self.shards = Peers(cluster, shards, tensor)
        self.replicas = Peers(cluster, replicas, shards * tensor)
        self.everyone = Peers(cluster, shards * replicas, tensor)  # that reduce together
        self.pipeline = Peers(cluster, layout.pipeline, shards * replicas * tensor)
