"""Parameters that travel together, and the life of their unsharded weights."""

from collections import deque
from enum import Enum, auto

from torch.autograd.graph import increment_version

from isoshard.runtime import internals
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import WeightWriteError
from isoshard.sharding.core.experts import Dispatcher
from isoshard.sharding.core.gradients import Gradients
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.settings import Config
from isoshard.sharding.core.weights import Gather, Weights


class State(Enum):
    SHARDED = auto()  # there are no unsharded weights
    UNSHARDING = auto()  # the gather of `unshard(async_op=True)` is in flight
    UNSHARDED = auto()  # gathered since the weights could last have changed
    EXPIRED = auto()  # gathered for an earlier forward pass: good for backward, not for forward
    STALE = auto()  # a shard has been written to since the gather
    RESIDENT = auto()  # the unsharded weights are the shards' own memory, so always current


class Hold(Enum):
    """A reason not to reshard. The first two nest, and the rest are on or off."""

    RUNNING = auto()  # one of its units is running
    GATHERED = auto()  # a `gathered` block is open
    BACKWARD = auto()  # until backward first uses it, which saves a gather
    OUTERMOST = auto()  # until backward ends: it has the first and the last weights of a pass
    EXPOSED = auto()  # its modules hold unsharded parameters between passes, as torch's do
    RETAINED = auto()  # torch's API asked that the next pass use it without a gather


class Bucket:
    """Parameters of one dtype, route and precision: those of one unit, or of small neighbours."""

    def __init__(self, number: int, name: str, states: list[ParamState], config: Config) -> None:
        self.number = number
        self.name = name
        self.states = states
        self.config = config
        self.gradients = Gradients(states, config)
        layer = states[0].experts
        self.dispatcher = Dispatcher(layer, states, self.gradients, config) if layer else None
        self._weights = Weights(states, config)
        self.is_local, self.is_resident = self._weights.is_local, self._weights.is_resident
        self.state = State.RESIDENT if self.is_resident else State.SHARDED
        self.holds: list[Hold] = []
        self._saved = False  # by autograd, since the last `keep_for_backward`
        self._gathers: deque[Gather] = deque()  # in flight, oldest first
        self._awaited: Gather | None = None  # while UNSHARDING
        self._shards = [state.plain for state in states]
        self._unsharded = [state.unsharded for state in states]
        self._shard_versions = list(map(internals.version, self._shards))
        self._unsharded_versions = list(map(internals.version, self._unsharded))
        for state in states:
            state.record_references()
        if self.is_resident:
            self._weights.fill(None)
        self._addresses = self._locate()

    def is_current(self, *, backward: bool) -> bool:
        """Whether a pass can use the unsharded weights as they are."""
        if self.state is State.EXPIRED:
            return backward or self.is_held(Hold.GATHERED, Hold.RETAINED)
        return self.state is State.UNSHARDED or self.state is State.RESIDENT

    def start_gather(self) -> None:
        with internals.profiled(f"gather {self.name}"):
            self._gathers.append(self._weights.start_gather())

    def wait_for_uploads(self) -> None:
        self._weights.wait_for_uploads()

    def discard_gather(self) -> None:
        self._gathers.popleft().handle.wait()

    def unshard(self, *, async_op: bool = False) -> None:
        """Use the oldest gather in flight, or local memory. With `async_op`, call `wait` later."""
        gather = None if self.is_local else self._gathers.popleft()
        if async_op and gather is not None:
            self.state, self._awaited = State.UNSHARDING, gather
        else:
            self._fill(gather, State.UNSHARDED)

    def wait(self) -> None:
        if self.state is State.UNSHARDING:
            gather, self._awaited = self._awaited, None
            self._fill(gather, State.EXPIRED)

    def reshard(self) -> None:
        self.wait()
        self._weights.free()
        self.state = State.SHARDED

    def expire(self) -> None:
        """Assume that the weights have changed. Version counters miss some writes."""
        if self.state is State.UNSHARDED:
            self.state = State.EXPIRED

    def keep_casts(self) -> None:
        """Cast shards only once, until `drop_casts`. See Note [Cast once]."""
        casts_again = self.config.stage.frees_weights or self.dispatcher is not None
        if casts_again and not (self.is_resident or self.config.offloads):
            for state in self.states:
                state.casts = {} if state.trainable else None

    def drop_casts(self) -> None:
        for state in self.states:
            state.casts = None

    def is_held(self, *reasons: Hold) -> bool:
        """Whether it is held for one of these reasons, or for any if none is given."""
        return any(map(self.holds.__contains__, reasons)) if reasons else bool(self.holds)

    def hold(self, reason: Hold) -> None:
        if reason is Hold.RUNNING or reason is Hold.GATHERED or reason not in self.holds:
            self.holds.append(reason)
            if reason is Hold.EXPOSED:
                for state in self.states:
                    state.swap_in()

    def release(self, reason: Hold) -> None:
        if reason in self.holds:
            self.holds.remove(reason)
            if reason is Hold.EXPOSED:
                for state in self.states:
                    state.swap_out()

    def note_saved(self) -> None:
        self._saved = True

    def keep_for_backward(self, *, outermost: bool) -> None:
        """Hold the weights after forward. A huge one stays only while backward has a use for it."""
        saved, self._saved = self._saved, False
        if not (outermost and len(self.states) == 1 and self.states[0].is_huge):
            self.hold(Hold.OUTERMOST if outermost else Hold.BACKWARD)
        elif saved:
            self.hold(Hold.BACKWARD)

    def release_kept(self) -> None:
        """Release the holds that outlast a call."""
        if self.holds:
            for reason in Hold.BACKWARD, Hold.OUTERMOST, Hold.EXPOSED, Hold.RETAINED:
                self.release(reason)

    def notice_updates(self) -> None:
        """Pass on writes to the shards, so that autograd refuses a graph made before them."""
        if self.is_resident and self._locate() != self._addresses:
            self._weights.fill(None)  # a weight that has moved would miss the optimizer's steps
        versions = list(map(internals.version, self._shards))
        if versions == self._shard_versions:
            return
        self.refuse_writes()
        self._forget_casts()
        changes = zip(self._unsharded, versions, self._shard_versions, strict=True)
        increment_version([weight for weight, new, old in changes if new != old])
        self._shard_versions = versions
        self._unsharded_versions = list(map(internals.version, self._unsharded))
        self.wait()
        self.release(Hold.RETAINED)
        if self.state is State.UNSHARDED or self.state is State.EXPIRED:
            self.state = State.STALE

    def refuse_writes(self) -> None:
        """Raise if an unsharded weight has been edited."""
        before, versions = self._unsharded_versions, list(map(internals.version, self._unsharded))
        if versions != before:
            self._unsharded_versions = versions
            self._forget_casts()  # the edit may have gone into one
            changes = zip(self.states, before, versions, strict=True)
            raise WeightWriteError(next(s.name for s, old, new in changes if old != new))

    def _forget_casts(self) -> None:
        for state in self.states:
            if state.casts:
                state.casts.clear()

    def _locate(self) -> list[int]:
        return list(map(internals.storage_address, self._unsharded))

    @never_compiled
    def _fill(self, gather: Gather | None, state: State) -> None:
        with internals.profiled(f"unshard {self.name}"), internals.unobserved():
            self._weights.fill(gather)
        self.state = state
