"""One parameter, in its two forms: a shard at rest and a whole leaf during compute."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from isoshard.layout import cuts
from isoshard.runtime import internals
from isoshard.runtime.marks import SLOT
from isoshard.sharding.settings import Precision

if TYPE_CHECKING:
    from isoshard.sharding.bucket import Bucket
    from isoshard.sharding.engine import Engine
    from isoshard.sharding.topology import Route

# Smaller tensors, and vectors such as norm scales and biases, are never compressed.
COMPRESS_NUMEL = 4096
COMPRESS_WIDTH = 32

_set_data: Callable[[Tensor, Tensor], None] = Tensor.data.__set__  # type: ignore[attr-defined]

Site = tuple[dict[str, Any], str]


class Leaf(nn.Parameter):
    """A whole weight. It is an ordinary parameter, except that `.data` can't hide a write."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (slot := slot_of(self)) is not None:
            raise written_whole(slot)
        _set_data(self, value)


class Slot:
    """Note [Who owns what]: modules hold their engine, which holds units, buckets and slots.
    Every reference back is weak, so deleting a model frees it without the cycle collector.
    """

    engine: "weakref.ref[Engine]"
    bucket: Callable[[], "Bucket | None"]
    route: "Route"
    cut: cuts.Cut
    param: Any  # the ShardedParameter that modules hold at rest
    plain: Any  # the same as a plain DTensor, which dispatches faster
    local: Tensor  # this rank's rows
    flat: Tensor  # the same memory, padded to the length of a part
    home: Tensor | None  # the whole parameter, if it is in memory that this rank sees
    address: int  # of `local`, if it must stay in common memory
    leaf: Tensor
    node: Any  # the leaf's gradient accumulator

    def __init__(self, name: str, original: Tensor, precision: Precision) -> None:
        self.name = name
        self.precision = precision
        self.sites: list[Site] = []
        self.shape = tuple(original.shape)
        self.strides = tuple(original.stride())
        self.dtype = original.dtype
        self.is_meta = original.is_meta
        self.trainable = original.requires_grad
        self.hooks = internals.tensor_hooks(original)
        self.after_hooks = OrderedDict(enumerate(internals.accumulation_hooks(original), 1 << 40))
        # One dict for both forms, so that what users set on either stays.
        own = vars(original.detach())  # a FakeTensor's, which describe the tensor itself
        self.attributes = {key: value for key, value in vars(original).items() if key not in own}
        self.attributes |= {SLOT: weakref.ref(self), "_is_param": True}
        self.pending: Tensor | None = None  # a whole gradient that has not been sent
        self.holds = 0
        self.param = None
        self.bucket = lambda: None
        self.offloaded = False

    @property
    def compute_dtype(self) -> torch.dtype:
        return (self.precision.compute if self.dtype.is_floating_point else None) or self.dtype

    @property
    def nbytes(self) -> int:
        return self.cut.numel * self.dtype.itemsize

    @property
    def compressible(self) -> bool:
        large = self.cut.numel >= COMPRESS_NUMEL and self.cut.width >= COMPRESS_WIDTH
        return large and self.dtype.is_floating_point

    def make_leaf(self, device: torch.device, on_gradient: Callable[[Tensor], None]) -> None:
        if hasattr(self, "leaf"):
            self.hooks = internals.tensor_hooks(self.leaf)
        # Of the right shape for autograd's checks, in the memory of one element.
        self._placeholder = torch.zeros((), dtype=self.compute_dtype, device=device)
        self._placeholder = self._placeholder.expand(self.shape)
        differentiable = self.dtype.is_floating_point or self.dtype.is_complex
        kind = nn.Parameter if internals.faking() else Leaf
        self.leaf = kind(self._placeholder.detach(), requires_grad=differentiable)
        vars(self.leaf).update(self.attributes)
        if kind is Leaf:
            self.leaf.__dict__ = self.attributes
        self.node = None
        if differentiable:
            self.node = get_gradient_edge(self.leaf).node
            for hook in self.hooks:
                self.leaf.register_hook(hook)
            self.leaf.register_post_accumulate_grad_hook(on_gradient)
        self.leaf.requires_grad_(self.trainable)

    def set_trainable(self, trainable: bool) -> None:
        self.trainable = trainable
        with internals.without_overrides():
            self.param.requires_grad_(trainable)
        self.leaf.requires_grad_(trainable)

    def settle(self) -> None:
        """Take the leaf's present references to be our own."""
        self._own_references = self._references()

    def bind(self, whole: Tensor) -> None:
        # A transposed weight: kernels round differently unless they get the user's own strides.
        if self.strides != self.cut.strides:
            whole = whole.new_empty_strided(self.shape, self.strides).copy_(whole)
        _set_data(self.leaf, whole)

    def unbind(self) -> None:
        """Let go of the whole weight.

        Note [Nobody sees a freed weight]: a leaf that something else refers to (a closure, a
        custom Function's context, a graph saved without our hooks) keeps its values. That costs
        memory where freeing would cost a wrong gradient.
        """
        if self._references() <= self._own_references:
            _set_data(self.leaf, self._placeholder)

    def hold(self) -> None:
        """Put the leaf in its modules. Anything else found there is a `functional_call`'s."""
        self.holds += 1
        for table, key in self.sites:
            if table.get(key) is self.param:
                table[key] = self.leaf

    def release(self) -> None:
        self.holds -= 1
        if not self.holds:
            for table, key in self.sites:
                if table.get(key) is self.leaf:
                    table[key] = self.param

    def own_rows(self, whole: Tensor) -> Tensor:
        start, stop = self.cut.span(self.route.shards.index)
        return whole[start:stop] if self.shape else whole

    def _references(self) -> int:
        return sys.getrefcount(self.leaf) + internals.tensor_users(self.leaf)


def slot_of(tensor: Any) -> Slot | None:
    reference = getattr(tensor, SLOT, None)
    return None if reference is None else reference()


def written_whole(slot: Slot) -> RuntimeError:
    return RuntimeError(
        f"`{slot.name}` was written to during a forward or backward pass, or inside a read-only "
        "`gathered`. Such a write is lost, or applied once per rank. Edit weights between steps, "
        "inside `with isoshard.gathered(module, write=True):`, or pass this parameter to "
        "`shard(..., ignore=...)`."
    )
