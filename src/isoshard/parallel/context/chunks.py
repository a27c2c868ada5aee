"""Which tokens a rank holds, and moving between its parts and the whole tensor.

A sequence is cut into 2n chunks. Strip i is the ith chunk from the start and the ith from the end,
so under a causal mask all strips have equal work. A rank has one *part* of a tensor for each of its
strips. By default n is the rank count. With `slices=n`, see Note [Strips].

A whole tensor has its complete gradient on every rank. By default a part has its gradient times the
rank count, so the mean that `shard` takes of a weight's gradients is their true sum.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from isoshard.parallel import functional, oracle, strips
from isoshard.parallel.collectives import divide
from isoshard.parallel.randomness import ForkedRng
from isoshard.parallel.strips import Strips
from isoshard.parallel.weights import own_slice
from isoshard.runtime import internals, marks
from isoshard.tensor import ShardedTensor, rows

Function = Callable[..., Any]


@dataclass(frozen=True)
class Chunks:
    """The cut of one dimension, which holds `sequences` sequences, one after another."""

    strips: Strips
    exact: bool
    lengths: tuple[int, ...] = ()
    sequences: int = 1

    def of(self, length: int) -> "Chunks | None":
        """None for a sequence so short that a chunk would be empty."""
        lengths = divide(length, 2 * self.strips.count)
        return replace(self, lengths=tuple(lengths)) if all(lengths) else None

    def between(self, start: int, stop: int) -> "Chunks":
        """Those of a run of the tokens. If one is empty, the tensor can only be gathered."""
        edges = [min(max(edge, start), stop) for edge in self._edges]
        return replace(self, lengths=tuple(b - a for a, b in itertools.pairwise(edges)))

    @property
    def size(self) -> int:
        return self.sequences * sum(self.lengths)

    @property
    def factor(self) -> int:
        """A part's gradient is this multiple of the true one."""
        return 1 if self.exact else self.strips.group.size

    def spans(self, strip: int) -> tuple[marks.Span, ...]:
        edges = self._edges
        return (edges[strip], edges[strip + 1]), (edges[-strip - 2], edges[-strip - 1])

    def held_in(self, strip: int) -> int:
        """How many tokens of each sequence a strip has."""
        return self.lengths[strip] + self.lengths[-strip - 1]

    def drawing(self, function: Function) -> Function:
        """`function`, to be called for each part in turn, with its strip's own random numbers."""
        mine, fork = list(self.strips.mine), ForkedRng(self.strips.group)

        def draw(*args: Any, **kwargs: Any) -> Any:
            fork.reseed(mine.pop(0))
            result = function(*args, **kwargs)
            if not mine:
                fork.end()
            return result

        return draw

    def using(self, modules: Iterable[nn.Module], function: Function) -> Function:
        """`function`, to be called for each part in turn, with its `copies` of their parameters."""
        tables = map(internals.parameter_table, modules)
        sites = [(table, key, table[key]) for table in tables for key in table]
        sites = [site for site in sites if site[2] is not None]
        copies = [list(self.copies(param)) for _, _, param in sites]

        def use(*args: Any, **kwargs: Any) -> Any:
            try:
                for (table, key, _), left in zip(sites, copies, strict=True):
                    table[key] = left.pop(0)
                return function(*args, **kwargs)
            finally:
                for table, key, param in sites:
                    table[key] = param

        return use

    def total(self, terms: Sequence[Tensor]) -> Tensor:
        """The sum of a number from each part of each rank."""
        group, own = (
            self.strips.group,
            functional.scale_gradient(torch.stack([*terms]), self.factor),
        )
        return functional.all_gather(own, group, 0, [len(own)] * group.size, partial=False).sum()

    def take(self, whole: Tensor, dim: int, strip: int) -> Tensor:
        """A strip's tokens. Backward pads with zeros, so `whole` should come from `copies`."""
        chunks = whole.unflatten(dim, (self.sequences, -1)).split(self.lengths, dim + 1)
        return torch.cat([chunks[strip], chunks[-strip - 1]], dim + 1).flatten(dim, dim + 1)

    def split(self, whole: Tensor, dim: int) -> list[Tensor]:
        pairs = zip(self.copies(whole), self.strips.mine, strict=True)
        return [self.take(copy, dim, strip) for copy, strip in pairs]

    def copies(self, whole: Tensor) -> Sequence[Tensor]:
        """A whole tensor for each part to use. Backward adds up all strips' gradients."""
        is_averaged = not self.exact and vars(whole).get(marks.MANAGED)
        if is_averaged or not (whole.requires_grad and torch.is_grad_enabled()):
            return [whole] * len(self.strips.mine)
        if (cut := marks.cut_of(whole)) and isinstance(whole, DTensor):
            mine = own_slice(whole)
            spec = rows.unsharded_spec(mine, cut.split, "a weight", cut.user)
            return [rows.wrap(copy, spec, ShardedTensor) for copy in self.copies(mine)]
        whole = functional.scale_gradient(whole.view_as(whole), 1 / self.factor)
        return self.strips.copies(whole, partial=False)

    def gather(self, parts: Sequence[Tensor], dim: int, *, partial: bool = False) -> Tensor:
        """The whole tensor. Its gradient is `partial` if each rank uses it for its own tokens."""
        # Dimensions keep their order in memory, so a view that one process can take works here too.
        strides = parts[0].stride()
        order = sorted(range(parts[0].ndim), key=lambda each: -strides[each])
        dim, count = order.index(dim) + 1, self.strips.count
        parts = [part.permute(order).unflatten(dim - 1, (self.sequences, -1)) for part in parts]
        dealt = [chunk for strip in range(count) for chunk in (strip, 2 * count - 1 - strip)]
        lengths = [self.lengths[chunk] for chunk in dealt]
        held = list(map(sum, self.strips.by_rank(list(map(self.held_in, range(count))))))
        joined = functional.scale_gradient(strips.join(parts, dim), 1 if partial else self.factor)
        group = self.strips.group
        if oracle.state.checking:  # Each rank checks when it is due, so others' tokens are zeros.
            before, after = sum(held[: group.index]), sum(held[group.index + 1 :])
            joined = F.pad(joined, [0, 0] * (joined.ndim - 1 - dim) + [before, after])
        elif group.size > 1:
            joined = functional.all_gather(joined, group, dim, held, partial=partial)
        chunks = dict(zip(dealt, joined.split(lengths, dim), strict=True))
        whole = torch.cat([chunks[index] for index in range(2 * count)], dim).flatten(dim - 1, dim)
        return whole.permute([order.index(each) for each in range(len(order))])

    @property
    def _edges(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths)]
