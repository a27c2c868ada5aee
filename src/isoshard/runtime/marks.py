"""Where a parameter's local values sit in the tensor that one process would have.

Two cuts compose. Tensor parallelism makes a parameter a plain slice and marks it with a `Split`.
`shard` then treats that slice as the whole tensor, and makes it a DTensor over the data-parallel
ranks. An unmarked parameter is the same on all tensor-parallel ranks.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from isoshard.runtime import internals

Span = tuple[int, int]

# Keys in the attributes of what `shard` has taken over.
CLAIM = "_isoshard"  # a module's claim
SLOT = "_isoshard_slot"  # a weak reference to a tensor's slot

_SPLIT = "_isoshard_split"
_MESH = "_isoshard_mesh"


@dataclass(frozen=True)
class Split:
    """How tensor-parallel `ranks` (global numbers) divide dimension `dim` of a parameter.

    `spans[i]` lists the (start, stop) ranges that `ranks[i]` holds, joined in that order: one for
    an ordinary weight, several for a fused one. Together they cover the dimension once.
    """

    dim: int
    ranks: tuple[int, ...]
    spans: tuple[tuple[Span, ...], ...]

    @property
    def size(self) -> int:
        return sum(stop - start for spans in self.spans for start, stop in spans)

    @property
    def mine(self) -> tuple[Span, ...]:
        return self.spans[self.ranks.index(dist.get_rank())]

    def cut(self, whole: Tensor) -> Tensor:
        """A copy of this rank's slice of `whole`."""
        pieces = [whole.narrow(self.dim, start, stop - start) for start, stop in self.mine]
        return torch.cat(pieces, self.dim)


def split_of(param: Tensor) -> Split | None:
    return vars(param).get(_SPLIT)


def set_split(param: Tensor, split: Split) -> None:
    vars(param)[_SPLIT] = split
    # Parameter.__deepcopy__ drops attributes. Without it, copies go the way of pickling.
    vars(param)["__deepcopy__"] = None


def global_shape(param: Tensor) -> torch.Size:
    """The parameter's shape in one process."""
    shape = list(param.shape)
    if split := split_of(param):
        shape[split.dim] = split.size
    return torch.Size(shape)


def local(tensor: Tensor) -> Tensor:
    """This rank's values, outside autograd if `tensor` is a DTensor."""
    return internals.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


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
