"""Moving between a whole tensor and this rank's rows of it. Overrides must be turned off.

A tensor that is cut is dense, with its rows outermost in memory, and its local tensor has the
whole one's strides. Its spec has a label, which the specs of tensors made from it inherit.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from isoshard.layout import cuts
from isoshard.runtime import internals
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import MismatchError
from isoshard.sharding.core.session import Session
from isoshard.transport import Group

Spec = Any  # a DTensor's mesh, placements, shape, strides and dtype
spec_of, local_of = internals.dtensor_spec, internals.local_tensor

_LABEL = "_isoshard_label"
_RANKS = "_isoshard_ranks"  # of the session, on a mesh


def set_label(spec: Spec, name: str, ranks: tuple[int, ...]) -> Spec:
    """Record which parameter `spec` is of, and the ranks of its session."""
    spec.__dict__[_LABEL] = name, ranks
    return spec


def label_parameter(spec: Spec, name: str, ranks: tuple[int, ...]) -> None:
    set_label(spec, name, ranks)
    vars(spec.mesh)[_RANKS] = ranks


def label_result(tensor: DTensor) -> DTensor:
    """Label a tensor that DTensor's own dispatch made, if it is replicated or cut as ours are."""
    spec = spec_of(tensor)
    tracing = type(local := local_of(tensor)) is not Tensor or type(spec.mesh) is not DeviceMesh
    if tracing or not hasattr(spec.mesh, _RANKS):
        return tensor
    *leading, last = spec.placements
    by_rows = last == Shard(0) and local.stride() == spec.stride == cuts.contiguous(spec.shape)
    if all(each.is_replicate() for each in leading) and (by_rows or last.is_replicate()):
        set_label(spec, "", getattr(spec.mesh, _RANKS))
    return tensor


def is_labelled(spec: Spec) -> bool:
    return _LABEL in vars(spec)


def is_ours(value: object) -> bool:
    return isinstance(value, DTensor) and _LABEL in vars(spec_of(value))


def describe(spec: Spec) -> str:
    name = vars(spec).get(_LABEL, [None])[0]
    return f"a tensor that is sharded like `{name}`" if name else "a sharded tensor"


def is_cut(spec: Spec) -> bool:
    return spec.placements[-1].is_shard()


def is_alike(spec: Spec, like: Spec) -> bool:
    if spec is like:
        return True
    require_own_rows(spec, like)
    return (
        spec.placements == like.placements and spec.shape == like.shape and spec.mesh == like.mesh
    )


def require_own_rows(spec: Spec, like: Spec) -> None:
    """A DTensor from a file keeps the mesh of the rank that saved it, with that rank's place."""
    if spec.mesh is like.mesh or is_labelled(spec) or spec.is_replicated():
        return
    with internals.real_tensors():
        place = spec.mesh.get_coordinate()
        holder = dist.get_rank() if place is None else int(spec.mesh.mesh[tuple(place)])
    if holder != dist.get_rank():
        raise RuntimeError(
            f"This DTensor holds rank {holder}'s rows, and can't be used on another rank. "
            "torch.save writes only one rank's rows: use isoshard.save, or save "
            "isoshard.full_state_dict(model)."
        )


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def cut_spec(like: Spec, shape: Sequence[int], strides: cuts.Shape, dtype: torch.dtype) -> Spec:
    """For a tensor that is placed as `like` is."""
    if (shape, strides, dtype) == like.tensor_meta:
        return like  # most operands then have the same object, which is quick to compare
    spec = internals.new_spec(like.mesh, like.placements, torch.Size(shape), strides, dtype)
    return set_label(spec, *vars(like)[_LABEL])


def replicated(whole: Tensor, like: Spec) -> DTensor:
    placements = (Replicate(),) * len(like.placements)
    spec = internals.new_spec(like.mesh, placements, whole.shape, whole.stride(), whole.dtype)
    return wrap(whole, set_label(spec, *vars(like)[_LABEL]) if is_labelled(like) else spec)


def cut_like(whole: Tensor, like: Spec) -> DTensor:
    """A copy of this rank's rows, outside autograd."""
    return from_rows(own_rows(whole.detach(), like), like, copy=True)


def from_rows(mine: Tensor, like: Spec, *, copy: bool = False) -> DTensor:
    """`mine` as this rank's part of a tensor with the shape and strides of `like`."""
    if copy or mine.stride() != like.stride:
        mine = mine.new_empty_strided(mine.shape, like.stride).copy_(mine)
    return wrap(mine, cut_spec(like, like.shape, like.stride, mine.dtype))


def wrap(local: Tensor, spec: Spec) -> DTensor:
    return _Wrap.apply(local, spec) if local.requires_grad else internals.wrap_local(local, spec)


def unwrap(tensor: DTensor) -> Tensor:
    """The local tensor, inside autograd."""
    return DTensor.to_local(tensor) if is_differentiable(tensor) else local_of(tensor)


def rows_per_rank(spec: Spec, rows: int) -> int:
    return -(-rows // spec.mesh.size(-1))


def own_rows(whole: Tensor, spec: Spec) -> Tensor:
    if not is_cut(spec):
        return whole
    count = rows_per_rank(spec, len(whole))
    start = count * spec.mesh.get_coordinate()[-1]
    return whole[start : start + count]


def meet(spec: Spec, call: str) -> Group:
    """Wait for the other ranks, so that all raise if only some make this call."""
    session, what = Session.of(vars(spec)[_LABEL][1]), f"`{call}` on {describe(spec)}"
    if session.computing:
        raise RuntimeError(
            f"{what} needs the other ranks, so it can't be called during a forward or backward "
            "pass. Before the pass, make the call or take a whole copy with `.full_tensor()`."
        )
    try:
        session.meet(what)
    except MismatchError as error:
        raise MismatchError(
            f"{error} Each rank holds a part of that tensor: compute on all of them, and then "
            "print or save the result on one."
        ) from None
    return session.group


def full(tensor: DTensor, **options: Any) -> Tensor:
    """`DTensor.full_tensor`, also for rows on the host, which NCCL does not take.

    Those are offloaded, or come from `.cpu()`. They travel on the mesh's device, and then return.
    """
    spec, home = spec_of(tensor), local_of(tensor).device
    if home.type in (spec.mesh.device_type, "meta") or spec.is_replicated():
        return DTensor.full_tensor(tensor, **options)
    moved = wrap(unwrap(tensor).to(spec.mesh.device_type), spec)
    return DTensor.full_tensor(moved, **options).to(home)


def gather(tensor: DTensor) -> Tensor:
    """A whole copy with the tensor's strides, inside autograd. Ranks must have met."""
    if tensor.is_meta:
        return local_of(tensor).new_empty_strided(tensor.shape, tensor.stride())
    if spec_of(tensor).is_replicated():
        return unwrap(tensor).clone()
    if is_differentiable(tensor) or not is_ours(tensor):
        whole = full(tensor)
        return whole.new_empty_strided(tensor.shape, tensor.stride()).copy_(whole)
    # As bytes, since backends lack some dtypes.
    spec, local = spec_of(tensor), local_of(tensor).detach()
    width = tensor.nbytes // len(tensor)
    mine = internals.as_bytes(local).view(len(local), width)
    in_bytes = cut_spec(spec, (len(tensor), width), (width, 1), torch.uint8)
    received = full(internals.wrap_local(mine, in_bytes))
    whole = local.new_empty_strided(spec.shape, spec.stride)
    internals.as_bytes(whole).copy_(received.flatten())
    return whole


def has_replicas(spec: Spec) -> bool:
    return bool(_replica_axes(spec))


def equalize(tensor: DTensor) -> None:
    """Give all replicas the first one's values. Ranks must have met."""
    spec, local = spec_of(tensor), local_of(tensor)
    if local.is_meta or not local.numel():
        return
    with torch.no_grad():
        values = local.to(spec.mesh.device_type, copy=True, memory_format=torch.contiguous_format)
        for axis in _replica_axes(spec):
            dist.broadcast(internals.as_bytes(values), group=spec.mesh.get_group(axis), group_src=0)
        local.copy_(values)


def require_equal(wholes: Sequence[Tensor], spec: Spec, call: str) -> None:
    """Rows from tensors that differ between ranks would make up one that no rank has."""
    group = meet(spec, call)
    real = [] if internals.faking() or group.size == 1 else [t for t in wholes if not t.is_meta]
    dense = (whole.detach().to_dense().cpu().resolve_conj().contiguous() for whole in real)
    if not group.all_equal([zlib.crc32(internals.as_bytes(each).numpy().data) for each in dense]):
        raise MismatchError(
            f"`{call}` would write to {describe(spec)} from an ordinary tensor that differs "
            "between ranks. Make it the same on all, as with torch.distributed.all_reduce, or draw "
            "random values with torch.randn_like(the sharded tensor)."
        )


def _replica_axes(spec: Spec) -> list[int]:
    axes = enumerate(spec.placements)
    return [axis for axis, each in axes if each.is_replicate() and spec.mesh.size(axis) > 1]


class _Wrap(torch.autograd.Function):
    """`DTensor.from_local` would move an offloaded tensor, and lose the label."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: Spec) -> DTensor:
        ctx.spec = spec
        return internals.wrap_local(local.detach(), spec)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None]:
        return gradient.redistribute(ctx.spec.mesh, ctx.spec.placements).to_local(), None
