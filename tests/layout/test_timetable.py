"""Pipeline schedules, as pure functions."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isoshard.layout.timetable import Action, Do, balance, simulate, steps_of


def test_blocks_are_balanced_by_cost():
    assert balance([1] * 8, 2) == [4, 4]
    assert balance([1] * 8, 2, last=4) == [6, 2]
    assert balance([9, 1, 1, 1, 1, 5], 3) == [1, 4, 1]


@pytest.mark.parametrize(
    ("ranks", "chunks", "rounds"), [(2, 1, 8), (4, 1, 8), (2, 2, 8), (4, 2, 16)]
)
def test_the_bubble_is_the_ideal_one(ranks, chunks, rounds):
    holders = list(range(ranks)) * chunks
    end, _ = simulate(holders, [1] * len(holders), rounds, training=True)[-1]
    assert 1 <= end / (3 * (rounds * chunks + ranks - 1)) < (1.001, 1.03)[chunks - 1]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(2, 4), st.integers(1, 3), st.booleans(), st.integers(1, 7), st.data())
def test_no_deadlock_even_if_sends_block(ranks, chunks, ring, rounds, data):
    holders = (*range(ranks),) * chunks + (0,) * ring
    costs = tuple(data.draw(st.integers(0, 9)) for _ in holders)
    training = data.draw(st.booleans())
    programs = [list(steps_of(r, holders, costs, rounds, training=training)) for r in range(ranks)]
    done = []
    while any(programs):
        before = sum(map(len, programs))
        for program in filter(None, programs):
            do, action, peer = program[0]
            if do is Do.COMPUTE:
                done.append(program.pop(0).action)
            elif do is Do.SEND and programs[peer][0][:2] == (Do.RECEIVE, action):
                del program[0], programs[peer][0]
        assert sum(map(len, programs)) < before
    for stage, backward in itertools.product(range(len(holders)), {False, training}):
        mine = [each for each in done if (each.stage, each.backward) == (stage, backward)]
        assert mine == [Action(stage, number, backward) for number in range(rounds)]
