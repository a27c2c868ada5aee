"""The forward passes of linear and embedding layers whose weights have been cut."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from isoshard.parallel import moves
from isoshard.parallel.anatomy import is_transposed
from isoshard.parallel.peers import Peers
from isoshard.parallel.regions import Region
from isoshard.runtime.wrapping import Call


@dataclass(eq=False)
class Layer:
    """`sections[i][r]` is rank r's share of section i of the features that are cut.

    In a `region`, gradients are partial: see Note [Partial gradients].
    """

    name: str
    style: str
    peers: Peers
    sections: list[list[int]]
    region: Region | None

    def column(self, module: Any, call: Call, /, input: Tensor) -> Tensor:
        if self.region is None:
            input = moves.copy(input, self.peers)
        elif self.style == "colwise":
            self.region.fan_out(self.name)
        output = _linear(module, input, module.bias)
        return self._gathered(output) if self.style == "colwise_gather_output" else output

    def row(self, module: Any, call: Call, /, input: Tensor) -> Tensor:
        peers, lengths = self.peers, self.sections[0]
        if input.shape[-1] == sum(lengths):
            if self.region is None:
                input = moves.split(input, peers, -1, lengths)
            else:
                input = peers.own(input, -1, lengths)
        bias = module.bias
        if bias is not None and peers.index:
            bias = bias - bias.detach()  # added once, yet with its whole gradient on every rank
        addend = _linear(module, input, bias)
        if self.region is None:
            return moves.all_reduce(addend, peers)
        return self.region.fan_in(self.name, addend)

    def embedding_columns(self, module: nn.Module, call: Call, /, input: Tensor) -> Tensor:
        return self._gathered(call(input))

    def embedding_rows(self, module: Any, call: Call, /, input: Tensor) -> Tensor:
        lengths, padding = self.sections[0], module.padding_idx
        start, count = sum(lengths[: self.peers.index]), lengths[self.peers.index]
        local = input - start
        # Numbers outside the vocabulary stay out of range, so that every rank refuses them.
        elsewhere = ((local < 0) | (local >= count)) & (input >= 0) & (input < sum(lengths))
        here = padding is not None and 0 <= padding - start < count
        module.padding_idx = padding - start if here else None
        try:
            addend = call(local.masked_fill(elsewhere, 0)).masked_fill(elsewhere.unsqueeze(-1), 0)
        finally:
            module.padding_idx = padding
        return moves.all_reduce(addend, self.peers, partial=self.region is not None)

    def _gathered(self, output: Tensor) -> Tensor:
        partial = self.region is not None
        return moves.all_gather(output, self.peers, -1, self.sections[0], partial=partial)


def _linear(module: Any, input: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(input, module.weight.t() if is_transposed(module) else module.weight, bias)
