"""Knowing every rank's number of tokens, without asking the ranks in every block.

They are asked where the tokens are split. A module that needs all tokens may be given something
else, so each one asks too until a pass has shown that it gets its block's tokens. If the block's
code reads tensors' values, it always asks: in any pass a selection may drop some on one rank only,
and the others can't tell. A checkpoint recomputes with the counts of the pass that backward has
reached.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from isoshard.parallel.collectives import lengths_of
from isoshard.runtime import internals, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.transport import Group

TOKENS = -2  # activations are (..., tokens, features)


def recomputing() -> bool:
    """Whether an activation checkpoint is recomputing, which may start at any module."""
    return internals.graph_task() != -1


class Counts(NamedTuple):
    lengths: list[int]
    shape: torch.Size  # this rank's, without the features
    asked: bool = False

    @property
    def any_empty(self) -> bool:
        """If so, all must call `force_recompute`: a recomputation has collectives."""
        return not all(self.lengths)


class Tokens:
    """The tokens of one stack of blocks, which the ranks of `group` split."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.may_be_selected = False  # set if the blocks' own code is seen to read values
        self._current: Counts | None = None  # of the pass that runs, forward or backward
        self._latest: Counts | None = None  # of the last forward pass
        # Modules by name, each with whether the counts were equal. Equal counts prove less: a
        # tensor that every rank has whole may have that length by chance.
        self._trusted: set[tuple[str, bool]] = set()
        self._matched: set[tuple[str, bool]] = set()  # trusted once the pass ends
        self._irregular = False
        self._cut: list[int] = []

    @never_compiled
    def ask(self, part: Tensor) -> Counts:
        lengths = lengths_of(part, self.group, TOKENS)
        if self.group.simulated and lengths[0] in self._cut[:1]:
            lengths = self._cut  # a fake peer would answer with this rank's length
        return Counts(lengths, part.shape[:-1], asked=True)

    @never_compiled
    def begin(self, part: Tensor, lengths: list[int]) -> None:
        """The first block has split the tokens into these lengths."""
        self._cut = lengths
        self._latest = self.ask(part)._replace(asked=False)
        self._resume(self._latest)

    def end(self) -> None:
        """The last block has run, or the pass has failed."""
        if not recomputing():
            self._trusted |= self._matched
            self._current = None

    def of_block(self, part: Tensor) -> Counts:
        return self._current or self.ask(part)

    @never_compiled
    def of_module(self, name: str, part: Tensor, *, is_block: bool = False) -> Counts:
        """The counts of a tensor that a module in a block, or the block itself, was given."""
        in_doubt = self._irregular or (self.may_be_selected and not is_block)
        if (current := self._current) is None or in_doubt:
            return self.ask(part)
        key = name, len(set(current.lengths)) == 1
        if key in self._trusted and part.shape[:-1] == current.shape:
            return current
        counts = self.ask(part)
        if counts.lengths == current.lengths and counts.shape == current.shape:
            self._matched.add(key)
        else:
            self._irregular = True
        return counts

    @never_compiled
    def resume_at(self, output: Any) -> None:
        """When backward reaches `output`, go back to the counts of the pass that has just run."""
        if (counts := self._latest) is not None and not recomputing():
            for tensor in trees.tensors(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: self._resume(counts))

    def _resume(self, counts: Counts) -> None:
        if self._current is None and recomputing():
            internals.after_backward(self._forget)
        self._current = counts

    def _forget(self) -> None:
        self._current = None
