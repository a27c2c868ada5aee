"""Finding out who is to blame when communication fails.

A backend says only that a connection closed or a wait timed out, and often of a rank that is a
victim too. So each rank keeps a thread that answers a roll call in the job's store with what the
rank is doing. Ranks that don't answer are gone; ranks that answer and aren't waiting are stuck.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist

from isoshard.runtime import internals
from isoshard.runtime.errors import name_ranks
from isoshard.runtime.job import Job

POLL_SECONDS = 0.5
ANSWER_SECONDS = 4.0
_WAITING = "waiting"


class RollCall:
    def __init__(self, job: Job, ranks: tuple[int, ...], name: str) -> None:
        self.waiting = 0  # how many calls of this rank are waiting for peers
        self.failure: str | None = None
        self._job = job
        self.ranks = ranks
        self._rank = dist.get_rank()
        self._store = dist.PrefixStore(f"isoshard/{name}", internals.default_store())
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="isoshard-rollcall", daemon=True)
        self._thread.start()

    def verdict(self, lost: int | None, silent: Sequence[int], cause: str) -> str:
        """Say who is at fault, in the same words on every rank that can reach the store.

        `lost` is a rank whose process is known to have ended; `silent` are those awaited.
        """
        found: list[str] = []

        def ask() -> None:
            with contextlib.suppress(RuntimeError):
                if not self._store.check(["verdict"]):
                    words = _gone([lost]) if lost is not None else self._call(cause)
                    self._store.compare_set("verdict", "", words)
                found.append(self._store.get("verdict").decode())

        # Over a cut link, a call to the store blocks for as long as TCP keeps trying.
        asker = threading.Thread(target=ask, daemon=True)
        asker.start()
        asker.join(ANSWER_SECONDS + 2)
        if found:
            return found[0]
        if lost is not None:
            return _gone([lost])
        return (
            f"Lost contact with {'one of ' * (len(silent) > 1)}{name_ranks(silent)}, and with the "
            f"host of the job's store, usually that of rank 0 ({cause}). That host is down, or "
            "the network is cut. Restart the job from its last checkpoint."
        )

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=1)

    def _call(self, cause: str) -> str:
        self._store.set(f"answer/{self._rank}", _WAITING)
        self._store.set("call", "")
        deadline = time.monotonic() + ANSWER_SECONDS
        keys = {rank: f"answer/{rank}" for rank in self.ranks}
        while not self._store.check(list(keys.values())) and time.monotonic() < deadline:
            if self._store.check(["verdict"]):
                break
            time.sleep(0.05)
        if absent := [rank for rank, key in keys.items() if not self._store.check([key])]:
            return _gone(absent)
        places = defaultdict(list)
        for rank, key in keys.items():
            if (place := self._store.get(key).decode()) != _WAITING:
                places[place].append(rank)
        if not places:
            return (
                f"Communication between {name_ranks(self.ranks)} failed although all are alive "
                f"and waiting ({cause}). Check the network, and that all make the same calls."
            )
        stuck = "; ".join(f"{name_ranks(ranks)} is at {place}" for place, ranks in places.items())
        return (
            f"Waited up to {self._job.timeout.total_seconds():g} s for a stuck peer: {stuck}. All "
            "ranks must make the same collective calls in the same order. If it is only slow, "
            "raise isoshard.init(timeout=...)."
        )

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store has gone
            while not self._closed.wait(POLL_SECONDS) and dist.group.WORLD is self._job.world:
                if self._store.check(["call"]):
                    answer = _WAITING if self.waiting else _whereabouts()
                    self._store.compare_set(f"answer/{self._rank}", "", answer)
                    return


def _gone(ranks: Sequence[int]) -> str:
    return (
        f"Lost {name_ranks(ranks)}: it has exited, was killed or stopped, or is cut off. Look at "
        "its output for the cause, and restart the job from its last checkpoint."
    )


def _whereabouts() -> str:
    """The main thread's innermost line outside torch, and the torch function that it called."""
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    inside = os.path.dirname(torch.__file__) + os.sep
    frame = next((f for f in reversed(frames) if not f.filename.startswith(inside)), frames[-1])
    called = "" if frame is frames[-1] else f", inside {frames[-1].name}()"
    return f"{frame.filename}:{frame.lineno} in {frame.name}(){called}"
