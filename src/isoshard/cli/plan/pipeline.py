"""A trace, divided between the ranks of a pipeline. With one rank, it is one stage."""

import functools
from dataclasses import dataclass

from isoshard.cli.plan.spans import Span
from isoshard.cli.plan.trace import ModelTrace, WeightInfo
from isoshard.layout import timetable
from isoshard.parallel.pipeline import stages


@dataclass(frozen=True, eq=False)
class StagePlan:
    stages: list[list[Span]]
    holders: tuple[int, ...]  # each stage's rank
    costs: tuple[int, ...]  # by which the real timetable is ordered
    weights: list[list[WeightInfo]]  # each rank's

    @property
    def is_ring(self) -> bool:
        """See Note [Tied ends]."""
        return len(self.stages) > 1 and not any(span.block for span in self.stages[-1])

    @property
    def handed(self) -> int:
        """The bytes that a stage's first block is given, and of their gradients."""
        return self.stages[1][0].handed if len(self.stages) > 1 else 0

    @property
    def sent(self) -> int:
        """The bytes of a forward message, which has the embedding's output too."""
        return 2 * self.handed

    def sampled(self, rounds: int) -> int:
        """How many rounds fill the pipeline and show its steady state. More only repeat that."""
        return min(rounds, len(self.stages) + 2)

    def actions(self, rounds: int) -> list[timetable.Action]:
        """All ranks' passes, in an order that they could run in."""
        return _actions(self.holders, self.costs, rounds)


@functools.cache
def _actions(
    holders: tuple[int, ...], costs: tuple[int, ...], rounds: int
) -> list[timetable.Action]:
    return [action for _, action in timetable.simulate(holders, costs, rounds, training=True)]


def divide(trace: ModelTrace, ranks: int, *, interleave: bool = False) -> StagePlan:
    """Raises ValueError for a model that `pipeline_parallel` or its first step would refuse."""
    if ranks == 1:
        return StagePlan([trace.spans], (0,), (1,), [trace.weights])
    found = stages.divide(trace.model, ranks, "interleaved" if interleave else "1f1b", None)
    names = [span.block for span in trace.spans if span.block in found.blocks]
    if names != list(found.blocks):
        raise ValueError("A pipeline needs blocks that run once each, and in order.")
    first = next(i for i, span in enumerate(trace.spans) if span.block == names[0])
    before, after = trace.spans[:first], trace.spans[first + len(names) :]
    blocks = trace.spans[first : first + len(names)]
    if any(span.block for span in before + after):
        raise ValueError("A pipeline divides one list of blocks, and this model runs several.")
    parts = [[s for s in blocks if found.blocks[s.block] == n] for n in range(len(found.holders))]
    parts[0][:0] = before
    parts[-1] += after
    weights = [[w for w in trace.weights if found.params[w.name] == rank] for rank in range(ranks)]
    return StagePlan(parts, found.holders, found.costs, weights)
