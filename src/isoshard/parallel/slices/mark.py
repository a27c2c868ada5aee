"""What is known about a slice, and the collectives that make it whole."""

import dataclasses
import itertools
import threading
import zlib
from collections.abc import Callable
from types import CodeType
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.parallel import collectives, functional
from isoshard.runtime import marks
from isoshard.runtime.errors import MismatchError
from isoshard.transport import Group

# Sent in the place of a digest, which has 32 bits, by a rank that waits to gather a slice.
GATHERING = 1 << 32
LOCAL_REMEDY = "For this rank's own values, use `tensor.as_subclass(torch.Tensor)`."


class Scope(Protocol):
    """A running region. See `regions.Region`."""

    def fan_out(self, layer: str) -> None: ...

    def fan_in(self, layer: str, addend: Tensor) -> Tensor: ...


# Where a slice is being used: in a region, in a block whose tokens are split, in the forward pass
# of the layer that owns it, or anywhere else.
Where = Scope | Literal["block", "layer"] | None


class _Running(threading.local):
    def __init__(self) -> None:
        # No defaults on the class: the compiler of torch 2.11 would read those instead.
        self.where: Where = None
        # The last slice that the user's code has used whole since a forward pass, and the call.
        self.last_whole: tuple[Mark, str] | None = None

    def close(self) -> None:
        """With the job, since the pytest plugin runs many in one process."""
        self.last_whole = None


running = _Running()


class scope:
    """A `with` block that sets `running.where`."""

    def __init__(self, where: Where) -> None:
        self._where = where

    def __enter__(self) -> None:
        self._outer, running.where = running.where, self._where

    def __exit__(self, *error: object) -> None:
        running.where = self._outer


@dataclasses.dataclass(frozen=True)
class Mark:
    """How a tensor relates to the slice of the parameter `name`.

    Attributes:
        dim: The dimension that is cut, counted from the end so that broadcasting keeps it. None
            after a reshape.
        runs: After a reshape, the elements in order as (count, whether they are of a slice). None
            if they have been indexed since.
        indexed: Whether they have. Each rank's indices then chose other elements of the whole.
        role: "column" and "row" are the weights of a region. "logits" is an output layer whose
            result stays split. "manual" was cut by the user, whose code knows that it is a slice.
    """

    name: str
    split: marks.Slicing
    dim: int | None
    role: Literal["column", "row", "logits", "manual"] | None = None
    has_bias: bool = False  # of a row layer
    runs: tuple[tuple[int, bool], ...] | None = None
    indexed: bool = False
    # Where each function last used it in a forward pass, for a checkpoint's recomputation.
    uses: dict[Callable[..., Any], Where] = dataclasses.field(default_factory=dict, compare=False)
    # The functions that have taken its "sum", and those that have taken its "count".
    readers: set[tuple[CodeType, str]] = dataclasses.field(default_factory=set, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.name, self.split, self.dim, self.role, self.has_bias, self.runs, self.indexed
        return Mark, fields

    @property
    def group(self) -> Group:
        return Group.of(self.split.ranks)

    def but(self, **changes: Any) -> "Mark":
        return dataclasses.replace(self, **changes)

    def transposed(self) -> "Mark":
        """Of a matrix."""
        return self.but(dim=-1 if self.dim == -2 else -2)

    def is_like(self, other: "Mark") -> bool:
        """Whether elements in the same place belong together."""
        same_cut = self.split is other.split or self.split.spans == other.split.spans
        return self.dim == other.dim and (self.runs == other.runs if self.dim is None else same_cut)

    def runs_of(self, tensor: Tensor) -> tuple[tuple[int, bool], ...] | None:
        return self.runs if self.dim is None else ((tensor.numel(), True),)

    def split_of(self, tensor: Tensor) -> marks.Slicing:
        assert self.dim is not None
        return dataclasses.replace(self.split, dim=tensor.ndim + self.dim)

    def whole_shape(self, tensor: Tensor) -> torch.Size:
        shape = list(tensor.shape)
        if self.dim is not None:
            shape[self.dim] = self.split.size
        return torch.Size(shape)

    def error(self, problem: str, remedy: str) -> RuntimeError:
        return RuntimeError(
            f"`{self.name}` is cut between tensor-parallel ranks, and {problem}. {remedy}"
        )


def mark_of(value: object) -> Mark | None:
    return getattr(value, marks.SLICE, None)


def meet(mark: Mark, call: str) -> None:
    """Raise, rather than hang, if the other ranks are not making this call.

    The message has the size of the one that starts a forward pass, where they are likely to be.
    """
    sent = GATHERING, zlib.crc32(f"{call} {mark.name}".encode())
    if any(len(set(row)) > 1 for row in mark.group.table(*sent)):
        raise MismatchError(
            f"`{mark.name}` is cut between the tensor-parallel ranks {list(mark.split.ranks)}, so "
            f"`{call}` on it or its gradient needs them all. Call it on every rank, and print or "
            "save on one, or use isoshard.full_state_dict, isoshard.save or isoshard.export."
        )


def gather(tensor: Tensor, mark: Mark, *, partial: bool = False) -> Tensor:
    """The whole tensor, inside autograd. After a reshape, its elements in some order."""
    part = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    part, group = part.as_subclass(Tensor), mark.group
    if part.is_meta:
        return part.new_empty(mark.whole_shape(part))
    if mark.dim is None:
        assert mark.runs is not None
        pieces = part.flatten().split([count for count, _ in mark.runs])
        sliced = [piece for piece, (_, cut) in zip(pieces, mark.runs, strict=True) if cut]
        common = [piece for piece, (_, cut) in zip(pieces, mark.runs, strict=True) if not cut]
        lengths = collectives.lengths_of(part := torch.cat(sliced), group, 0)
        return torch.cat([functional.all_gather(part, group, 0, lengths, partial=partial), *common])
    lengths = [sum(stop - start for start, stop in spans) for spans in mark.split.spans]
    joined = functional.all_gather(part, group, mark.dim, lengths, partial=partial)
    spans = list(itertools.chain(*mark.split.spans))
    if spans == sorted(spans):
        return joined
    pieces = joined.split([stop - start for start, stop in spans], mark.dim)
    return torch.cat([pieces[spans.index(span)] for span in sorted(spans)], mark.dim)
