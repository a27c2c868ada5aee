"""How `microbatches` divides a batch between ranks, which decides the scale of every gradient.

Note [Scale]: a gradient of an item counts once, however many ranks compute that item. Any other
gradient is averaged or summed as `shard` was told. A backward pass inside the block belongs to its
items, whichever model it reaches. One after the block belongs to them if its forward pass did.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch.distributed as dist

from isoshard.runtime.device import current_job
from isoshard.runtime.errors import name_ranks
from isoshard.sharding.core.audited import AuditedRound
from isoshard.sharding.core.topology import Topology


class Assignment:
    """The items of one `microbatches` block, dealt in turn to the shares of a mesh."""

    def __init__(self, topology: Topology, items: int, stage: tuple[int, ...] = ()) -> None:
        """In a pipeline, `stage` has the ranks that compute in step with this one."""
        self.shares = len(topology.batch_ranks)
        place = topology.grid.batch_index(dist.get_rank())
        self.first = (place + AuditedRound.current_shift()) % self.shares  # of this rank's items
        self.in_item = False  # the user's loop is between two calls of `next`
        self.stray_passes = 0  # forward passes that began while it was not
        self._topology, self._items, self._stage = topology, items, frozenset(stage)

    def ranks_per_item(self, ranks: tuple[int, ...]) -> int:
        """How many of `ranks` compute each item that they are dealt."""
        if ranks == self._topology.ranks:
            return len(ranks) // self.shares
        if len(counts := set(self._ranks_per_share(ranks).values())) != 1:
            raise ValueError(
                f"A model, or a part of one, is sharded over {name_ranks(ranks)}, which do not "
                "take equal shares of the batch on the mesh of microbatches. Use one mesh, or "
                "slices of one."
            )
        return counts.pop()

    def require_equal_passes(self, ranks: tuple[int, ...]) -> None:
        """A rank without an item waits in one group, so another group's ranks can't do without."""
        if self._stage and not self._stage.issuperset(ranks):
            raise ValueError(
                f"loss_fn runs a model that is sharded over {name_ranks(ranks)}, but a pipeline's "
                "stages are at different micro-batches. Shard that model on the pipeline's mesh."
            )
        uneven = self._items % self.shares and ranks != self._topology.ranks
        if uneven and len(self._ranks_per_share(ranks)) > 1:
            raise ValueError(
                "Models, or parts of one, are sharded over different ranks, so every rank needs as "
                f"many micro-batches as the others. Pass a multiple of {self.shares}, not "
                f"{self._items}, or shard them all on one mesh."
            )

    def _ranks_per_share(self, ranks: tuple[int, ...]) -> Counter[int]:
        grid = self._topology.grid
        return Counter(map(grid.batch_index, ranks) if set(ranks) <= set(grid.ranks) else ())


@dataclass
class OpenAssignment:
    """The assignment of the `microbatches` block that this process is in, if any."""

    assignment: Assignment | None = None

    @staticmethod
    def of_job() -> "OpenAssignment":
        return current_job().once("assignment", OpenAssignment)

    @contextlib.contextmanager
    def holding(self, assignment: Assignment) -> Iterator[None]:
        """Let every model see the assignment, whichever ranks it is sharded over."""
        outer, self.assignment = self.assignment, assignment
        try:
            yield
        finally:
            self.assignment = outer


class Scaling:
    """Which assignment, if any, the gradients of a session's backward pass belong to."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._ranks, self._open = ranks, OpenAssignment.of_job()
        self.origin: Assignment | None = None  # of the last forward pass that built a graph
        self.ranks_per_item: int | None = None  # of the running backward pass; None if no item's

    def begin_forward(self, *, differentiating: bool) -> None:
        if (assignment := self._open.assignment) is not None:
            assignment.stray_passes += not assignment.in_item
        if differentiating:
            self.origin = assignment

    def begin_backward(self, origin: Assignment | None) -> None:
        """`origin` is that of the first output that autograd reached, which was made last."""
        assignment = self._open.assignment
        if assignment is not None and origin is None and not assignment.in_item:
            raise RuntimeError(
                "This loss was computed before `microbatches` and is differentiated inside it, "
                "where the ranks' gradients are added and not averaged. Call backward before the "
                "block or after it."
            )
        self.ranks_per_item = self._count(assignment or origin)

    def reach(self, origin: Assignment | None) -> None:
        """The running backward pass has reached an output of another forward pass."""
        if self._open.assignment is None and self._count(origin) != self.ranks_per_item:
            raise RuntimeError(
                "This loss mixes forward passes from inside `microbatches`, whose gradients are "
                "added over the ranks, with ones from outside, whose gradients are averaged. Clear "
                "the gradients, and call backward on each part by itself, or inside the block."
            )

    def require_equal_passes(self) -> None:
        if (assignment := self._open.assignment) is not None and assignment.in_item:
            assignment.require_equal_passes(self._ranks)

    def _count(self, assignment: Assignment | None) -> int | None:
        return None if assignment is None else assignment.ranks_per_item(self._ranks)
