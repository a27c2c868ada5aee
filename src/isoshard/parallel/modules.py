"""Collectives as modules. Lengths that the ranks don't divide are shared out evenly."""

from torch import Tensor, nn

from isoshard.parallel import moves
from isoshard.parallel.peers import GroupArgument, Peers, divide
from isoshard.parallel.slices import checked_dim


class _Collective(nn.Module):
    def __init__(self, process_group: GroupArgument = None) -> None:
        super().__init__()
        self._peers = Peers.of(process_group)

    def extra_repr(self) -> str:
        return f"ranks={list(self._peers.ranks)}"


class _AlongDim(_Collective):
    def __init__(self, process_group: GroupArgument = None, *, dim: int = 0) -> None:
        super().__init__(process_group)
        self.dim = dim

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dim={self.dim}"

    def _shares(self, whole: Tensor) -> list[int]:
        return divide(whole.size(checked_dim(whole, self.dim)), self._peers.size)


class AllReduce(_Collective):
    """Sums over the ranks. Backward passes the gradient on."""

    def forward(self, input: Tensor) -> Tensor:
        return moves.all_reduce(input, self._peers)


class Copy(_Collective):
    """Passes its input on. Backward sums over the ranks."""

    def forward(self, input: Tensor) -> Tensor:
        return moves.copy(input, self._peers)


class AllGather(_AlongDim):
    """Joins the ranks' inputs along `dim`. Backward is a reduce-scatter."""

    def forward(self, input: Tensor) -> Tensor:
        lengths = moves.lengths_of(input, self._peers, checked_dim(input, self.dim))
        return moves.all_gather(input, self._peers, self.dim, lengths, partial=True)


class ReduceScatter(_AlongDim):
    """Sums over the ranks, and keeps this rank's part along `dim`. Backward is an all-gather."""

    def forward(self, input: Tensor) -> Tensor:
        return moves.reduce_scatter(input, self._peers, self.dim, self._shares(input))


class Split(_AlongDim):
    """Keeps this rank's part along `dim`. Backward is an all-gather."""

    def forward(self, input: Tensor) -> Tensor:
        return moves.split(input, self._peers, self.dim, self._shares(input))
