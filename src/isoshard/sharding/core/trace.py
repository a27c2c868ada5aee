"""What forward passes show of the order of their backward pass. See Note [Steady passes]."""

from isoshard.runtime import internals


class Trace:
    """The modules called since the last backward pass, each with the autograd nodes made before it.

    Autograd runs nodes in the reverse of the order in which they were made. So two backward passes
    that follow one trace, and reach the same parameters, complete their gradients in one order.
    """

    def __init__(self) -> None:
        # As of the last `mark`. None if a module ran twice: the loss decides which calls count.
        self.digest: int | None = None
        self._starts: dict[object, int] = {}
        self._first = 0
        self._repeats = False

    def enter(self, key: object) -> None:
        if not self._starts:
            self._first = internals.next_node_number()
        self._repeats |= key in self._starts
        self._starts[key] = internals.next_node_number() - self._first

    def mark(self) -> int | None:
        """A forward pass ends."""
        nodes = internals.next_node_number() - self._first
        self.digest = None if self._repeats else hash((nodes, *self._starts.items()))
        return self.digest
