"""The forward passes of linear and embedding layers whose weights have been cut."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from isoshard.parallel import activations, audit, collectives, functional, oracle, strips, trial
from isoshard.parallel.anatomy import is_transposed
from isoshard.parallel.linear import ParallelLinear
from isoshard.parallel.regions import Region
from isoshard.parallel.strips import Strips
from isoshard.parallel.weights import own_slice
from isoshard.runtime import internals
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.wrapping import Call
from isoshard.tensor import slices
from isoshard.transport import Group


@dataclass(eq=False)
class Layer:
    """`sections[i][r]` is rank r's share of section i of the features that are cut.

    In a `region`, gradients are partial: see Note [Partial gradients].
    """

    name: str
    style: str
    group: Group
    sections: list[list[int]]
    region: Region | None

    @never_compiled
    def column(self, module: Any, call: Call, /, input: Tensor) -> Tensor:
        region = self._open_region()
        if region is not None and self.style == "colwise":
            region.fan_out(self.name)
        # A region's border sums the input's gradient, once for all its column layers.
        layer = ParallelLinear(self.group.ranks, "column" if region is None else None)
        output = layer(input, matrix(module), own_slice(module.bias))
        return self._after_column(output)

    @never_compiled
    def row(self, module: Any, call: Call, /, input: Tensor) -> Tensor:
        region, lengths = self._open_region(), self.sections[0]
        if input.shape[-1] == sum(lengths):
            take = functional.split if region is None else collectives.own_part
            input = take(input, self.group, -1, lengths)
        reduce = None if region is None else functools.partial(region.fan_in, self.name)
        bias = audit.owned(module.bias)
        return ParallelLinear(self.group.ranks, "row")(input, matrix(module), bias, reduce)

    @never_compiled
    def embedding_columns(self, module: nn.Module, call: Call, /, input: Tensor) -> Tensor:
        return self._gathered(_on_slice(module, call, input))

    @never_compiled
    def embedding_rows(self, module: Any, call: Call, /, input: Tensor) -> Tensor:
        lengths, padding = self.sections[0], module.padding_idx
        start, count = sum(lengths[: self.group.index]), lengths[self.group.index]
        local = input - start
        # Numbers outside the vocabulary stay out of range, so that every rank refuses them.
        elsewhere = ((local < 0) | (local >= count)) & (input >= 0) & (input < sum(lengths))
        here = padding is not None and 0 <= padding - start < count
        module.padding_idx = padding - start if here else None
        try:
            addend = _on_slice(module, call, local.masked_fill(elsewhere, 0))
        finally:
            module.padding_idx = padding
        addend = addend.masked_fill(elsewhere.unsqueeze(-1), 0)
        return functional.all_reduce(addend, self.group, partial=self.region is not None)

    def own_features(self, whole: Tensor) -> Tensor:
        """This rank's part of a column layer's output, or of a row layer's input."""
        return collectives.split_between(self.group.ranks, whole.ndim - 1, self.sections).cut(whole)

    def _open_region(self) -> Region | None:
        """Unconverted, a region's layers take and give whole tensors. See Note [Oracle]."""
        return None if oracle.state.unconverted == "tensor" else self.region

    def _after_column(self, output: Tensor) -> Tensor:
        if self.style == "colwise_gather_output":
            return self._gathered(output)
        if oracle.state.checking != "tensor" or self.region is None:
            return output
        # Ranks' features are made unlike, or a norm over all of them would be nearly right.
        output = trial.nonzero(output) / (1 + self.group.index % 2)
        if oracle.state.unconverted is None:
            return output
        split = collectives.split_between(self.group.ranks, output.ndim - 1, self.sections)
        return slices.join(output, split)

    def _gathered(self, output: Tensor) -> Tensor:
        partial = self.region is not None
        return functional.all_gather(output, self.group, -1, self.sections[0], partial=partial)


@dataclass(eq=False)
class StripLayer(Layer):
    """See Note [Strips]. `lengths[i]` has those of this rank's strips in section i."""

    strips: Strips
    lengths: list[list[int]]

    @never_compiled
    def column(self, module: Any, call: Call, /, input: Tensor) -> Tensor:
        region, input = self._open_region(), activations.plain(input)
        if region is not None and self.style == "colwise":
            region.note_column(self.name)
        copies = region.copies(input) if region else self.strips.copies(input, partial=False)
        lengths = [length for section in self.lengths for length in section]
        output = strips.column(copies, matrix(module), own_slice(module.bias), lengths)
        output = self._after_column(output)
        if self.style == "colwise_gather_output" or region is not self.region:
            return output
        sizes = tuple(map(sum, self.lengths))
        cut = activations.StripCut(self.strips, tuple(self.lengths[0]), partial=region is not None)
        if len(sizes) > 1:
            alike = list(map(cut.lengths, sizes)) == self.lengths
            cut = cut.but(sections=sizes, lost=None if alike else self.name)
        return activations.track(output, cut)

    @never_compiled
    def row(self, module: Any, call: Call, /, input: Tensor) -> Tensor:
        region, group = self._open_region(), self.group
        tracked = isinstance(input, activations.Activation)
        if self.style == "rowwise" and region is not None:
            activations.strip_lengths(input, f"`{self.name}`")
        input = activations.plain(input)
        if not tracked and input.shape[-1] == sum(self.sections[0]):
            input = input if region is None else functional.count_once(input, group)
            input = functional.split(input, group, -1, self.sections[0])
        bias = audit.owned(module.bias)
        total = strips.row(input, matrix(module), bias, self.lengths[0], self.strips)
        if region is None:
            return total
        return region.note_row(self.name, functional.summed_already(total, group))


def _on_slice(module: nn.Module, call: Call, input: Tensor) -> Tensor:
    """The module's own `forward`, with the plain slice swapped in."""
    table = internals.parameter_table(module)
    weight, table["weight"] = table["weight"], own_slice(table["weight"])
    try:
        return call(input)
    finally:
        table["weight"] = weight


def matrix(module: Any) -> Tensor:
    weight = own_slice(module.weight)
    return weight.t() if is_transposed(module) else weight
