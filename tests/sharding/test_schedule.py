"""The agreement protocol on random per-rank programs. Ranks are threads, and nothing is sent."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isoshard.runtime.errors import MismatchError
from isoshard.sharding.core.schedule import PATIENCE, Direction, Scheduler, Transfer, Turn

GATHER = Transfer.GATHER


class Table:
    def __init__(self, size):
        self.barrier, self.values = threading.Barrier(size, timeout=60), [None] * size


class Rank:
    """Everything that one `Scheduler` calls. It logs what a real rank would block on."""

    def __init__(self, index, table):
        self.index, self.table, self.ranks = index, table, tuple(range(len(table.values)))
        self.log, self.in_flight = [], []
        self.scheduler = Scheduler(self, self, self)
        self.uneven = False

    def gather(self, value):
        self.table.values[self.index] = value
        self.table.barrier.wait()
        values = list(self.table.values)
        self.table.barrier.wait()
        return values

    def maximum(self, record):
        self.log.append(("agree", record.nbytes))
        return np.max(self.gather(record), axis=0)

    def start(self, turn):
        self.log.append(turn)
        if turn.transfer is GATHER:
            self.in_flight.append(turn)
        return False

    def discard(self, turn):
        self.in_flight.remove(turn)

    def run(self, direction, turns):
        self.scheduler.open(direction.name, direction, key=0, uneven=self.uneven)
        for turn in turns:
            before = len(self.log)
            self.scheduler.need(turn)
            if turn.transfer is GATHER:
                self.in_flight.remove(turn)
            else:
                assert turn in self.log[before:]
        self.scheduler.close()
        assert not self.in_flight

    def drain(self):
        self.log.append("drain")

    def prefetches(self, turn, direction):
        return (1, 2) if turn.bucket == 3 else ()

    def used(self):
        return []

    leftover = finish = lambda self, _: None
    is_holding = has_changed = lambda self: False


def simulate(size, program):
    table = Table(size)
    ranks = [Rank(index, table) for index in range(size)]

    def guarded(rank):
        try:
            program(rank)
        except BaseException:
            table.barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(guarded, ranks))
    assert all(rank.log == ranks[0].log for rank in ranks)
    return ranks[0].log


turns = st.lists(st.builds(Turn, st.integers(0, 4), st.sampled_from(Transfer)), max_size=6)
passes = st.lists(st.tuples(st.sampled_from(Direction), turns), max_size=4)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(passes, min_size=1, max_size=4))
def test_any_programs_finish_with_the_same_transfers_in_the_same_order(programs):
    def program(rank):
        rank.uneven = True
        for _ in range(2):
            for direction, wanted in programs[rank.index]:
                rank.run(direction, wanted)
            rank.scheduler.meet("the end", uneven=True)

    log = simulate(len(programs), program)
    assert {turn for each in programs for _, wanted in each for turn in wanted} <= set(log)


def last_pass(size, steps):
    def program(rank):
        for wanted in steps:
            rank.log.clear()
            rank.run(Direction.FORWARD, [Turn(bucket, GATHER) for bucket in wanted])

    return simulate(size, program)


@pytest.mark.parametrize("size", [2, 16])
def test_a_repeated_pass_agrees_only_at_its_ends_in_records_of_fixed_size(size):
    gathers = [Turn(bucket, GATHER) for bucket in (0, 1, 2)]
    assert last_pass(size, [[0, 1, 2]] * 2) == [("agree", 56), *gathers, "drain", ("agree", 48)]


def test_a_turn_that_falls_out_of_use_is_forgotten_in_time():
    assert Turn(1, GATHER) in last_pass(2, [[0, 1, 2]] + [[0, 2]] * PATIENCE)
    assert Turn(1, GATHER) not in last_pass(2, [[0, 1, 2]] + [[0, 2]] * (PATIENCE + 1))


def test_a_new_order_is_learnt_in_one_pass():
    assert last_pass(2, [[0, 1, 2], [2, 1, 0], [2, 1, 0]]) == last_pass(2, [[2, 1, 0]] * 2)


def test_different_calls_raise_on_every_rank():
    def program(rank):
        with pytest.raises(MismatchError, match="ranks 0-1 are in save; rank 2 is in FORWARD"):
            rank.run(Direction.FORWARD, []) if rank.index == 2 else rank.scheduler.meet(
                "save", uneven=False
            )

    simulate(3, program)
