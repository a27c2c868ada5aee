"""One parameter, in its two forms: sharded at rest, and unsharded during compute."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from isoshard.layout import cuts
from isoshard.runtime import internals, marks
from isoshard.sharding.core.settings import Precision
from isoshard.sharding.core.topology import Route

# Smaller tensors, and vectors such as norm scales and biases, are never compressed.
COMPRESS_NUMEL = 4096
COMPRESS_WIDTH = 32

# A module's table of parameters, and a key in it.
Site = tuple[dict[str, Any], str]
Cast = TypeVar("Cast")


class ExpertLayer(Protocol):
    """What the core knows of a module whose tokens are dispatched."""

    name: str
    fused: bool  # its weights' first dimension counts experts; otherwise it is one expert
    count: int  # of its experts
    number: int  # of a single expert, in its list
    size: int | None  # how many ranks divide the experts; None for all that shard
    peers: tuple[int, ...]  # sequence-parallel ranks, whose tokens' gradients must be added

    def check(self, rows: Tensor, tokens: int, *, training: bool) -> float: ...
    def refusal(self, problem: str) -> Exception: ...
    def run(
        self,
        weights: list[Tensor],
        rows: Tensor,
        counts: list[list[int]],
        *,
        exact: bool,
        adapters: int,
    ) -> Tensor: ...


@dataclass(eq=False)
class ParamSpec:
    """A parameter as the user made it."""

    name: str
    shape: cuts.Shape
    strides: cuts.Shape
    dtype: torch.dtype
    is_meta: bool
    parked: bool  # `to_host` or `model.cpu()` has moved it off its accelerator
    trainable: bool
    precision: Precision
    is_fp8: bool  # it is gathered and multiplied in FP8, and its unsharded form is an `Fp8Weight`
    experts: ExpertLayer | None  # that it is a weight of
    sites: list[Site]  # several, if it is tied
    attributes: dict[str, Any]  # the `__dict__` of both forms, so what users set on either stays
    after_hooks: OrderedDict[int, Callable[[Tensor], None]]  # post-accumulate hooks

    @property
    def sliced(self) -> marks.Sliced | None:
        """If it is a tensor-parallel slice. All else here is then about the slice alone."""
        return self.attributes.get(marks.CUT)

    @property
    def compute_dtype(self) -> torch.dtype:
        return (self.precision.compute if self.dtype.is_floating_point else None) or self.dtype

    def changed(self, **changes: Any) -> "ParamSpec":
        kept = {field.name: getattr(self, field.name) for field in fields(ParamSpec)}
        return ParamSpec(**kept | changes)


@dataclass(eq=False)
class ParamState(ParamSpec):
    """A parameter and its memory on this rank. A conversion of the model makes a new one."""

    route: Route
    cut: cuts.Cut
    param: Any  # the ShardedParameter that modules hold at rest
    plain: Any  # the same as a plain DTensor, whose attributes are quicker to read
    local: Tensor  # this rank's rows
    padded: Tensor  # the same memory, flat, with the length of the longest shard
    whole: Tensor | None  # all the rows, if they are in memory that this rank sees
    unsharded: Tensor  # the autograd leaf that modules hold during compute
    accumulator: Any  # its node in the autograd graph

    def __post_init__(self) -> None:
        self._placeholder = self.unsharded.detach()
        self.address = 0  # of the storage that `set_values` last gave it
        self.offset: int | torch.SymInt = 0  # in that storage
        self.casts: dict[str, Any] | None = None  # see Note [Cast once]
        self._swaps = 0
        self._own_references = 0

    @property
    def nbytes(self) -> int:
        return self.cut.numel * self.dtype.itemsize

    @property
    def is_huge(self) -> bool:
        return self.nbytes > cuts.HUGE_BYTES

    @property
    def compressible(self) -> bool:
        large = self.cut.numel >= COMPRESS_NUMEL and self.cut.width >= COMPRESS_WIDTH
        return large and self.dtype.is_floating_point

    def own_rows(self, whole: Tensor) -> Tensor:
        start, stop = self.cut.span(self.route.shards.index)
        return whole[start:stop] if self.shape else whole

    def cast_once(self, form: str, cast: Callable[[], Cast]) -> Cast:
        """The result of `cast`, or its last one for this `form` while casts are kept."""
        if self.casts is None:
            return cast()
        if form not in self.casts:
            self.casts[form] = cast()
        return self.casts[form]

    def set_trainable(self, trainable: bool) -> None:
        self.trainable = trainable
        with internals.without_overrides():
            self.param.requires_grad_(trainable)
        self.unsharded.requires_grad_(trainable)

    def renew_accumulator(self) -> None:
        """A node runs on the stream that made it, and a capture may not touch an earlier stream."""
        if self.trainable:
            self.accumulator = None
            with internals.without_overrides():
                self.accumulator = get_gradient_edge(self.unsharded).node

    def record_references(self) -> None:
        """Record the current reference count. A higher one later means that user code has one."""
        self._own_references = self._references()

    def set_values(self, whole: Tensor) -> None:
        """Point the unsharded parameter at these values."""
        # A transposed weight: kernels round differently unless they get the user's own strides.
        if self.strides != self.cut.strides:
            whole = whole.new_empty_strided(self.shape, self.strides).copy_(whole)
        internals.set_data(self.unsharded, whole)
        self.address, self.offset = internals.storage_address(whole), whole.storage_offset()

    def set_codes(self, codes: Tensor, scale_inv: Tensor) -> None:
        """`set_values`, for a weight that `is_fp8`."""
        weight: Any = self.unsharded
        internals.set_data(weight, self._placeholder)
        # A compiler saves a parameter for backward. It would save another tensor's transpose.
        weight.codes = torch.nn.Parameter(codes, requires_grad=False)
        weight.scale_inv = scale_inv
        self.address, self.offset = internals.storage_address(codes), codes.storage_offset()

    def drop_values(self) -> None:
        """Let go of the unsharded values.

        Note [Nobody sees a freed weight]: a weight that something else refers to (a closure, a
        custom Function's context, a graph saved without our hooks) keeps its values. That costs
        memory where freeing would cost a wrong gradient.
        """
        if self._references() <= self._own_references:
            internals.set_data(self.unsharded, self._placeholder)
            if self.is_fp8:
                self.unsharded.codes = None  # type: ignore[attr-defined]

    def swap_in(self) -> None:
        """Put the unsharded parameter in its modules, unless `functional_call` has put another.

        A slice stays, with the whole shape, and its layer asks for it: see `own_slice`.
        """
        self._swaps += 1
        if marks.CUT in self.attributes:
            return
        for table, key in self.sites:
            if table.get(key) is self.param:
                table[key] = self.unsharded

    @property
    def is_swapped_in(self) -> bool:
        return self._swaps > 0

    def swap_out(self) -> None:
        """Undo one `swap_in`. The last one puts the sharded parameter back."""
        self._swaps -= 1
        if not self._swaps:
            for table, key in self.sites:
                if table.get(key) is self.unsharded:
                    table[key] = self.param

    def _references(self) -> int:
        return sys.getrefcount(self.unsharded) + internals.tensor_users(self.unsharded)
