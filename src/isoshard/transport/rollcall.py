"""Finding out who is to blame when communication fails.

A backend says only that a connection closed or a wait timed out, and often of a rank that is a
victim too. So the first rank to notice calls the roll in the job's store, and a thread on each
rank answers with what that rank is doing. Ranks that don't answer are gone; ranks that answer and
aren't waiting are stuck. Until then the thread sleeps on a key, and puts no load on the store.

Note [Dismissal]: unless the store is a launcher's, it ends with rank 0, and torch then logs a C++
stack for each thread that waits on it and each later call. So before rank 0 exits, it calls the
roll with an empty verdict, which tells the others to stop using the store.
"""

import contextlib
import json
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from isoshard.runtime import stores
from isoshard.runtime.errors import name_ranks
from isoshard.runtime.job import Job

ANSWER_SECONDS = 4.0
# A store's wait needs a limit, in milliseconds that fit an int32.
_LONG = timedelta(days=20)

# Whether a rank is waiting for its peers, and the line that it is at.
Answer = tuple[bool, str]


class RollCall:
    def __init__(
        self,
        job: Job,
        store: Any,  # a `dist.Store`, whose stubs lack half of its methods
        ranks: tuple[int, ...],
        rank: int,
        answer: Callable[[], Answer],
        on_verdict: Callable[[str], None],
    ) -> None:
        self.ranks = ranks
        self.dismissal: str | None = None  # rank 0's farewell, once it has taken the store with it
        self._job = job
        self._store = store
        self._rank = rank
        self._answer = answer
        self._on_verdict = on_verdict
        self._verdict: str | None = None
        self._heard = threading.Event()
        self._closed = threading.Event()
        self._left = False
        # See Note [Dismissal].
        agent = sys.modules["torch.distributed.rendezvous"]._torchelastic_use_agent_store()
        self._serves_store = rank == 0 and not (agent or stores.is_file(store))
        self._finished: dict[int, bool | None] = {}
        # A waiting thread keeps its connection to the store to itself.
        self._thread = threading.Thread(
            target=self._listen, args=[store.clone()], name="isoshard-rollcall", daemon=True
        )
        self._thread.start()

    def verdict(self, lost: int | None, cause: str) -> str | None:
        """Who is at fault, in the same words on every rank. None if the store is out of reach.

        `lost` is a rank whose process is known to have ended.
        """

        def ask() -> None:
            if self._store.add("callers", 1) == 1:
                if lost is not None:
                    self._store.set("verdict", gone([lost], self._farewell(lost)))
                self._ring(self.ranks)
                if lost is None:
                    self._store.set("verdict", self._judge(cause))
            self._heard.wait(ANSWER_SECONDS + 2)

        if self.dismissal is None:
            _bounded(ask, ANSWER_SECONDS + 2)
        return self._verdict

    def leave(self, farewell: str = "") -> None:
        """Say that this rank is about to exit: with an error, or with "" because it is done."""
        if not self._left and self.dismissal is None:
            self._left = True
            _bounded(lambda: self._store.set(f"farewell/{self._rank}", farewell), 1)

    def has_finished(self, rank: int) -> bool | None:
        """Whether a rank that has exited did so because it was done. None if the store has gone."""
        if self.dismissal is not None:
            return False if rank == 0 and self.dismissal else self._finished.get(rank)
        if rank not in self._finished:
            self._finished[rank] = None
            _bounded(lambda: self._finished.update({rank: self._farewell(rank) == ""}), 3)
        return self._finished[rank]

    def close(self) -> None:
        def wake() -> None:
            self._ring([self._rank])
            self._thread.join()
            if self.dismissal is not None:
                return
            self.leave()
            self._store.add("departures", 1)
            if self._serves_store:
                self._dismiss()

        self._closed.set()
        if self._thread.is_alive():
            _bounded(wake, 2)

    def _ring(self, ranks: Sequence[int]) -> None:
        self._store.multi_set([f"bell/{rank}" for rank in ranks], ["1"] * len(ranks))

    def _dismiss(self) -> None:
        """See Note [Dismissal]."""
        if self._store.add("callers", 1) == 1:
            self._store.set("verdict", "")
            self._ring(self.ranks)
        deadline = time.monotonic() + 1
        while self._store.add("departures", 0) < len(self.ranks) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _farewell(self, rank: int) -> str | None:
        key = f"farewell/{rank}"
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _judge(self, cause: str) -> str:
        deadline = time.monotonic() + ANSWER_SECONDS
        answers: list[Any] = []
        self._store.append("answers", "")
        while len(answers) < len(self.ranks) and time.monotonic() < deadline:
            time.sleep(0.1)
            answers = [json.loads(line) for line in self._store.get("answers").splitlines()]
        if absent := sorted(set(self.ranks) - {rank for rank, _, _ in answers}):
            return gone(absent, self._farewell(absent[0]) if len(absent) == 1 else None)
        stuck = [answer for answer in answers if not answer[1]]
        places = defaultdict(list)
        for rank, _, place in sorted(stuck or answers):
            places[place].append(rank)
        where = "; ".join(f"{name_ranks(places[each])} is at {each}" for each in list(places)[:8])
        if not stuck:
            return (
                f"Communication between {name_ranks(self.ranks)} failed although all are alive "
                f"and waiting ({cause}): {where}. Check the network, and that all make the same "
                "calls."
            )
        return (
            f"Waited up to {self._job.timeout.total_seconds():g} s for a stuck peer: {where}. All "
            "ranks must make the same collective calls in the same order. If it is only slow, "
            "raise isoshard.init(timeout=...)."
        )

    def _await_bell(self, store: Any) -> None:
        bell = [f"bell/{self._rank}"]
        if stores.is_file(store):  # its own wait would poll a hundred times a second
            while not (store.check(bell) or self._closed.wait(0.1)):
                pass
            return
        while True:
            with contextlib.suppress(dist.DistStoreError):
                store.wait(bell, _LONG)
                return

    def _listen(self, store: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the store has gone
            self._await_bell(store)
            if self._closed.is_set():
                return
            if not store.check(["verdict"]):
                store.append("answers", json.dumps([self._rank, *self._answer()]) + "\n")
                store.wait(["verdict"], timedelta(seconds=2 * ANSWER_SECONDS))
            if verdict := store.get("verdict").decode():
                self._verdict = verdict
                self._on_verdict(verdict)
            else:
                self.dismissal = store.get("farewell/0").decode()
                store.add("departures", 1)
        self._heard.set()


def gone(ranks: Sequence[int], farewell: str | None = None) -> str:
    fate = farewell or "has exited, was killed or stopped, or is cut off"
    return (
        f"Lost {name_ranks(ranks)}: it {fate}. Look at its output for the cause, and restart the "
        "job from its last checkpoint."
    )


def cut_off(silent: Sequence[int], cause: str) -> str:
    who = f"one of {name_ranks(silent)}" if len(silent) > 1 else name_ranks(silent)
    return (
        f"Lost contact with {who}, and with the "
        f"host of the job's store, usually that of rank 0 ({cause}). That host is down, or "
        "the network is cut. Restart the job from its last checkpoint."
    )


def _bounded(call: Callable[[], object], seconds: float) -> None:
    """Use the store for at most `seconds`. Over a cut link, a call blocks while TCP retries."""

    def attempt() -> None:
        with contextlib.suppress(RuntimeError):
            call()

    thread = threading.Thread(target=attempt, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread in an exit handler
        attempt()
    else:
        thread.join(seconds)
