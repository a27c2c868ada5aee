"""Where a pipeline is cut, and what each rank does when. Pure functions: no torch, no processes.

Note [One order of transfers]: NCCL needs all ranks to launch transfers in one order. So a step is
simulated first, transfers are numbered as their tensors become ready, and each rank keeps to the
numbers. A receive that is launched early waits only for what should be ready by then anyway.
"""

import functools
import itertools
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple


class Action(NamedTuple):
    """One stage's forward or backward pass of one round."""

    stage: int
    round: int
    backward: bool

    def following(self, stages: int, *, training: bool) -> "Action | None":
        """The action that takes this one's result."""
        if self.backward:
            return self._replace(stage=self.stage - 1) if self.stage else None
        if self.stage + 1 < stages:
            return self._replace(stage=self.stage + 1)
        return self._replace(backward=True) if training else None


class Do(Enum):
    COMPUTE = auto()
    SEND = auto()  # the action's input
    RECEIVE = auto()


class Step(NamedTuple):
    do: Do
    action: Action
    peer: int  # on the pipeline axis


def balance(costs: Sequence[int], stages: int, *, first: int = 0, last: int = 0) -> list[int]:
    """How many blocks each stage gets. `first` and `last` are those stages' other costs."""
    totals = [0, *itertools.accumulate(costs)]
    totals[0], totals[-1] = -first, totals[-1] + last
    # For each number of blocks dealt so far: the least sum of squared loads, and its counts.
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}
    for stage in range(stages):
        best = {
            stop: min(
                (squares + (totals[stop] - totals[start]) ** 2, [*counts, stop - start])
                for start, (squares, counts) in best.items()
                if start < stop
            )
            for stop in range(stage + 1, len(costs) - stages + stage + 2)
        }
    return best[len(costs)][1]


def simulate(
    holders: Sequence[int], costs: Sequence[int], rounds: int, *, training: bool
) -> list[tuple[int, Action]]:
    """Each action with the time at which it ends, in that order. Backward costs twice forward.

    A stage holds no more rounds than there are stages from it on, which gives 1F1B. A rank with
    several stages takes the forward pass that is nearest the start, to keep the later ranks fed.
    """
    stages = len(holders)
    # For each stage and direction, the inputs that wait for it and when they were ready.
    queues: dict[tuple[int, bool], deque[tuple[int, Action]]] = {
        key: deque() for key in itertools.product(range(stages), (False, True))
    }
    queues[0, False].extend((0, Action(0, number, False)) for number in range(rounds))
    free, held, done = dict.fromkeys(holders, 0), [0] * stages, []
    while candidates := [
        (max(queue[0][0], free[holders[stage]]), _priority(queue[0][1], len(free)), queue)
        for (stage, backward), queue in queues.items()
        if queue and (backward or held[stage] < stages - stage)
    ]:
        start, _, queue = min(candidates, key=lambda each: each[:2])
        _, action = queue.popleft()
        end = start + max(costs[action.stage], 1) * (1 + action.backward)
        free[holders[action.stage]] = end
        held[action.stage] += training * (-1 if action.backward else 1)
        done.append((end, action))
        if following := action.following(stages, training=training):
            queues[following.stage, following.backward].append((end, following))
    return sorted(done)


def _priority(action: Action, ranks: int) -> tuple[int, ...]:
    """Forward passes first, as far as they are allowed, and rounds in groups of one a rank."""
    place = -action.stage if action.backward else action.stage
    return action.backward, action.round // ranks, place


@functools.lru_cache(maxsize=64)
def steps_of(
    rank: int, holders: tuple[int, ...], costs: tuple[int, ...], rounds: int, *, training: bool
) -> tuple[Step, ...]:
    """The program of one rank on the pipeline axis. See Note [One order of transfers]."""
    steps: list[Step] = []
    arriving: deque[Step] = deque()  # in the order of the transfers
    for _, action in simulate(holders, costs, rounds, training=training):
        holder = holders[action.stage]
        following = action.following(len(holders), training=training)
        receiver = holder if following is None else holders[following.stage]
        if holder == rank:
            while any(step.action == action for step in arriving):
                steps.append(arriving.popleft())
            steps.append(Step(Do.COMPUTE, action, rank))
            if following is not None and receiver != rank:
                steps += [*arriving, Step(Do.SEND, following, receiver)]
                arriving.clear()
        elif following is not None and receiver == rank:
            arriving.append(Step(Do.RECEIVE, following, holder))
    return tuple(steps)
