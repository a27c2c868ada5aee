"""Recording the transfers that the engine starts."""

import contextlib
from unittest import mock

from isoshard.sharding.core.executor import Executor


@contextlib.contextmanager
def turns():
    """The turns taken in the block, such as "gather blocks.1" or "reduce root"."""
    taken, start = [], Executor.start

    def recording(executor, turn):
        bucket = next(
            bucket for bucket in executor._registry.active if bucket.number == turn.bucket
        )
        unit = (
            bucket.states[0].name.rsplit(".", 2)[0] if "blocks" in bucket.states[0].name else "root"
        )
        taken.append(f"{turn.transfer.name.lower()} {unit}")
        return start(executor, turn)

    with mock.patch.object(Executor, "start", recording):
        yield taken


def count(taken, kind):
    return sum(turn.startswith(kind) for turn in taken)
