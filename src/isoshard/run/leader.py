"""Work that the first rank does for all."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from isoshard.checkpoint import CheckpointError
from isoshard.transport import Group
from isoshard.transport.group import BUILTIN_ERRORS

T = TypeVar("T")
_HEARTBEAT_SECONDS = 1.0


def on_first_rank(ranks: Group, work: Callable[[], T], *kinds: type[Exception]) -> T:
    """All ranks call this, and get the result or the error, whose type may be one of `kinds`.

    Copying a large model may outlast the job's timeout, so the ranks keep meeting meanwhile.
    """
    finished = threading.Event()

    def meet_until_finished() -> None:
        while ranks.any(ranks.index == 0 and not finished.wait(_HEARTBEAT_SECONDS)):
            pass

    result: Any = None
    with ranks.agreed((*kinds, CheckpointError, *BUILTIN_ERRORS)):
        if ranks.index == 0:
            with ThreadPoolExecutor(1) as pool:
                meetings = pool.submit(meet_until_finished)
                try:
                    result = work()
                finally:
                    finished.set()
                    meetings.result()
        else:
            meet_until_finished()
    return ranks.broadcast(result)
