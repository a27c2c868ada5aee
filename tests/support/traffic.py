"""Recording the transfers that the engine starts."""

import contextlib
from unittest import mock

from isoshard.sharding.crew import Crew


@contextlib.contextmanager
def turns():
    """The turns taken in the block, such as "gather blocks.1" or "reduce root"."""
    taken, start = [], Crew.start

    def recording(crew, turn):
        bucket = next(bucket for bucket in crew.alive if bucket.number == turn.bucket)
        unit = (
            bucket.slots[0].name.rsplit(".", 2)[0] if "blocks" in bucket.slots[0].name else "root"
        )
        taken.append(f"{'gather' if turn.gather else 'reduce'} {unit}")
        return start(crew, turn)

    with mock.patch.object(Crew, "start", recording):
        yield taken


def count(taken, kind):
    return sum(turn.startswith(kind) for turn in taken)
