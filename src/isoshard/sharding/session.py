"""Where this rank is: in which pass, with which weights whole.

Note [Lazy recovery]: a rank that leaves a pass through an exception does not stop to serve its
peers, who may be blocked in a collective of the user's: the traceback would never be seen. It
finishes the pass at its next isoshard call, or its next touch of a parameter, if it lives on.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from isoshard.runtime import internals, trees
from isoshard.runtime.device import current_job
from isoshard.runtime.errors import PeerError
from isoshard.sharding.bucket import Arrival, Bucket
from isoshard.sharding.crew import Crew, Round
from isoshard.sharding.schedule import Direction, Outcome, Team, Turn
from isoshard.sharding.slot import Slot
from isoshard.transport import Group, Pool

if TYPE_CHECKING:
    from isoshard.sharding.engine import Engine


class Session:
    """The state that all models on the same data-parallel ranks share."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.crew = Crew(group)
        self.team = Team(group, self.crew)
        self.depth = 0  # nested calls of modules
        self.block: str | None = None  # "microbatches" or "uneven"
        self.holding = False  # some rank has gradients that `no_sync` kept back
        self.unfinished: Callable[[], None] | None = None  # the end of a block that failed
        self.differentiating = False  # the outermost call of this pass had gradients enabled
        # While a model's method or an editor runs, it supplies the weights that are reached for.
        self.on_demand: Callable[[Slot], Tensor] | None = None
        self.editor: Any = None
        self.converting = False
        self.batches_checked = False
        self.engines_made = 0
        self._stamp = 0
        self._last_forward: object = None
        self._closer: weakref.ref[Any] | None = None  # alive while a backward pass runs
        self._calling_hooks = False
        self._entered: dict[int, Engine] = {}
        self._bound: weakref.WeakSet[Bucket] = weakref.WeakSet()
        self._pool: Callable[[], Pool | None] = lambda: None

    @staticmethod
    def of(ranks: tuple[int, ...]) -> "Session":
        return current_job().once(("session", *ranks), lambda: Session(Group.of(ranks)))

    def pool(self) -> Pool:
        """One pool for all models, which goes when the last of them does."""
        pool = self._pool() or Pool()
        self._pool = weakref.ref(pool)
        return pool

    @property
    def computing(self) -> bool:
        """Whether a forward or backward pass is running on this rank."""
        return self.depth > 0 or (internals.graph_task() != -1 and not self._calling_hooks)

    @property
    def in_backward(self) -> bool:
        return self._closer is not None

    # Between passes

    def meet(self, call: str, *, failed: bool = False) -> Outcome:
        """Wait for all ranks to make this call. If some make another, all raise."""
        if self.computing:
            raise RuntimeError(f"{call} can't be called during a forward or backward pass.")
        self.recover()
        with unobserved():
            outcome = self.team.meet(call, failed=failed)
        self._after_pass(outcome)
        return outcome

    def flush(self, *, everything: bool = True) -> None:
        """Send gradients that have been kept back. All ranks call this, after meeting."""
        if self.holding:
            self.crew.round.returned.clear()
            self.crew.flushing = everything
            try:
                with unobserved():
                    self.team.open("a flush", Direction.BACKWARD, ("flush", everything))
                    outcome = self.team.close()
            finally:
                self.crew.flushing = False
            self._after_pass(outcome)

    def recover(self) -> None:
        """Finish what an exception cut short. See Note [Lazy recovery]."""
        if self.team.in_pass:
            self._close(failed=True)
        if self.unfinished is not None:
            finish, self.unfinished = self.unfinished, None
            finish()

    def renew(self) -> None:
        """Treat all gathered weights as out of date."""
        self._stamp += 1

    def call_hooks(self) -> None:
        reached, self.crew.reached = self.crew.reached, []
        self._calling_hooks = True
        try:
            for slot in dict.fromkeys(slot for slot in reached if slot.after_hooks):
                with torch.no_grad():
                    for hook in list(slot.after_hooks.values()):
                        hook(slot.param)
        finally:
            self._calling_hooks = False

    # Forward

    def begin(self, engine: "Engine", key: object, call: str = "a forward pass") -> None:
        """Note that a module of `engine` starts to run. Pair with `end`, unless this raises."""
        if not self.depth:
            if self.computing:
                self.backward_begins()  # a checkpoint's recomputation
            else:
                self.recover()
                if self.block is None:  # weights can't change inside a block
                    self.renew()
                self._last_forward, self.differentiating = key, torch.is_grad_enabled()
        if engine.number not in self._entered:
            engine.check()
            self._entered[engine.number] = engine
        self.depth += 1
        if engine.stage.shards and not self.team.in_pass:
            try:
                self._open_forward(call)
            except BaseException:
                self.end(failed=True)
                raise

    def end(self, *, failed: bool) -> None:
        self.depth -= 1
        if self.depth or self._closer is not None:
            return
        entered, self._entered = self._entered, {}
        if failed:
            return
        if self.team.in_pass:
            self._close(failed=False)
        else:
            self.evict()
        for engine in entered.values():
            engine.refuse_writes()

    @contextlib.contextmanager
    def visit(self, engine: "Engine", key: object, call: str = "a forward pass") -> Iterator[None]:
        self.begin(engine, key, call)
        try:
            yield
        except BaseException:
            self.end(failed=True)
            raise
        self.end(failed=False)

    def demand(self, bucket: Bucket) -> None:
        """Return once the bucket's leaves have their values."""
        backward = self._closer is not None
        if backward:
            bucket.kept = bucket.kept and bucket.outermost
        if bucket.is_resident:
            return
        self.receive(bucket)
        if self._is_current(bucket):
            return
        if backward and not self.depth and not bucket.context.controls.unshard_in_backward:
            raise RuntimeError(
                f"The backward pass needs the weights of `{bucket.name}`, which "
                "set_unshard_in_backward(False) said it would not. Remove that call."
            )
        self.evict()
        self._bind(bucket, self._gather(bucket))
        bucket.stamp = self._stamp

    def order(self, bucket: Bucket) -> None:
        """Start a gather that outlasts the pass, for `receive` to finish."""
        self.receive(bucket)
        if not bucket.is_resident and not self._is_current(bucket):
            bucket.ordered = self._gather(bucket)
            if bucket.ordered is None:
                self._bind(bucket, None)
        bucket.stamp, bucket.kept, bucket.trusted = self._stamp, True, True

    def receive(self, bucket: Bucket) -> None:
        if bucket.ordered is not None:
            arrival, bucket.ordered = bucket.ordered, None
            self._bind(bucket, arrival)

    def _is_current(self, bucket: Bucket) -> bool:
        fresh = bucket.stamp >= 0 if self.in_backward else bucket.stamp == self._stamp
        return bucket.bound and (fresh or bucket.pins > 0 or bucket.trusted)

    def _gather(self, bucket: Bucket) -> Arrival | None:
        if bucket.is_local:
            return None
        with unobserved():
            self.team.need(Turn(bucket.number, gather=True))
        return bucket.arrivals.popleft()

    def _bind(self, bucket: Bucket, arrival: Arrival | None) -> None:
        with unobserved():
            bucket.bind(arrival)
        if bucket.stage.frees_weights:
            self._bound.add(bucket)

    def watch(self, output: object, engine: "Engine") -> None:
        """Open the backward pass as soon as it reaches `output`, for the sake of prefetching."""

        def reached(gradient: Tensor, keep_alive: "Engine" = engine) -> None:
            self.backward_begins()

        for tensor in trees.tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(reached)

    # Backward

    def backward_begins(self) -> None:
        """Called by whatever autograd reaches first, and harmlessly by everything after."""
        if self.depth or (self._closer is not None and self._closer() is not None):
            return
        if internals.graph_task() == -1:
            raise RuntimeError("A weight saved for backward can be read only during backward.")
        self.recover()
        now, buckets = self.crew.round, self.crew.buckets()
        for bucket in buckets:
            bucket.notice_updates()
            self.notice_freezing(bucket.slots)
            bucket.gradients.awaited = {
                slot for slot in bucket.slots if slot.trainable and internals.will_run(slot.node)
            }
        reached = [bucket for bucket in buckets if bucket.gradients.awaited]
        now.models = {bucket.context.number for bucket in reached}
        sending = sorted({(b.context.number, self.crew.defers(b)) for b in reached})
        try:
            with unobserved():
                self.team.open("a backward pass", Direction.BACKWARD, (self._situation(), sending))
        except BaseException:
            self._forget_backward()
            raise
        now.running = True
        # Autograd drops the callback when the pass fails, which is how we come to know.
        closer = self._end_backward
        self._closer = weakref.ref(closer)
        internals.after_backward(closer)

    def take_gradient(self, slot: Slot, bucket: Bucket, gradient: Tensor) -> None:
        self.backward_begins()
        if not self.team.in_pass:  # a backward pass inside a replicated model's forward
            self._open_forward("a forward pass")
        gradients, now = bucket.gradients, self.crew.round
        expected = slot in gradients.awaited
        if not expected and slot not in gradients.slots:
            raise RuntimeError(
                f"`{slot.name}` was unfrozen during a pass. Set requires_grad between passes."
            )
        if bucket.context.settings.exact:
            self._check_order(slot, bucket)
        now.seen.add(slot)
        gradients.keep(slot, gradient)
        if self._closer is None:
            self.crew.forward_made_gradients = True
            return
        if expected:
            gradients.awaited.remove(slot)
        else:  # from a reentrant checkpoint, whose graph we could not see: more may follow
            gradients.awaited = {s for s in bucket.slots if s.trainable and s not in now.seen}
        if not gradients.awaited:
            bucket.kept = bucket.kept and bucket.outermost
            if not self.crew.defers(bucket):
                with unobserved():
                    self.team.need(Turn(bucket.number, gather=False))

    def notice_freezing(self, slots: Iterable[Slot]) -> None:
        """Adopt `requires_grad` from leaves that the user got hold of."""
        for slot in slots:
            if slot.leaf.requires_grad != slot.trainable:
                slot.set_trainable(slot.leaf.requires_grad)
                self.crew.changed = True

    def _check_order(self, slot: Slot, bucket: Bucket) -> None:
        now = self.crew.round
        if slot in now.seen:
            self.crew.warn_inexact("twice", f"`{slot.name}` got two gradients in one micro-batch.")
        elif bucket.number in now.skipped:
            self.crew.warn_inexact("late", f"`{slot.name}` got its gradient after other ranks'.")

    def _end_backward(self) -> None:
        self._close(failed=False)

    def _forget_backward(self) -> None:
        self._closer = None
        self.crew.round.running = False
        for bucket in self.crew.buckets():
            bucket.gradients.awaited = set()

    def _situation(self) -> object:
        """What decides the gathers of a pass: where it starts, and what is whole already."""
        loose = (bucket for bucket in self.crew.buckets() if not bucket.is_resident)
        return self._last_forward, [bucket.number for bucket in loose if self._is_current(bucket)]

    def _open_forward(self, call: str) -> None:
        with unobserved():
            self.team.open(call, Direction.FORWARD, self._situation())

    def _close(self, *, failed: bool) -> None:
        backward = self._closer is not None
        if backward:
            self._forget_backward()
        with unobserved():
            outcome = self.team.close(failed=failed)
        if backward:
            entered, self._entered = self._entered, {}
            self._reshard_after_backward()
            self.crew.round.models = set()
            if not self.crew.round.in_block:
                self.crew.round = Round()
            for engine in entered.values():
                engine.refuse_writes()
        self.evict()
        self._after_pass(outcome)
        if outcome.failed and not failed and self.block is None:
            raise PeerError(
                f"Another rank raised an exception in this {'backward' if backward else 'forward'} "
                "pass. Its output has the cause. To go on, clear the gradients on all ranks."
            )

    def _after_pass(self, outcome: Outcome) -> None:
        self.holding = outcome.holding
        self.crew.alive = []
        if self.block is None:
            self.call_hooks()

    def _reshard_after_backward(self) -> None:
        for bucket in self.crew.buckets():
            if bucket.context.controls.reshard_after_backward:
                bucket.hide()
            elif bucket.bound:
                bucket.show(trusted=True)

    def evict(self) -> None:
        """Free whole weights that nothing is about to need. Lazy, so that neighbours can share."""
        if not self._bound:
            return
        backward = self._closer is not None
        for bucket in list(self._bound):
            stays = backward and not bucket.context.controls.reshard_after_backward
            if not (bucket.holds or bucket.kept or bucket.gradients.awaited or stays):
                bucket.unbind()
                self._bound.remove(bucket)


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Keep our own tensor operations out of the modes that the model runs under."""
    if torch.is_inference_mode_enabled():  # such tensors could not be bound to leaves
        return _outside_inference()
    if internals.in_selective_checkpoint():  # it expects the same operations when it recomputes
        return internals.real_tensors()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _outside_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield
