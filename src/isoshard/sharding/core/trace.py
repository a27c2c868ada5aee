"""What a forward pass shows of the order of its backward pass. See Note [Steady passes]."""

from isoshard.runtime import internals


class Trace:
    """The units that a forward pass ran, each with the number of autograd nodes made before it.

    Autograd runs nodes in the reverse of the order in which they were made. So two passes with one
    trace, which reach the same parameters, complete their gradients in one order.
    """

    def __init__(self) -> None:
        self._first = internals.nodes_made()
        self._starts: dict[object, int] = {}
        self._repeats = False

    def enter(self, key: object) -> None:
        self._repeats |= key in self._starts
        self._starts[key] = internals.nodes_made() - self._first

    def digest(self) -> int | None:
        """None if a unit ran twice, since only the loss decides which of its calls count."""
        nodes = internals.nodes_made() - self._first
        return None if self._repeats else hash((nodes, *self._starts.items()))
