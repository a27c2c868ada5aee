"""Where this rank is in a step: in which pass and block, and with which buckets unsharded.

Note [Lazy recovery]: a rank that leaves a pass through an exception does not stop to take its
remaining turns. Its peers may be blocked in a collective of the user's, and then the traceback
would never be seen. It finishes the pass at its next isoshard call or use of a parameter.

Note [Threads]: one pass runs at a time, and another thread's waits for it. A thread that calls a
part of a model joins the open forward pass instead, which may be waiting for that thread. `lock`
is held while state changes, and never while the model's own code runs.

Note [Loose runs]: under DDP a rank may run forward passes that others don't, and a trainer's users
rely on that. Unlike a block, a loose run also steps its optimizers. So a rank takes the turns of
the others' passes in any call, and waits for them before a write or a collective of the user's.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from isoshard.runtime import internals
from isoshard.runtime.collectives import CollectiveHooks
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import accelerator_in_use, current_job
from isoshard.runtime.errors import PeerError
from isoshard.sharding.core.assignment import Assignment, Scaling
from isoshard.sharding.core.bucket import Bucket, Hold, State
from isoshard.sharding.core.executor import Executor, reduction_of
from isoshard.sharding.core.experts import Request
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.registry import Registry
from isoshard.sharding.core.schedule import Direction, Outcome, Scheduler, Transfer, Turn
from isoshard.sharding.core.settings import Config
from isoshard.sharding.core.trace import Trace
from isoshard.transport import Group, Pool

# A backward pass that fails tells nobody, so a waiting thread looks again this often.
_POLL_SECONDS = 0.05


class Phase(Enum):
    IDLE = auto()
    FORWARD = auto()  # from the start of the outermost module's call to its end
    BACKWARD = auto()  # modules that run now are being recomputed for a checkpoint


class EntryPoint(NamedTuple):
    """A way into a model: a module, or one of its methods."""

    key: object  # names it alike on all ranks
    outermost: bool = False  # it is the whole model's, or lies inside a method's call
    has_shards: bool = False  # some module below is sharded, even if this one is replicated
    call: str = "a forward pass"
    local: bool = False  # `gathered` holds all its weights, so other ranks need not run it


class Model(Protocol):
    """What the session asks of an `Engine`."""

    config: Config
    buckets: list[Bucket]

    def check(self) -> None: ...


class Session:
    """The state that all models on the same ranks share. Only its own methods write to it."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.registry = Registry()
        self.executor = Executor(group, self.registry)
        self.scaling = Scaling(group.ranks)
        self.lock = threading.RLock()
        self._pass_ended = threading.Condition(self.lock)
        self.engine_numbers = itertools.count(1)
        self.phase = Phase.IDLE
        self.depth = 0  # of nested calls of modules
        self.differentiating = False  # the last forward pass began with gradients enabled
        self.block: str | None = None  # "microbatches" or "uneven"
        self.trace = Trace()
        self.departures = (
            0  # calls of units that have not saved their weights where they did before
        )
        self._task: int | None = None  # autograd's number for the running backward pass
        self._stage = 0  # of a pipeline, if this rank has several
        self._scheduler = Scheduler(group, self.executor, self.registry)
        self._scheduler.before_forward = self._before_forward
        self._loose: int | None = None  # the thread of a loose run
        self._may_write = False  # ranks have met for a write since the last forward pass
        self._holding = False  # some rank has gradients that it has not sent
        self._unfinished: Callable[[], None] | None = None  # ends a block that failed
        self._last_forward: object = None
        self._overlaps: dict[frozenset[int], list[int]] = {}  # of the user's groups with ours
        self._thread = 0  # that began the pass
        self._backward_end: Callable[[], object] = lambda: None  # weak: dead once backward fails
        self._calling_hooks = False
        self._entered: dict[int, Model] = {}
        self._unsharded: weakref.WeakSet[Bucket] = weakref.WeakSet()
        self._pool: Callable[[], Pool | None] = lambda: None
        if group.size > 1:
            current_job().once("collectives", CollectiveHooks).hooks.append(self._before_collective)

    @staticmethod
    def of(ranks: tuple[int, ...]) -> "Session":
        return current_job().once(("session", *ranks), lambda: Session(Group.of(ranks)))

    def pool(self) -> Pool:
        """One pool for all models, which is freed with the last of them."""
        pool = self._pool() or Pool()
        self._pool = weakref.ref(pool)
        return pool

    @property
    def computing(self) -> bool:
        """Whether a forward or backward pass is running on this rank."""
        return self.depth > 0 or (internals.graph_task() != -1 and not self._calling_hooks)

    # Between passes

    @never_compiled
    def meet(self, call: str, *, failed: bool = False) -> Outcome:
        """Wait for all ranks to make this call. If some make another, all raise."""
        with self.lock:
            self._wait_for_other_threads()
            if self.computing:
                raise RuntimeError(f"{call} can't be called during a forward or backward pass.")
            self.recover()
            with internals.unobserved():
                uneven, idle = self.block is not None, self.executor.is_idle
                outcome = self._scheduler.meet(call, uneven=uneven, failed=failed, idle=idle)
            self._after_agreement(outcome)
        return outcome

    def loosen(self, loose: bool) -> None:
        """Begin or end a loose run on this thread. See Note [Loose runs]."""
        self._loose, self._may_write = threading.get_ident() if loose else None, False
        self._scheduler.loose = loose

    def before_write(self) -> None:
        if not self._may_write:
            self._catch_up("a write to a weight")
            self._may_write = True

    def _catch_up(self, call: str) -> None:
        if self._loose == threading.get_ident() and not (self.block or self.computing):
            self.meet(call)

    @never_compiled
    def flush(self, *, everything: bool = True) -> None:
        """Send gradients that have been held back. All ranks call this, after `meet`."""
        if self._holding:
            with self.executor.flushing(everything), internals.unobserved():
                self._open("a flush", Direction.BACKWARD, ("flush", everything))
                outcome = self._scheduler.close()
            self._after_agreement(outcome)

    def complete_gradient(self, state: ParamState, bucket: Bucket) -> None:
        """Bring `.grad` up to date with every backward pass so far, or raise."""
        if not (self._holding or self.block or self._scheduler.in_pass) or self.computing:
            return
        self.recover()
        if self.block is None and self._holding:
            self.meet("a use of `.grad` after no_sync")
            self.flush()
        elif self.block is not None and self.executor.has_gradient(state, bucket):
            raise RuntimeError(
                f"The gradient of `{state.name}` is incomplete until the `{self.block}` block "
                "ends. Read, clip or clear gradients, and step the optimizer, after it."
            )

    def recover(self) -> None:
        """Finish what an exception cut short. See Note [Lazy recovery]."""
        with self.lock:
            self._wait_for_other_threads()
            if self._scheduler.in_pass:
                self._close(failed=True)
            if self._unfinished is not None:
                finish, self._unfinished = self._unfinished, None
                finish()

    def enter_block(self, name: str) -> None:
        self.block = name
        self._expire()
        self._expire_scales()

    def enter_stage(self, stage: int) -> None:
        """The next passes run this stage of a pipeline, and resemble only that stage's."""
        self._stage = stage

    def abandon_block(self, finish: Callable[[], None]) -> None:
        """An exception has left the block. `recover` will call `finish`."""
        self._unfinished = finish

    def leave_block(self) -> None:
        self.executor.end_round()
        try:
            self.flush()
        finally:
            self.block = None
            self.executor.begin_round()
        self._call_hooks()

    # Forward

    def joins(self, entry: EntryPoint) -> bool:
        """Whether a call on this thread is part of the open forward pass. See Note [Threads]."""
        is_part = not entry.outermost and entry.key != self._last_forward
        return is_part or self._thread == threading.get_ident()

    @never_compiled
    def begin(self, model: Model, entry: EntryPoint) -> None:
        """Note that a module of `model` starts to run. Pair with `end`, unless this raises."""
        if self.depth and not self.joins(entry):
            self._wait_for_other_threads()
        if not self.depth:
            if self.computing:
                self.begin_backward()  # a checkpoint's recomputation
            else:
                self.recover()
                if self.block is None:  # weights can't change inside a block
                    self._expire()
                self._last_forward, self.differentiating = entry.key, torch.is_grad_enabled()
                self.scaling.begin_forward(differentiating=self.differentiating)
        if model.config.number not in self._entered:
            model.check()
            self._entered[model.config.number] = model
        self.depth += 1
        if self.phase is Phase.IDLE:
            self.phase, self._thread = Phase.FORWARD, threading.get_ident()
        if self.phase is Phase.FORWARD and self.differentiating:
            self.trace.enter(entry.key)
        collective = (model.config.stage.shards or entry.has_shards) and not entry.local
        if collective and not self._scheduler.in_pass:
            try:
                self._open(entry.call, Direction.FORWARD, self._situation())
            except BaseException:
                self.end(failed=True)
                raise

    def end(self, *, failed: bool) -> None:
        with self.lock:
            self.depth -= 1
            if self.depth or self.phase is Phase.BACKWARD:
                return
            self.phase, entered, self._entered = Phase.IDLE, self._entered, {}
            self._pass_ended.notify_all()
            if failed:
                return
            if self._scheduler.in_pass:
                self._close(failed=False)
            else:
                self.reshard_idle()
            _refuse_writes(entered)

    @contextlib.contextmanager
    def running(self, model: Model, key: object, call: str = "a forward pass") -> Iterator[None]:
        with self.lock:
            self.begin(model, EntryPoint(key, call=call))
        try:
            yield
        except BaseException:
            self.end(failed=True)
            raise
        self.end(failed=False)

    def unshard(self, bucket: Bucket, *, async_op: bool = False) -> None:
        """Make the bucket's unsharded weights current, gathering them if they are not."""
        backward = self.phase is Phase.BACKWARD
        if backward and bucket.holds:
            bucket.release(Hold.BACKWARD)
        if bucket.state is State.UNSHARDED or bucket.is_resident:
            return
        bucket.wait()
        if bucket.is_current(backward=backward):
            return
        if backward and not self.depth and not bucket.config.controls.unshard_in_backward:
            raise RuntimeError(
                f"The backward pass needs the weights of `{bucket.name}`, which "
                "set_unshard_in_backward(False) said it would not. Remove that call."
            )
        self.reshard_idle()
        if not bucket.is_local:
            self._need(Turn(bucket.number, Transfer.GATHER))
        bucket.unshard(async_op=async_op)
        if bucket.config.stage.frees_weights:
            self._unsharded.add(bucket)

    def dispatch(self, bucket: Bucket, request: Request) -> Tensor:
        """Have the owners of the bucket's experts serve this request, and return its result."""
        assert bucket.dispatcher is not None
        with self.lock:
            bucket.dispatcher.request = request
            self._need(Turn(bucket.number, Transfer.DISPATCH))
        result, request.result = request.result, None
        if not isinstance(result, Tensor):
            assert result is not None
            raise result
        return result

    @never_compiled
    def reshard_idle(self) -> None:
        """Reshard what nothing holds. It waits for the next gather, so neighbours can share one."""
        backward = self.phase is Phase.BACKWARD
        for bucket in list(self._unsharded):
            stays = backward and not bucket.config.controls.reshard_after_backward
            if not (bucket.is_held() or bucket.gradients.awaited or stays):
                bucket.reshard()
                self._unsharded.remove(bucket)

    # Backward

    def reach_output(self, origin: Assignment | None, trace: int | None) -> None:
        """Autograd has reached an output of a forward pass, made in the block of `origin`."""
        with self.lock:
            self._wait_for_other_threads()
            if not self._is_running():
                self._begin_backward(origin, trace)
            elif not self.depth:
                self.scaling.reach(origin)

    def begin_backward(self) -> None:
        """Called by whatever autograd reaches first, and harmlessly by everything after."""
        if self._task == internals.graph_task():
            return
        if self._thread == threading.get_ident() and self._is_running():
            return
        with self.lock:
            self._wait_for_other_threads()
            if not self._is_running():
                self._begin_backward(self.scaling.origin, None)

    def add_gradient(self, state: ParamState, bucket: Bucket, gradient: Tensor) -> None:
        with self.lock:
            self.begin_backward()
            if self.phase is Phase.FORWARD:  # a backward pass inside the model's own code
                self.scaling.begin_backward(self.scaling.origin)
                if not self._scheduler.in_pass:
                    self._open("a forward pass", Direction.FORWARD, self._situation())
            if self.executor.add_gradient(state, bucket, gradient, self.scaling.ranks_per_item):
                bucket.release(Hold.BACKWARD)
                if self.executor.is_ready(bucket):
                    self._need(reduction_of(bucket))

    def _is_running(self) -> bool:
        return self.depth > 0 or (self.phase is Phase.BACKWARD and self._backward_end() is not None)

    def _wait_for_other_threads(self) -> None:
        """See Note [Threads]."""
        waited = 0.0
        while self._thread != threading.get_ident() and self._is_running():
            if internals.graph_task() != -1 and accelerator_in_use():
                return  # autograd's thread for the device, which works for all callers
            if not self._pass_ended.wait(_POLL_SECONDS):
                waited += _POLL_SECONDS
            if waited > current_job().timeout.total_seconds():
                raise RuntimeError(
                    f"This thread has waited {waited:.0f} s for another thread's pass to end. "
                    "Sharded models run one at a time, so a pass can't wait for a thread that "
                    "runs a whole model or a backward pass. Make that call on the pass's thread."
                )

    @never_compiled
    def _begin_backward(self, origin: Assignment | None, trace: int | None) -> None:
        if internals.graph_task() == -1:
            raise RuntimeError("A weight saved for backward can be read only during backward.")
        self.recover()
        self.scaling.begin_backward(origin)
        sending, reached = self.executor.expect_gradients()
        # In a pipeline, the graph that runs is older than the last forward pass.
        signature = trace and self.trace.digest and (trace, self.trace.digest, reached)
        try:
            self._open(
                "a backward pass", Direction.BACKWARD, (self._situation(), sending), signature
            )
        except BaseException:
            self.executor.stop_expecting()
            raise
        self.phase, self._thread = Phase.BACKWARD, threading.get_ident()
        self._task, self.trace = internals.graph_task(), Trace()
        self.executor.begin_backward()
        # Autograd drops this callback when the pass fails, which kills the weak reference.
        end = self._end_backward
        self._backward_end = weakref.ref(end)
        internals.after_backward(end)

    def _before_collective(self, ranks: frozenset[int]) -> None:
        """The user's code is about to launch on these global ranks. See Note [One launch order]."""
        in_forward = self.phase is Phase.FORWARD and self._thread == threading.get_ident()
        in_backward = self.phase is Phase.BACKWARD and internals.graph_task() != -1
        if not (self._scheduler.in_pass and (in_forward or in_backward)):
            if self._loose is not None and ranks.issuperset(self.group.ranks):
                self._catch_up("a collective")
            return
        if (common := self._overlaps.get(ranks)) is None:
            common = self._overlaps[ranks] = [rank for rank in self.group.ranks if rank in ranks]
        with internals.unobserved():
            if len(common) == self.group.size:
                self._scheduler.pause()
            elif len(common) > 1:
                self._scheduler.align(Group.of(common))

    def _end_backward(self) -> None:
        with self.lock:
            self._pass_ended.notify_all()
            self._close(failed=False)

    @never_compiled
    def _open(self, call: str, direction: Direction, key: object, signature: object = None) -> None:
        if self.block != "microbatches":
            self.scaling.require_equal_passes()
        with internals.unobserved():
            uneven = self.block is not None
            self._scheduler.open(call, direction, key, uneven=uneven, signature=signature)

    def _before_forward(self) -> None:
        self._may_write = False
        if self.block is None:
            self._expire_scales()

    @never_compiled
    def _need(self, turn: Turn) -> None:
        with internals.unobserved():
            self._scheduler.need(turn)

    @never_compiled
    def _close(self, *, failed: bool) -> None:
        if backward := self.phase is Phase.BACKWARD:
            self.phase, self._task = Phase.IDLE, None
            self.executor.stop_expecting()
        with internals.unobserved():
            outcome = self._scheduler.close(failed=failed)
        if backward:
            entered, self._entered = self._entered, {}
            self._release_after_backward()
            self.executor.end_backward()
            _refuse_writes(entered)
        self.reshard_idle()
        self._after_agreement(outcome)
        if outcome.failed and not failed and self.block is None:
            raise PeerError(
                f"Another rank raised an exception in this {'backward' if backward else 'forward'} "
                "pass. Its output has the cause. To go on, clear the gradients on all ranks."
            )

    def _situation(self) -> object:
        """What decides the gathers of a pass: where it starts, and what is unsharded already."""
        gathered = (bucket for bucket in self.registry.buckets() if not bucket.is_resident)
        current = [b.number for b in gathered if b.is_current(backward=False)]
        return self._last_forward, self._stage, current

    def _expire(self) -> None:
        for bucket in self.registry.buckets():
            bucket.expire()

    def _expire_scales(self) -> None:
        """Finding them again is collective, so a pass that one rank runs alone can't ask for it."""
        for bucket in self.registry.buckets():
            bucket.config.fp8.expire()

    def _release_after_backward(self) -> None:
        for bucket in self.registry.buckets():
            if bucket.config.controls.reshard_after_backward:
                bucket.release_kept()
            elif bucket.state is not State.SHARDED:
                bucket.wait()
                bucket.hold(Hold.RETAINED)
                bucket.hold(Hold.EXPOSED)

    def _after_agreement(self, outcome: Outcome) -> None:
        self._holding = outcome.holding
        self.registry.deactivate()
        if self.block is None:
            self._call_hooks()

    def _call_hooks(self) -> None:
        published = self.executor.take_published()
        outer, self._calling_hooks = self._calling_hooks, True  # a hook may call `meet`
        try:
            for state in dict.fromkeys(state for state in published if state.after_hooks):
                with torch.no_grad():
                    for hook in list(state.after_hooks.values()):
                        hook(state.param)
        finally:
            self._calling_hooks = outer


def _refuse_writes(models: dict[int, Model]) -> None:
    for model in models.values():
        for bucket in model.buckets:
            bucket.refuse_writes()
