"""Where a parameter's local values sit in the tensor that one process would have.

Two cuts compose. Tensor parallelism gives each rank a slice, as a `Slicing` says. `shard` then cuts
that slice by rows between the data-parallel ranks. A parameter with no `Slicing` is the same on all
tensor-parallel ranks.
"""

import functools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from isoshard.layout.boxes import Box
from isoshard.layout.placement import Part, Spans
from isoshard.runtime import internals
from isoshard.runtime.absent import Absent

Span = tuple[int, int]

# Keys in the attributes of what `shard` has taken over.
CLAIM = "_isoshard"  # a module's claim
MANAGED = "_isoshard_managed"  # a weak reference to a parameter's `ManagedParam`
PACKED = "_isoshard_packed"  # on the codes of a quantized weight, and on one rebuilt from them
# On a pipeline's block: a handler that must stay outside those that `shard` adds.
OUTERMOST = "_isoshard_outermost"

CUT = "_isoshard_cut"  # the `Sliced` of a parameter, on the engine's ordinary forms of it
CONTEXT_SLICES = "_isoshard_context_slices"  # on each parameter of a model that has them

_MESH = "_isoshard_mesh"


@dataclass(frozen=True)
class ContextSlices:
    """The `ranks` on the context axis add `count` strips' gradients, and so all have the sum."""

    count: int
    ranks: int


@dataclass(frozen=True)
class Slicing:
    """How tensor-parallel `ranks` (global numbers) divide dimension `dim` of a parameter.

    `spans[i]` lists the (start, stop) ranges that `ranks[i]` holds, joined in that order: one for
    an ordinary weight, several for a fused one. Together they cover the dimension once.
    `strips[i]` has the lengths of that rank's strips, if it has any: see Note [Strips].
    """

    dim: int
    ranks: tuple[int, ...]
    spans: tuple[tuple[Span, ...], ...]
    strips: tuple[tuple[int, ...], ...] = ()

    @property
    def lengths(self) -> list[int]:
        return [sum(stop - start for start, stop in spans) for spans in self.spans]

    @property
    def size(self) -> int:
        return sum(self.lengths)

    @property
    def mine(self) -> tuple[Span, ...]:
        return self.spans[self.ranks.index(dist.get_rank())]

    @property
    def my_strips(self) -> tuple[int, ...]:
        return self.strips[self.ranks.index(dist.get_rank())] if self.strips else ()

    def cut(self, whole: Tensor) -> Tensor:
        """A copy of this rank's slice of `whole`."""
        pieces = [whole.narrow(self.dim, start, stop - start) for start, stop in self.mine]
        return torch.cat(pieces, self.dim)


class Sliced(Placement):
    """The last placement of a slice: `split`, and then `rows` between data-parallel ranks.

    torch's own placements can't express fused or uneven cuts. `user(op, func, args, kwargs)` stands
    for the layer that owns the slice, and may serve or refuse the model's own calls on it.
    """

    def __init__(self, split: Slicing, rows: Placement, user: Any) -> None:
        super().__init__()
        self.split, self.rows, self.user = split, rows, user

    def __eq__(self, other: object) -> bool:
        return type(other) is Sliced and (self.split, self.rows) == (other.split, other.rows)

    def __hash__(self) -> int:
        return hash((self.split, self.rows))

    def __repr__(self) -> str:
        return f"Sliced(dim={self.split.dim}, spans={self.split.mine}, rows={self.rows!r})"

    def __deepcopy__(self, memo: object) -> "Sliced":
        return self


def cut_of(tensor: Tensor) -> Sliced | None:
    if not isinstance(tensor, DTensor):
        return vars(tensor).get(CUT)
    last = internals.dtensor_spec(tensor).placements[-1]
    return last if type(last) is Sliced else None


def split_of(tensor: Tensor) -> Slicing | None:
    cut = cut_of(tensor)
    return None if cut is None else cut.split


def tails_matter(param: Tensor, options: Mapping[str, Any]) -> bool:
    """Whether stepping this rank's strips alone rounds otherwise than one rank would.

    `options` are an elementwise optimizer's. See Note [Vector tails].
    """
    split = split_of(param)
    if split is None or not split.strips or len(split.ranks) == 1:
        return False
    return has_tails(param, options)


def has_tails(param: Tensor, options: Mapping[str, Any]) -> bool:
    """Whether an elementwise optimizer's kernels round a tensor's last elements differently."""
    is_plain = not options.get("fused") and param.dtype in (torch.float32, torch.float64)
    return local(param).is_cpu and not is_plain


def local(tensor: Tensor) -> Tensor:
    """This rank's values. Those of a slice may require gradients."""
    return internals.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def this_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def part_of(tensor: Tensor) -> Part:
    """This rank's part of `tensor`. Nothing is sent.

    It serves for any DTensor, FSDP2's included.
    """
    part = Part.whole(tensor.shape)
    if not isinstance(tensor, DTensor):
        return part
    mesh, placements, ndim = tensor.device_mesh, tensor.placements, len(part.shape)
    if cut := cut_of(tensor):
        part, placements = part.select(cut.split.dim, cut.split.mine), (*placements[:-1], cut.rows)
    for dim in range(ndim):
        cuts = tuple(
            each if getattr(each, "dim", None) in (dim, dim - ndim) else Replicate()
            for each in placements
        )
        coordinate = mesh.get_coordinate()
        if coordinate is None or any(type(each) not in (Shard, Replicate) for each in cuts):
            part = part.select(dim, _indices_held(tensor.shape, dim, mesh, cuts))
            continue
        for axis, each in enumerate(cuts):
            if type(each) is Shard:
                part = part.chunk(dim, mesh.size(axis), coordinate[axis])
    return part


@functools.lru_cache(maxsize=1024)
def _indices_held(shape: torch.Size, dim: int, mesh: DeviceMesh, cuts: tuple[Any, ...]) -> Spans:
    """Let torch cut a row of indices, since only it knows its strided shards."""
    row = torch.arange(shape[dim], device="cpu")
    row = row.view([size if each == dim else 1 for each, size in enumerate(shape)])
    spans: list[Span] = []
    for at in distribute_tensor(row, mesh, cuts, src_data_rank=None).to_local().flatten().tolist():
        start = spans.pop()[0] if spans and spans[-1][1] == at else at
        spans.append((start, at + 1))
    return tuple(spans)


def cut_out(whole: Tensor, part: Part) -> Tensor:
    """The values of `part`: a view of `whole` if they are one box, or else a copy."""
    for dim, spans in enumerate(part.spans):
        views = [whole.narrow(dim, start, stop - start) for start, stop in spans or [(0, 0)]]
        whole = views[0] if len(views) == 1 else torch.cat(views, dim)
    return whole


def views_of(values: Tensor, part: Part) -> list[tuple[Box, Tensor]]:
    """The local tensor `values` as views, each with the box that it is of the whole."""
    if isinstance(values, Absent):
        return []
    return [(box, values[index]) for box, index in part.boxes()]


# Optimizers, which would otherwise keep a model's old memory alive after `model.cpu()`.
shard_keepers: weakref.WeakSet[Any] = weakref.WeakSet()


def announce_move() -> None:
    """The engine calls this when it has given parameters new local tensors."""
    for keeper in list(shard_keepers):
        keeper.release_moved()


@dataclass(frozen=True)
class _Kept:
    """Shared, not copied, when the model is: a mesh holds process groups."""

    mesh: DeviceMesh

    def __deepcopy__(self, memo: object) -> "_Kept":
        return self


def remember_mesh(model: nn.Module, mesh: DeviceMesh) -> None:
    """Make `mesh` the default of later calls on `model`, so that they can't disagree."""
    vars(model)[_MESH] = _Kept(mesh)


def remembered_mesh(model: nn.Module) -> DeviceMesh | None:
    """The mesh that `model`, or a part of it, has been spread over."""
    return next((vars(m)[_MESH].mesh for m in model.modules() if _MESH in vars(m)), None)
