"""Letting autograd ask for the weights that it saved, so that they can be freed meanwhile."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from isoshard.runtime import backports, internals, marks
from isoshard.runtime.compiling import never_compiled
from isoshard.sharding.core.bucket import Bucket
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.session import Session
from isoshard.sharding.module.managed import managed_param
from isoshard.sharding.module.packed import Rebuilt
from isoshard.tensor.rows import is_slice


class _Weight(NamedTuple):
    """A weight, or a view of one, saved as a reference."""

    state: ParamState
    bucket: Bucket
    session: Session
    geometry: tuple[Any, ...]
    version: int
    rebuild: Callable[[Tensor], Tensor] | None = None  # a quantized weight, from these codes
    fp8: torch.dtype | None = None  # it is a view, in this dtype, of an `Fp8Weight`'s codes


# The weights of each call of a unit that is running.
running: dict[object, list[ParamState]] = {}


def hooks_for(*, whole_unit: bool) -> saved_tensors_hooks | None:
    """The hooks for a call that starts now, if it should have any.

    A checkpoint must see the same tensors saved when it recomputes, perhaps starting from the
    middle of a unit. So we install none under a checkpoint, which keeps no weights anyway.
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
        address = internals.storage_address(view)
        for state in itertools.chain(*running.values()):
            if state.address == address:
                with internals.without_overrides():
                    leaf = state.unsharded
                    if 0 <= view.storage_offset() - leaf.storage_offset() < leaf.numel():
                        return leaf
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


@never_compiled
def _unpack_weight(packed: _Weight) -> Tensor:
    state, bucket, session, geometry, version, rebuild, fp8 = packed
    session.begin_backward()
    if internals.version(state.unsharded) != version:
        raise modified_error(f"`{state.name}`")
    with session.lock:
        session.unshard(bucket)
        whole: Any = marks.local(state.unsharded)
        values = (whole.codes.view(fp8) if fp8 else whole).as_strided(*geometry)
    return values if rebuild is None else rebuild(values)


def modified_error(what: str) -> RuntimeError:
    return RuntimeError(
        f"A tensor that backward needs ({what}) has been modified by an inplace operation since "
        "the forward pass. Use the out-of-place operation, or run backward before the change."
    )
