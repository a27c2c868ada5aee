"""The digest of one micro-batch's gradients on this rank, before they are reduced."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

from torch import Tensor

from isoshard.runtime import internals, marks
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.digests import Digest


class AuditedRound:
    """One run of an audited step's first round. See Note [Audits].

    Each rank computes the item of the rank `shift` places after it. Unless that is 0, the round
    is a repeat, and its gradients are dropped.
    """

    # Not a context variable: autograd has threads of its own, and any sharded model may be reached.
    open: ClassVar["AuditedRound | None"] = None

    def __init__(self, shift: int) -> None:
        self.shift = shift
        self.digest = Digest()
        self.item: int | None = None  # the index of this rank's, if it had one
        self.reached: set[Tensor] = set()  # leaves and sharded parameters whose `.grad` may change
        self.in_first_round = False

    @staticmethod
    def current_shift() -> int:
        return AuditedRound.open.shift if AuditedRound.open else 0

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        AuditedRound.open = self
        try:
            yield
        finally:
            AuditedRound.open = None

    def begin_item(self, index: int) -> None:
        """A pass of the item with this index in the global batch is about to run."""
        if self.item is None:
            self.item = index
        self.in_first_round = index == self.item

    @never_compiled
    def add(self, label: str, gradient: Tensor | None) -> None:
        if self.in_first_round and gradient is not None:
            with internals.unobserved():
                self.digest.add(label, marks.local(gradient))
                self.digest.read()
