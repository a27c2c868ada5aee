"""Experts' gradients under `context_parallel(slices=n)`.

A rank dispatches each of its strips in a turn of its own, and backward takes those in reverse. An
owner adds one micro-batch's strips in the tree of Note [Strips], as the context ranks do for any
other weight. So the bits are the same with `expert_parallel` and without.
"""

import warnings

from torch import Tensor

from isoshard.parallel.strips import GrowingSum
from isoshard.runtime import marks
from isoshard.runtime.errors import ExactnessWarning
from isoshard.sharding.core.ownership import Ownership
from isoshard.sharding.core.param import ParamState

WHOLE = -1  # in place of a strip, for tokens that all context ranks have


class ExpertStrips:
    def __init__(self, state: ParamState, ownership: Ownership) -> None:
        self._slices = slices = state.attributes.get(marks.CONTEXT_SLICES)
        self._ownership = ownership
        self._peers = slices.ranks if slices else 1
        # Whether one owner sees all of a micro-batch's strips, each as a product of its own.
        exact = ownership.config.settings.exact
        self._is_ordered = bool(slices) and exact and ownership.size % self._peers == 0
        if slices and exact and not self._is_ordered:
            warnings.warn(
                "exact=True: experts' last bits depend on the layout, unless the `size` of "
                f"expert_parallel is a multiple of the {self._peers} context-parallel ranks.",
                ExactnessWarning,
                stacklevel=1,
            )
        self._sums: dict[tuple[int, int], GrowingSum] = {}  # by micro-batch and first expert

    def factor(self, strip: int) -> int:
        """`shard` would take the mean over the context ranks, where this takes their sum."""
        return self._peers if self._is_ordered or strip != WHOLE else 1

    def products(self, strip: int) -> int:
        """How many times `complete` gives gradients for each expert in this turn."""
        if self._is_ordered:
            return self._ownership.size // self._peers if strip <= 0 else 0
        return self._ownership.size if self._ownership.apart else 1

    def complete(
        self, strip: int, source: int, experts: slice, gradients: list[Tensor | None]
    ) -> list[Tensor | None] | None:
        """Take one product's gradients. Returns those of its micro-batch, once they are known."""
        if not (self._slices and self._is_ordered):
            return gradients
        item, peer = divmod(source, self._peers)
        if strip == WHOLE:
            return gradients if peer == 0 else None
        key, each = (item, experts.start), self._slices.count // self._peers
        if peer == 0 and strip == each - 1:
            self._sums[key] = GrowingSum(self._slices.count)
        return self._sums[key].add(peer * each + strip, gradients)
