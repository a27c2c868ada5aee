"""Running a model's own code strip by strip, between its column and row layers.

A column layer's output has a class that sees every torch call, and knows which dimension holds the
strips (see Note [Strips]). A call whose rounding depends on its shape runs once for each strip: a
CPU kernel rounds its last few elements in another way, and reductions and batched products choose
their order. A whole operand, such as the weight of a norm on each head, gets the tree's sum of the
strips' gradients.

Any other call runs as it is. Its result is right, but has `lost` track of the strips, and the row
layer or the loss that it reaches warns.
"""

import copy
import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from isoshard.parallel.randomness import ForkedRng
from isoshard.parallel.strips import Strips, broadcast, join, separate
from isoshard.runtime import internals, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import ExactnessWarning
from isoshard.tensor import Use, operation_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_METADATA = {Use.METADATA, Use.HISTORY, Use.GRADIENT, Use.FREEZE, Use.HOOK, Use.DIFFERENTIATE}
_METADATA |= {Use.SET_DATA, Use.NEW, Use.COLLECTIVE}
_ELEMENTWISE = {Use.ELEMENTWISE, Use.DETACH, Use.LIKE}
# These give no activation.
_READS = _names(
    """__array__ __dlpack__ __format__ __reduce_ex__ __repr__ allclose dense_dim equal is_set_to
    numpy record_stream sparse_dim storage tolist"""
)
_RESHAPES = _names("flatten reshape reshape_as unflatten view view_as")
_MOVES = _names(
    """T.__get__ mT.__get__ __getitem__ movedim permute select squeeze swapaxes transpose unbind
    unsqueeze"""
)
_SPLITS = _names("__getitem__ chunk narrow split split_with_sizes tensor_split")
# These copy, or round correctly, in both directions, so they need not run strip by strip.
_EXACT = _SPLITS | _names(
    """__iadd__ __imul__ __isub__ __itruediv__ __rsub__ add add_ bfloat16 cat clone concat
    contiguous cpu detach div div_ double flip float half index_select masked_fill masked_fill_ mul
    mul_ neg relu relu_ sub sub_ to type type_as where"""
)
# Elementwise, though torch doesn't tag them so.
_ACTIVATIONS = _names(
    "celu dropout elu gelu hardswish leaky_relu log_sigmoid mish selu silu softplus"
)
_RANDOM = _names(
    "alpha_dropout bernoulli bernoulli_ dropout dropout1d dropout2d rand_like randn_like"
)
_ALONG_DIMS = _names(
    """amax amin cumsum linalg_vector_norm log_softmax logsumexp mean norm normalize softmax std sum
    var"""
)
_NORMS = _names("layer_norm rms_norm")
_BATCHED = _names("__matmul__ attention bmm matmul scaled_dot_product_attention")
_ARITHMETIC = _names("add div mul sub")
_LANES = 64  # the most elements that an elementwise CPU kernel takes at a time
_PROBE = 1_000_003  # a size by which to recognize a dimension


@dataclasses.dataclass(frozen=True)
class StripCut:
    """Where a tensor's strips are.

    Attributes:
        units: The lengths of this rank's strips, in proportion.
        partial: Whether whole tensors have partial gradients here, as in a region.
        dim: Counted from the end, so that broadcasting keeps it.
        sections: The sizes of a fused layer's sections, until the model has split them.
        lost: The call after which the strips' places are unknown.
    """

    strips: Strips
    units: tuple[int, ...]
    partial: bool
    dim: int = -1
    sections: tuple[int, ...] = ()
    lost: str | None = None

    def lengths(self, size: int) -> list[int]:
        """Those of the strips in a dimension of this size. Empty if it doesn't hold them whole."""
        shares = [divmod(size * unit, sum(self.units)) for unit in self.units]
        return [] if any(rest for _, rest in shares) else [length for length, _ in shares]

    def but(self, **changes: Any) -> "StripCut":
        return dataclasses.replace(self, **changes)


class Activation(Tensor):
    """This rank's features of a column layer's output, or a tensor computed from them."""

    cut: StripCut
    is_plain = True  # its values are those of an ordinary tensor

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        run = _uncompiled if is_dynamo_compiling() else _dispatch
        # Functions written in Python list the class of plain tensors too.
        mixed = any(kind not in (Activation, Tensor) for kind in types)
        return run(func, mixed, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return track(copy.deepcopy(plain(self), memo), self.cut)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


def track(new: Tensor, cut: StripCut) -> Tensor:
    """Make a tensor that nothing else refers to an `Activation`, in place."""
    if type(new) in (Tensor, Activation) and new.ndim:
        vars(new)["cut"], new.__class__ = cut, Activation
    return new


def plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, Activation) else tensor


def strip_lengths(tensor: Tensor, user: str) -> list[int]:
    """Those along the last dimension. If they are unknown, warn that `user` is not exact."""
    cut = tensor.cut if isinstance(tensor, Activation) else None
    if cut and not (cut.lost or cut.sections) and cut.dim == -1:
        return cut.lengths(tensor.shape[-1])
    cause = f"`{cut.lost}`" if cut and cut.lost else "code"
    warnings.warn(
        f"slices: the input of {user} went through {cause} that can't be run slice by slice. The "
        "result is right, but its last bits may depend on the rank count. Between a colwise and a "
        "rowwise layer, use elementwise calls, views, norms, softmax, matmul and attention.",
        ExactnessWarning,
        stacklevel=1,
    )
    return []


def _dispatch(func: Callable[..., Any], mixed: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    """With `mixed`, another class must see the call too."""
    op = operation_of(func)
    if op.use is Use.DIFFERENTIATE and any(
        isinstance(t, Activation) for t in trees.tensors(args[0])
    ):
        return func(trees.map_tensors(plain, args[0]), *args[1:], **kwargs)
    metadata = op.use in _METADATA or op.name in _READS
    if mixed and not metadata:
        cut = next(t.cut for t in trees.tensors((args, kwargs)) if isinstance(t, Activation))
        args, kwargs = trees.map_tensors(plain, (args, kwargs))
        lost = cut.but(lost=cut.lost or op.name)
        given = set(map(id, trees.tensors((args, kwargs))))
        return trees.map_tensors(
            lambda t: t if id(t) in given else track(t, lost), func(*args, **kwargs)
        )
    with internals.without_overrides():
        return func(*args, **kwargs) if metadata else _StripCall(func, args, kwargs).run()


_uncompiled = never_compiled(_dispatch)  # a traced graph would lose the class


class _StripCall:
    """`tensor` and `cut` are those of the first `Activation` among the arguments."""

    def __init__(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs, self.op = func, args, kwargs, operation_of(func)
        self.name = self.op.name
        self.tensors = list(trees.tensors((args, kwargs)))
        self.tracked = [t for t in self.tensors if isinstance(t, Activation)]
        self.others = [t for t in self.tensors if not isinstance(t, Activation)]
        self.tensor, self.cut = self.tracked[0], self.tracked[0].cut

    def run(self) -> Any:
        name, cut = self.name, self.cut
        if any(t.cut.lost or t.cut.dim != cut.dim for t in self.tracked):
            return self._untracked()
        if name == "dropout" and not self._draws():
            return self.args[0]
        if name in _RESHAPES or name in _MOVES or self._is_exact():
            return self._at_once()
        if any(t.cut.sections for t in self.tracked) or internals.in_custom_function():
            return self._untracked()
        if self._written() or not self._operands_fit():
            return self._untracked()
        if self._broadcasts():
            return self._with_broadcast()
        if self._has_no_tails():
            whole = separate(self.tensor, cut.dim, [self._size(self.tensor)])[0]
            return track(join([self.func(whole, *self.args[1:], **self.kwargs)], cut.dim), cut)
        dim = self._result_dim()
        return self._untracked() if dim is None else self._by_strip(dim)

    def _untracked(self) -> Any:
        lost = next((t.cut.lost for t in self.tracked if t.cut.lost), self.name)
        if not self._draws():
            return self._marked(self.func(*self.args, **self.kwargs), lambda _: None, lost)
        with ForkedRng(self.cut.strips.group):
            return self._marked(self.func(*self.args, **self.kwargs), lambda _: None, lost)

    def _at_once(self) -> Any:
        shape = self.tensor.shape
        result = self.func(*self.args, **self.kwargs)
        return self._marked(result, lambda new: self._follow(shape, new.shape), self.name)

    def _with_broadcast(self) -> Tensor:
        """Only the sum in the smaller operand's gradient depends on the shape."""
        large, small = sorted(self.tensors, key=self._rank_by_size, reverse=True)
        lengths = self.cut.lengths(self._size(large))
        spread = broadcast(small, self._strips_of(small), large.shape, self.cut.dim, lengths)
        return track(self.func(*(spread if t is small else t for t in self.args)), self.cut)

    def _by_strip(self, dim: int) -> Tensor:
        cut, count = self.cut, len(self.cut.units)
        operands = {id(t): self._strips_of(t) for t in self.tensors}
        args, results = self.args, []
        if self.name == "expand":
            sizes = list(trees.leaves(args[1:]))
            sizes[cut.dim] = -1
            args = args[0], sizes
        fork = ForkedRng(cut.strips.group) if self._draws() else None
        try:
            for index in range(count):
                if fork is not None:
                    fork.reseed(cut.strips.mine[index])
                own = trees.map_tensors(lambda t, i=index: operands[id(t)][i], (args, self.kwargs))  # type: ignore[misc]
                results.append(self.func(*own[0], **own[1]))
        finally:
            if fork is not None:
                fork.end()
        return track(join(results, dim), cut.but(dim=dim))

    def _strips_of(self, tensor: Tensor) -> tuple[Tensor, ...]:
        cut, count = self.cut, len(self.cut.units)
        if isinstance(tensor, Activation) or self._size(tensor) > 1:
            return separate(tensor, cut.dim, cut.lengths(self._size(tensor)))
        if _needs_gradient(tensor):
            return cut.strips.copies(tensor, partial=cut.partial)
        return (tensor.contiguous(),) * count

    def _marked(self, result: Any, follow: Callable[[Tensor], StripCut | None], lost: str) -> Any:
        written = list(map(id, self._written()))
        kept = set(map(id, self.tensors)).difference(written) | set(map(id, self.others))
        for new in trees.tensors(result):
            if id(new) not in kept:
                track(new, follow(new) or self.cut.but(lost=lost))
        return result

    def _follow(self, old: torch.Size, new: torch.Size) -> StripCut | None:
        """The cut of a result that was computed for all of this rank's strips at once."""
        cut, name = self.cut, self.name
        if name in _RESHAPES and new != old:
            start = len(old) + cut.dim
            for dim in (start, *range(len(new))):
                fits = dim < len(new) and math.prod(new[:dim]) == math.prod(old[:start])
                if fits and cut.lengths(new[dim]) and not cut.sections:
                    return cut.but(dim=dim - len(new))
            return None
        if name in _MOVES and _PROBE in (probe := self._probe(old)):
            return cut.but(dim=probe.index(_PROBE) - len(probe))
        if name in _SPLITS and len(new) == len(old) and new[cut.dim] in cut.sections:
            return cut.but(sections=())
        same = name not in _MOVES and len(new) >= len(old) and new[cut.dim] == old[cut.dim]
        return cut if same else None

    def _probe(self, shape: torch.Size) -> tuple[int, ...]:
        """The result's shape, if the cut dimension had the size `_PROBE`."""
        sizes = list(shape)
        sizes[self.cut.dim] = _PROBE
        like = torch.empty(sizes, device="meta")
        args = trees.map_tensors(lambda t: like if t is self.tensor else t.to("meta"), self.args)
        try:
            return tuple(next(trees.tensors(self.func(*args, **self.kwargs))).shape)
        except (RuntimeError, IndexError):  # a mask's result has no shape on the meta device
            return ()

    def _written(self) -> list[Tensor]:
        in_place = self.op.in_place or self.kwargs.get("inplace")
        return self.tensors[:1] if in_place else list(trees.tensors(self.kwargs.get("out")))

    def _is_exact(self) -> bool:
        if self.name not in _EXACT or "alpha" in self.kwargs:
            return False
        elementwise = self.op.use in _ELEMENTWISE and self.name != "where"
        if not elementwise and not self.name.startswith("__i"):
            return self.name in ("to", "type_as") or not any(map(_needs_gradient, self.others))
        # The gradient of a broadcast operand is a sum.
        shape = torch.broadcast_shapes(*(t.shape for t in self.tensors))
        summed = any(_needs_gradient(t) and t.shape != shape for t in self.tracked)
        return not summed and all(self._size(t) < 2 and not _needs_gradient(t) for t in self.others)

    def _broadcasts(self) -> bool:
        """Whether this is arithmetic on two tensors, of which one has the result's shape."""
        if self.name not in _ARITHMETIC or self.kwargs or len(self.tensors) != 2:
            return False
        large, small = sorted(self.tensors, key=self._rank_by_size, reverse=True)
        pairs = zip(reversed(small.shape), reversed(large.shape), strict=False)
        fits = 0 < small.ndim <= large.ndim and all(size in (1, full) for size, full in pairs)
        return fits and small.dtype == large.dtype and _needs_gradient(small)

    @staticmethod
    def _rank_by_size(tensor: Tensor) -> tuple[bool, int]:
        """Activations first: which of two operands is larger must not depend on the rank count."""
        return isinstance(tensor, Activation), tensor.numel()

    def _has_no_tails(self) -> bool:
        """Whether all strips round alike in one elementwise call. See Note [Vector tails]."""
        tensor = self.tensor
        alone = len(self.tensors) == 1 and bool(self.args) and self.args[0] is tensor
        if not (alone and tensor.is_cpu and torch.get_num_threads() == 1) or self._draws():
            return False
        size = self._size(tensor)
        full = all(tensor.numel() * n // size % _LANES == 0 for n in self.cut.lengths(size) if n)
        return full and self._is_elementwise()

    def _is_elementwise(self) -> bool:
        elementwise = self.op.use in _ELEMENTWISE and self.name not in ("frexp", "where")
        return elementwise or self.name in _ACTIVATIONS

    def _operands_fit(self) -> bool:
        """Whether each other operand is surely whole, or is a cache with this rank's heads."""
        for tensor in self.others:
            size = self._size(tensor)
            if size and _needs_gradient(tensor):  # it may be this rank's only head
                return False
            if size > 1 and not (self.name in _BATCHED and self.cut.lengths(size)):
                return False
        return True

    def _result_dim(self) -> int | None:
        """The result's cut dimension, if the call treats each strip alone."""
        name, dim = self.name, self.cut.dim
        if name in _BATCHED:
            return dim if dim < -2 and all(t.ndim > 1 for t in self.tensors) else None
        if name in _NORMS:
            return dim if dim < -len(self._argument(1, "normalized_shape")) else None
        if name in _ALONG_DIMS:
            given = self._argument(2 if "norm" in name else 1, "dim")
            ndim = self.tensor.ndim
            dims = [each % ndim - ndim for each in trees.leaves(given) if type(each) is int]
            if not dims or dim in dims:
                return None
            keeps = name in ("cumsum", "normalize") or "softmax" in name
            position = 3 if "norm" in name or name in ("std", "var") else 2
            keeps = keeps or self._argument(position, "keepdim")
            return dim if keeps else dim + sum(each > dim for each in dims)
        if name == "repeat_interleave":
            return dim if not self.others and self._argument(2, "dim") is not None else None
        if name == "expand":
            sizes = list(trees.leaves(self.args[1:]))
            return dim if sizes and sizes[dim] in (-1, self.tensor.shape[dim]) else None
        return dim if self._is_elementwise() or name.endswith("_like") else None

    def _draws(self) -> bool:
        if self.name == "scaled_dot_product_attention":
            return bool(self._argument(4, "dropout_p"))
        if self.name == "dropout":
            training = self.kwargs.get("train", self._argument(2, "training"))
            return bool(self._argument(1, "p") and training)
        return self.name in _RANDOM

    def _argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def _size(self, tensor: Tensor) -> int:
        """Along the cut dimension, or 0 if it has too few dimensions to reach that."""
        return tensor.shape[self.cut.dim] if tensor.ndim >= -self.cut.dim else 0


def _needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
