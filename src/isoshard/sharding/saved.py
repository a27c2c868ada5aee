"""Letting autograd ask for the weights that it saved, so that they can be freed meanwhile."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from isoshard.runtime import internals
from isoshard.runtime.marks import SLOT
from isoshard.sharding.bucket import Bucket
from isoshard.sharding.slot import Slot

if TYPE_CHECKING:
    from isoshard.sharding.session import Session


class _Weight(NamedTuple):
    """A weight, or a view of one, saved as a reference."""

    slot: Slot
    bucket: Bucket
    session: "Session"
    geometry: tuple[Any, ...]
    version: int


def hooks_for(*, whole_unit: bool) -> saved_tensors_hooks | None:
    """The hooks for a call that starts now, if it should have any.

    A checkpoint must see the same tensors saved when it recomputes, perhaps starting from the
    middle of a unit. So there our hooks stay out; the checkpoint keeps no weights anyway.
    """
    outer = internals.outer_saved_tensor_hooks()
    if outer is None:
        allowed = internals.saved_tensor_hooks_allowed()
        return saved_tensors_hooks(_pack, _unpack) if allowed else None
    owner = getattr(outer[0], "__module__", None)
    if not whole_unit or owner in (__name__, "torch.utils.checkpoint"):
        return None
    return _chained(*outer)


def _chained(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> saved_tensors_hooks:
    return saved_tensors_hooks(
        lambda tensor: _as_weight(tensor) or pack(tensor),
        lambda packed: _unpack(packed) if type(packed) is _Weight else unpack(packed),
    )


def _pack(tensor: Tensor) -> Any:
    # Detached, or an output saved by its own node would be a cycle that is never collected.
    return _as_weight(tensor) or (tensor.detach(), internals.version(tensor))


def _as_weight(tensor: Tensor) -> _Weight | None:
    base = internals.view_base(tensor)
    leaf = tensor if base is None else base
    if (reference := getattr(leaf, SLOT, None)) is None or (slot := reference()) is None:
        return None
    bucket, engine = slot.bucket(), slot.engine()
    if bucket is None or engine is None or bucket.is_resident or leaf is not slot.leaf:
        return None
    if tensor.dtype != leaf.dtype or tensor.is_conj():
        return None
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    return _Weight(slot, bucket, engine.session, geometry, internals.version(leaf))


def _unpack(packed: Any) -> Tensor:
    # With hooks in place, autograd leaves this check to them.
    if type(packed) is not _Weight:
        tensor, version = packed
        if internals.version(tensor) != version:
            raise _modified(f"a {tensor.dtype} tensor of shape {list(tensor.shape)}")
        return tensor
    slot, bucket, session, geometry, version = packed
    session.backward_begins()
    if internals.version(slot.leaf) != version:
        raise _modified(f"`{slot.name}`")
    session.demand(bucket)
    return slot.leaf.as_strided(*geometry)


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        f"A tensor that backward needs ({what}) has been modified by an inplace operation since "
        "the forward pass. Use the out-of-place operation, or run backward before the change."
    )
