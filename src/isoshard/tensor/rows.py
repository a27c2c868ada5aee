"""Moving between a whole tensor and this rank's part of it. Overrides must be turned off.

A tensor that is cut by rows is dense, with its rows outermost in memory, and its local tensor has
the whole one's strides. Its spec has a label, which the specs of tensors made from it inherit.

A tensor-parallel slice has an `inner` spec, which treats the slice as a whole tensor. Unless
`shard` has cut it further, that spec's mesh is this rank alone, and it has no session.
"""

import dataclasses
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from isoshard.layout import cuts
from isoshard.runtime import internals
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_job
from isoshard.runtime.errors import MismatchError
from isoshard.runtime.marks import Sliced, Slicing
from isoshard.tensor import slices
from isoshard.transport import Group

Spec = Any  # a DTensor's mesh, placements, shape, strides and dtype
spec_of, local_of = internals.dtensor_spec, internals.local_tensor

_LABEL = "_isoshard_label"
_RANKS = "_isoshard_ranks"  # of the session, on a mesh
_INNER = "_isoshard_inner"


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
    return not spec.placements[-1].is_replicate()


def is_partial(spec: Spec) -> bool:
    """Whether some rank lacks a part of the tensor."""
    return _INNER in vars(spec) or (is_cut(spec) and spec.mesh.size(-1) > 1)


def is_slice(value: object) -> TypeGuard[DTensor]:
    return isinstance(value, DTensor) and _INNER in vars(spec_of(value))


def is_sharded(spec: Spec) -> bool:
    """False for the tensors of a model that has only been through `tensor_parallel`."""
    return not is_labelled(spec) or bool(vars(spec)[_LABEL][1])


def is_unsharded_slice(value: object) -> TypeGuard[DTensor]:
    return is_slice(value) and not is_sharded(spec_of(value))


def inner(spec: Spec) -> Spec:
    return vars(spec).get(_INNER, spec)


def split_of(spec: Spec) -> Slicing | None:
    return spec.placements[-1].split if _INNER in vars(spec) else None


def slice_spec(mine: Spec, split: Slicing, user: Any) -> Spec:
    """The spec of a whole tensor, given that of this rank's slice."""
    shape = torch.Size(split.size if i == split.dim else n for i, n in enumerate(mine.shape))
    placements = *mine.placements[:-1], Sliced(split, mine.placements[-1], user)
    strides = _dense_like(shape, mine.stride)
    spec = internals.new_spec(mine.mesh, placements, shape, strides, mine.tensor_meta.dtype)
    vars(spec)[_INNER] = mine
    return set_label(spec, *vars(mine)[_LABEL])


def unsharded_spec(mine: Tensor, split: Slicing, name: str, user: Any, strides: Any = None) -> Spec:
    """The same for a slice that no data-parallel ranks divide."""
    mesh = current_job().once("lone mesh", internals.lone_mesh)
    strides = strides or mine.stride()
    spec = internals.new_spec(mesh, (Replicate(),), mine.shape, strides, mine.dtype)
    return slice_spec(set_label(spec, name, ()), split, user)


def transposed(mine: Tensor, like: Spec) -> Spec:
    """For `mine`, the transpose of a matrix's unsharded slice."""
    cut = like.placements[-1]
    split = dataclasses.replace(cut.split, dim=1 - cut.split.dim)
    return unsharded_spec(mine, split, vars(like)[_LABEL][0], cut.user)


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
    if (mine := inner(like)) is not like:
        cut = like.placements[-1]
        mine = cut_spec(mine, mine.shape, _dense_like(mine.shape, strides), dtype)
        return slice_spec(mine, cut.split, cut.user)
    spec = internals.new_spec(like.mesh, like.placements, torch.Size(shape), strides, dtype)
    return set_label(spec, *vars(like)[_LABEL])


def with_dtype(like: Spec, dtype: torch.dtype) -> Spec:
    same = dtype is like.tensor_meta.dtype
    return like if same else cut_spec(like, like.shape, like.stride, dtype)


def result(whole: Tensor, like: Spec) -> Tensor:
    """A value that all ranks have, in the class of the model's other tensors."""
    return replicated(whole, like) if is_sharded(like) else whole


def replicated(whole: Tensor, like: Spec) -> DTensor:
    placements = (Replicate(),) * len(like.placements)
    spec = internals.new_spec(like.mesh, placements, whole.shape, whole.stride(), whole.dtype)
    return wrap(whole, set_label(spec, *vars(like)[_LABEL]) if is_labelled(like) else spec)


def cut_like(whole: Tensor, like: Spec) -> DTensor:
    """A copy of this rank's rows, outside autograd."""
    return from_rows(own_rows(whole.detach(), like), like, copy=True)


def from_rows(mine: Tensor, like: Spec, *, copy: bool = False) -> DTensor:
    """`mine` as this rank's part of a tensor with the shape and strides of `like`."""
    strides = inner(like).stride
    if copy or mine.stride() != strides:
        mine = mine.new_empty_strided(mine.shape, strides).copy_(mine)
    return wrap(mine, with_dtype(like, mine.dtype))


def wrap(local: Tensor, spec: Spec, kind: type = DTensor) -> Any:
    if not local.requires_grad:
        return internals.wrap_local(local, spec, kind)
    if _INNER not in vars(spec):
        return _FromLocal.apply(local, spec)
    with internals.without_overrides():
        tensor = internals.wrap_local(local.detach(), spec, kind)
        internals.set_local(tensor, local, spec)
        return follow_local(tensor)


def follow_local(tensor: DTensor) -> DTensor:
    """See Note [Slices are differentiated locally]."""
    name = describe(spec_of(tensor))

    def refuse(gradient: Tensor) -> None:
        raise RuntimeError(
            f"An autograd Function or a compiled operator was given {name}, and can't return its "
            "gradient. Call its layer, or pass its `full_tensor()` or its `to_local()`."
        )

    tensor.requires_grad_(local_of(tensor).requires_grad)
    if tensor.requires_grad and not internals.tensor_hooks(tensor):
        tensor.register_hook(refuse)
    return tensor


def unwrap(tensor: DTensor) -> Tensor:
    """The local tensor, inside autograd."""
    local = local_of(tensor)
    if local.requires_grad or not is_differentiable(tensor):
        return local
    return _ToLocal.apply(tensor) if is_slice(tensor) else DTensor.to_local(tensor)


def rows_per_rank(spec: Spec, rows: int) -> int:
    return -(-rows // spec.mesh.size(-1))


def own_rows(whole: Tensor, spec: Spec) -> Tensor:
    if split := split_of(spec):
        whole, spec = split.cut(whole), inner(spec)
    if not is_cut(spec):
        return whole
    count = rows_per_rank(spec, len(whole))
    start = count * spec.mesh.get_coordinate()[-1]
    return whole[start : start + count]


def meet(spec: Spec, call: str) -> list[Group]:
    """Wait for the other ranks, so that all raise if only some make this call."""
    what, groups = f"`{call}` on {describe(spec)}", []
    if is_sharded(spec):
        session = current_job().find(("session", *vars(spec)[_LABEL][1]))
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
        groups.append(session.group)
    if split := split_of(spec):
        groups.append(slices.meet(split, what))
    return groups


def one_of_each(specs: Iterable[Spec]) -> list[Spec]:
    """A spec for each set of ranks."""
    return list({(id(s.mesh), (split := split_of(s)) and split.ranks): s for s in specs}.values())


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
    if split := split_of(spec := spec_of(tensor)):
        mine = unwrap(tensor)
        mine = mine if is_differentiable(tensor) else mine.detach()
        if is_cut(inner(spec)):
            mine = gather(wrap(mine, inner(spec)))
        whole = slices.JoinSlices.apply(mine, split)
        if whole.stride() == spec.stride:
            return whole
        return whole.new_empty_strided(spec.shape, spec.stride).copy_(whole)
    if spec.is_replicated():
        return unwrap(tensor).clone()
    if is_differentiable(tensor) or not is_ours(tensor):
        whole = full(tensor)
        return whole.new_empty_strided(tensor.shape, tensor.stride()).copy_(whole)
    # As bytes, since backends lack some dtypes.
    local = local_of(tensor).detach()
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
    groups = [group for group in meet(spec, call) if group.size > 1]
    real = [] if internals.faking() or not groups else [t for t in wholes if not t.is_meta]
    dense = (whole.detach().to_dense().cpu().resolve_conj().contiguous() for whole in real)
    digests, equal = [zlib.crc32(internals.as_bytes(each).numpy().data) for each in dense], True
    for group in groups:
        equal &= group.all_equal([*digests, int(equal)])
    if not equal:
        raise MismatchError(
            f"`{call}` would write to {describe(spec)} from an ordinary tensor that differs "
            "between ranks. Make it the same on all, as with torch.distributed.all_reduce, or draw "
            "random values with torch.randn_like(the sharded tensor)."
        )


def _replica_axes(spec: Spec) -> list[int]:
    axes = enumerate(inner(spec).placements)
    return [axis for axis, each in axes if each.is_replicate() and spec.mesh.size(axis) > 1]


def _dense_like(shape: Sequence[int], strides: Sequence[int]) -> cuts.Shape:
    """The strides of a dense tensor whose dimensions are in the order of `strides`."""
    dense, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim)):
        dense[dim], step = step, step * max(shape[dim], 1)
    return tuple(dense)


class _ToLocal(torch.autograd.Function):
    """`DTensor.to_local` knows no slices.

    This serves a slice that a checkpoint has unpacked, whose graph is never run, and a parameter of
    `shard` outside its model, which refuses the gradient.
    """

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        ctx.spec = spec_of(tensor)
        return local_of(tensor).detach()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> DTensor:
        return internals.wrap_local(gradient.detach(), ctx.spec)


class _FromLocal(torch.autograd.Function):
    """`DTensor.from_local` would move an offloaded tensor, and lose the label."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: Spec) -> DTensor:
        ctx.spec = spec
        return internals.wrap_local(local.detach(), spec)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None]:
        return gradient.redistribute(ctx.spec.mesh, ctx.spec.placements).to_local(), None
