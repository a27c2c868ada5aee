"""A `microbatches` or `uneven` block, in which ranks may run different numbers of passes."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch

from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import MismatchError, PeerError
from isoshard.sharding.core.bucket import Bucket
from isoshard.sharding.core.session import Model, Session


class Block:
    """Ranks meet at the end of each round, and take the turns of each other's passes until then."""

    @never_compiled
    def __init__(
        self,
        name: str,
        sessions: Mapping[Session, int | None],
        rounds: int,
        models: Iterable[Model] = (),
    ) -> None:
        """`sessions` has, for `microbatches`, how many of each one's ranks compute an item.

        `models` are those that every round trains. See Note [Cast once].
        """
        self._name = name
        self._sessions = sessions
        self._left = rounds
        self._casting: list[Bucket] = []
        if rounds > 1 and torch.is_grad_enabled():
            self._casting = [bucket for model in models for bucket in model.buckets]
        self.peer_failed = False
        for session in sessions:
            session.meet(f"the start of {name}")
            session.flush()  # earlier gradients are scaled by the rule outside the block

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        for session in self._sessions:
            session.enter_block(self._name)
        for bucket in self._casting:
            bucket.keep_casts()
        self._begin_round()
        try:
            yield
            while self._left:
                self.next_round()
        except BaseException:
            self._drop_casts()
            if self._left:  # see Note [Lazy recovery]
                for session in self._sessions:
                    session.abandon_block(self._abandon)
            raise

    @never_compiled
    def next_round(self) -> None:
        """One process finishes a round's items before the next round's, and so must we."""
        failed = self._end_round(failed=False)
        self._left -= 1
        if failed or not self._left:
            self._leave()
        else:
            for session in self._sessions:
                session.flush(everything=False)
            self._begin_round()
        if failed:
            self.peer_failed = True
            raise PeerError(
                f"Another rank left `{self._name}` through an exception. Its output has the "
                "cause. To go on, clear the gradients on all ranks."
            )

    def _begin_round(self) -> None:
        for session, ranks_per_item in self._sessions.items():
            session.executor.begin_round(ranks_per_item, last=self._left == 1)

    def _end_round(self, *, failed: bool) -> bool:
        """Meet the other ranks, and say whether any has failed."""
        for session in self._sessions:
            session.recover()
            session.executor.end_round()
            failed = session.meet(f"the end of {self._name}", failed=failed).failed
        return failed

    def _abandon(self) -> None:
        if self._left:
            self._left = 0
            with contextlib.suppress(MismatchError):
                self._end_round(failed=True)
            self._leave()

    def _drop_casts(self) -> None:
        while self._casting:
            self._casting.pop().drop_casts()

    def _leave(self) -> None:
        self._left = 0
        self._drop_casts()
        with contextlib.ExitStack() as stack:
            for session in reversed(list(self._sessions)):
                stack.callback(session.leave_block)
