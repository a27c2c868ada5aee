"""Letting autograd ask for the weights that it saved, so that they can be freed meanwhile.

Note [Recorded slots]: saved-tensor hooks find every weight that a unit saves, but run for each
activation too. So once two calls have saved their weights in the same slots of the graph, later
calls run without hooks, and hook only those slots when they return. A call that saves weights
elsewhere keeps them alive, by Note [Nobody sees a freed weight], and all units go back to hooks.
Emptying a weight's memory under the graph, as FSDP2 does, would be safe only if backward entered
through the unit's outputs.

Such a call needs no gather in backward, and a rank's own tokens can bring it about, as by reaching
fewer experts. Ranks that share a batch must need the same turns between their own collectives, or
one would wait in a turn for peers that wait for it. So they record nothing, and always use hooks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from isoshard.runtime import backports, internals, marks, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.sharding.core.bucket import Bucket
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.session import Session
from isoshard.sharding.module.managed import managed_param
from isoshard.sharding.module.packed import Rebuilt
from isoshard.sharding.module.slots import Slots
from isoshard.tensor.rows import is_slice

# How often a unit's graph is searched, before we conclude that it keeps changing.
_SEARCHES = 8


class _Weight(NamedTuple):
    """A weight, or a view of one, saved as a reference."""

    state: ParamState
    bucket: Bucket
    session: Session
    geometry: tuple[Any, ...]
    version: int
    rebuild: Callable[[Tensor], Tensor] | None = None  # a quantized weight, from these codes
    fp8: torch.dtype | None = None  # it is a view, in this dtype, of an `Fp8Weight`'s codes


@dataclass
class Recording:
    """What a unit's earlier calls have shown. See Note [Recorded slots]."""

    slots: Slots | None = None
    steady_in: int | None = None  # the session's `departures`, when two calls were last alike
    searches: int = 0


class Saving:
    """Finds the weights that one call of a unit saves. Only a whole unit has a `recording`."""

    def __init__(
        self, session: Session, states: list[ParamState], recording: Recording | None
    ) -> None:
        self.states = states
        self.found: list[_Weight] = []  # by hooks, while no inner unit was running
        self._session, self._recording = session, recording
        self._first = internals.next_node_number()
        self._hooks: saved_tensors_hooks | None = None
        self._lifted: saved_tensors_hooks | None = None  # an outer unit's
        self._steady = recording is not None and recording.steady_in == session.departures
        # A checkpoint must see the same tensors saved when it recomputes, perhaps starting from
        # the middle of a unit. So we install none under a checkpoint, which keeps no weights.
        if (outer := internals.outer_saved_tensor_hooks()) is None:
            if not internals.saved_tensor_hooks_allowed():  # inside a transform of `torch.func`
                self._recording = None
            elif not self._steady:
                self._hooks = saved_tensors_hooks(_pack, _unpack)
        elif outer[0] is _pack:
            if self._steady:
                self._lifted = saved_tensors_hooks(*outer)
                self._lifted.__exit__()
        elif recording is not None:
            self._recording = None
            if getattr(outer[0], "__module__", None) not in (__name__, "torch.utils.checkpoint"):
                self._hooks = _chained(*outer)
        if self._hooks is not None:
            self._hooks.__enter__()
        _running.append(self)

    def finish(self, output: object) -> None:
        """The call has returned `output`."""
        if (recording := self._recording) is None:
            return
        nodes = [tensor.grad_fn for tensor in trees.tensors(output)]
        if self._steady:
            assert recording.slots is not None
            slots = recording.slots.find(nodes, self._first)
            if slots is None or not all(map(_hook, slots)):
                self._session.departures += 1
        elif recording.searches < _SEARCHES:
            recording.searches += 1
            # Other units' weights may be freed while this one runs, and rebuilt ones at once.
            own = all(each.state in self.states and not each.rebuild for each in self.found)
            saved = set(map(id, self.found))
            found = Slots.record(nodes, self._first, saved) if own else None
            if found is not None and found == recording.slots:
                recording.steady_in = self._session.departures
            recording.slots = found

    def close(self) -> None:
        _running.remove(self)
        if self._hooks is not None:
            self._hooks.__exit__()
        if self._lifted is not None:
            self._lifted.__enter__()


_running: list[Saving] = []  # the innermost last


def _hook(slot: Any) -> bool:
    """Replace what the slot has saved by a reference, if that is a weight."""
    if not isinstance(tensor := slot.data, Tensor) or slot.unpack_hook is not None:
        return False
    if (weight := _as_weight(tensor)) is not None:
        slot.register_hooks(lambda _: weight, _unpack_weight)
    return weight is not None


def _chained(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> saved_tensors_hooks:
    hooks = saved_tensors_hooks(
        lambda tensor: _as_weight(tensor) or pack(tensor),
        lambda packed: _unpack_weight(packed) if type(packed) is _Weight else unpack(packed),
    )
    internals.hide_from_checkpoints(hooks.pack_hook, (pack, unpack))
    return hooks


def _pack(tensor: Tensor) -> Any:
    base = internals.view_base(tensor)
    # This runs for every activation, and nearly all can be told from a weight by their class.
    plain = type(tensor if base is None else base) is Tensor and not hasattr(tensor, marks.PACKED)
    if not (plain and tensor.requires_grad) and (weight := _as_weight(tensor)):
        if _running:
            _running[-1].found.append(weight)
        return weight
    if not plain and is_slice(tensor):  # as an argument of a checkpoint
        return tensor, internals.version(tensor)
    # Detached, or an output saved by its own node would be a cycle that is never collected.
    return tensor.detach(), internals.version(tensor)


internals.hide_from_checkpoints(_pack)


def _as_weight(tensor: Tensor) -> _Weight | None:
    if type(rebuilt := getattr(tensor, marks.PACKED, None)) is Rebuilt:
        weight = _as_weight(rebuilt.codes)
        return weight and weight._replace(rebuild=rebuilt.rebuild)
    base = internals.view_base(tensor)
    leaf = _source(tensor if base is None else base, tensor)
    if (managed := managed_param(leaf)) is None or leaf is not managed.state.unsharded:
        return None
    state, bucket = managed.state, managed.bucket
    fp8 = tensor.dtype if state.is_fp8 and tensor.dtype.itemsize == 1 else None
    if bucket.is_resident or tensor.dtype not in (leaf.dtype, fp8) or tensor.is_conj():
        return None
    # A kernel may move a weight with `set_`, as cuDNN does to put an RNN's in one buffer.
    if not state.is_fp8 and internals.storage_address(tensor) != state.address:
        return None
    bucket.note_saved()
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    return _Weight(state, bucket, managed.session, geometry, internals.version(leaf), fp8=fp8)


def _source(base: Tensor, view: Tensor) -> Tensor:
    """Compiled code may detach a view that it saves. Then only its memory tells whose it is."""
    ordinary = type(base) in (Tensor, torch.nn.Parameter) and base.layout is torch.strided
    if ordinary and not base.requires_grad:
        address, offset = internals.storage_address(view), view.storage_offset()
        for saving in _running:
            for state in saving.states:
                if state.address == address and 0 <= offset - state.offset < state.cut.numel:
                    return state.unsharded
    return base


def _unpack(packed: Any) -> Tensor:
    # Autograd does not check the versions of tensors that hooks have saved.
    if type(packed) is _Weight:
        return _unpack_weight(packed)
    tensor, version = packed
    if internals.version(tensor) != version:
        raise modified_error(f"a {tensor.dtype} tensor of shape {list(tensor.shape)}")
    return tensor if type(tensor) is Tensor or not is_slice(tensor) else _unpack_slice(tensor)


@never_compiled
def _unpack_slice(tensor: Any) -> Tensor:
    if (managed := managed_param(tensor)) is not None:
        managed.session.begin_backward()
    # Autograd detaches the result, which before torch 2.12 would leave a bare DTensor.
    return tensor.detach().full_tensor() if backports.SKIPS_OVERRIDES else tensor.detach()


@internals.never_compiled_alone
def _unpack_weight(packed: _Weight) -> Tensor:
    state, bucket, session, geometry, version, rebuild, fp8 = packed
    session.begin_backward()
    if internals.version(state.unsharded) != version:
        raise modified_error(f"`{state.name}`")
    with session.lock:
        session.unshard(bucket)
        whole: Any = state.unsharded
        values = (whole.codes.view(fp8) if fp8 else whole).as_strided(*geometry)
    return values if rebuild is None else rebuild(values)


def modified_error(what: str) -> RuntimeError:
    return RuntimeError(
        f"A tensor that backward needs ({what}) has been modified by an inplace operation since "
        "the forward pass. Use the out-of-place operation, or run backward before the change."
    )
