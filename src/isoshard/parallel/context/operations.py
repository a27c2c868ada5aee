"""Each torch call on split tokens: on this rank's parts if it treats tokens alone, or else on all.

The model's code sees whole shapes, so it makes positions and masks as in one process, and a whole
operand is cut where it meets split tokens. Whatever the table lacks runs on gathered tensors. That
is right for any call, and only costs time and memory.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from isoshard.parallel.context import attention
from isoshard.parallel.context.tensor import TokenParts, parts_along, running
from isoshard.runtime import internals, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.tensor import UNFIT, Use, operation_of

Func = Callable[..., Any]

_ON_THE_WRAPPER = {Use.METADATA, Use.HISTORY, Use.GRADIENT, Use.FREEZE, Use.HOOK}
_ON_THE_WRAPPER |= {Use.DETACH, Use.DIFFERENTIATE}
_MARK = 1 << 20  # a stride by which to recognize the tokens' dimension in a view


class SplitTensor(TokenParts):
    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # a lazy mask must first become a tensor
        return (_uncompiled if is_dynamo_compiling() else _dispatch)(func, args, kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Autograd itself detaches and adds."""
        with torch.no_grad(), internals.with_overrides():
            return _Call(func, args, kwargs or {}).run()


class TokensNeeded(RuntimeError):
    """A kernel asked for a split tensor's memory."""


@never_compiled
def tokenwise(func: Func, args: Any, kwargs: Any, modules: Iterable[nn.Module] = ()) -> Any:
    """Call, on each part, code that treats tokens alone and keeps the leading dimensions.

    It may use the parameters of `modules`.
    """
    if not any(isinstance(tensor, SplitTensor) for tensor in trees.tensors((args, kwargs))):
        return func(*args, **kwargs)
    call = _Call(func, args, kwargs)
    like = call.like
    if like.axis == like.ndim - 1 or not all(like.chunks.lengths):
        return call.on_wholes()
    return call.each(call.leading_axis, like.axis, like.chunks.using(modules, func))


def token_losses(
    func: Func, hidden: SplitTensor, target: Tensor, *weights: Tensor | None
) -> Tensor:
    """Call `func(hidden, target, *weights)`, which gives each token's loss or their sum."""
    chunks, axis = hidden.chunks, hidden.axis
    if axis >= target.ndim or not all(chunks.lengths):
        return func(hidden.gathered().whole, parts_along(target, None, chunks)[0], *weights)
    copies = [[None] * len(chunks.strips.mine) if w is None else chunks.copies(w) for w in weights]
    losses = list(map(func, hidden.parts(), parts_along(target, axis, chunks), *copies))
    return chunks.gather(losses, axis) if losses[0].ndim else chunks.total(losses)


def _dispatch(func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    op = operation_of(func)
    if op.name in ("data_ptr", "const_data_ptr", "__cuda_array_interface__.__get__"):
        raise TokensNeeded(
            "A kernel was given a tensor whose tokens are split between context-parallel ranks. "
            "Give it `tensor.whole()`, or call it in a module inside one of the model's blocks."
        )
    if op.name == "grad_fn.__get__":
        return args[0].history()
    if op.name == "grad" and any(isinstance(each, SplitTensor) for each in args[1]):
        inputs = [each.parts() if isinstance(each, SplitTensor) else [each] for each in args[1]]
        found = iter(func(args[0], list(trees.tensors(inputs)), *args[2:], **kwargs))
        pairs = zip(args[1], ([next(found) for _ in each] for each in inputs), strict=True)
        return tuple(
            given.true_gradient(own) if isinstance(given, SplitTensor) else own[0]
            for given, own in pairs
        )
    if op.use in _ON_THE_WRAPPER:
        if isinstance(args[0], SplitTensor):
            args[0].aliases.collect()  # a write changes its history
        with internals.without_overrides():
            return func(*args, **kwargs)
    if op.use is Use.NEW and isinstance(args[0], SplitTensor):
        like, shape = args[0], tuple(trees.leaves(args[1:]))
        if op.name == "new_empty" and running.module and shape[:-1] == like.shape[:-1] != ():
            # A buffer for each token's features, which the block goes on to fill.
            fits = like.axis < like.ndim - 1 and not kwargs.get("requires_grad")
            if fits and all(like.chunks.lengths):
                return like.per_part(lambda part: func(part, *part.shape[:-1], shape[-1], **kwargs))
        return func(like.parts()[0], *args[1:], **kwargs)
    if op.name in ("expand_as", "reshape_as", "to", "type_as", "view_as"):
        # These read no values of their second tensor.
        args = args[0], *trees.map_tensors(_without_values, args[1:])
        if not isinstance(args[0], SplitTensor):
            return func(*args, **kwargs)
    return _Call(func, args, kwargs).run()


_uncompiled = never_compiled(_dispatch)


def _without_values(tensor: Tensor) -> Tensor:
    return tensor.new_empty(()).expand(tensor.shape) if isinstance(tensor, SplitTensor) else tensor


def _shares_memory(tensor: Tensor, other: Tensor) -> bool:
    if tensor.layout is not torch.strided:
        return False
    return internals.storage_address(tensor) == internals.storage_address(other)


class _Call:
    """`like` is the first split tensor among the arguments. A rule may give `UNFIT`."""

    def __init__(self, func: Func, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.tensors = list(trees.tensors((args, kwargs)))
        self.like = next(each for each in self.tensors if isinstance(each, SplitTensor))

    def run(self) -> Any:
        op, result = operation_of(self.func), UNFIT
        rule = _RULES.get(op.name.removesuffix("_") if op.in_place else op.name)
        if op.use in (Use.ELEMENTWISE, Use.DETACH, Use.LIKE, Use.CAST):
            rule = rule or _Call.elementwise
        writes = op.in_place or self.kwargs.get("inplace")
        written = self.tensors[0] if writes else self.kwargs.get("out")
        is_local = "out" not in self.kwargs and (written is None or written is self.like)
        if rule and is_local and all(self.like.chunks.lengths):
            result = rule(self)
        if result is UNFIT:
            return self.on_wholes(written)
        if writes:
            self.like.aliases.spread()
            return self.like
        if op.use is Use.DETACH or rule in (_Call.view, _Call.as_other_numbers):
            for view in trees.tensors(result):
                if view is not self.like and self.like is self.tensors[0]:
                    view.join(self.like.aliases)  # type: ignore[attr-defined]
        return result

    def each(
        self,
        axis_of: Callable[[Tensor], int | None],
        result_axis: int,
        func: Func | None = None,
    ) -> Any:
        """Run on each part. `axis_of` gives each operand's tokens, or None if all are needed."""
        like, distinct = self.like, {id(tensor): tensor for tensor in self.tensors}
        operands = {key: parts_along(t, axis_of(t), like.chunks) for key, t in distinct.items()}
        results = []
        for index in range(len(like.chunks.strips.mine)):
            own = {key: parts[index] for key, parts in operands.items()}
            args, kwargs = trees.map_tensors(lambda t: own[id(t)], (self.args, self.kwargs))  # noqa: B023
            results.append((func or self.func)(*args, **kwargs))
        columns = zip(*map(trees.tensors, results), strict=True)

        def wrap(first: Tensor) -> Tensor:
            parts = next(columns)
            if first is operands[id(like)][0]:
                return like
            return like.of(parts, result_axis % first.ndim, like.chunks)

        return trees.map_tensors(wrap, results[0])

    def on_wholes(self, written: Any = None) -> Any:
        is_training = torch.is_grad_enabled() and internals.graph_task() == -1
        if running.module and is_training and all(self.like.chunks.lengths):
            warnings.warn(
                f"context_parallel gathers all tokens for `{operation_of(self.func).name}` in "
                f"`{running.module}`, since it may mix them. That part saves no time or memory.",
                stacklevel=1,
            )
        copies = {id(t): t.gathered() for t in self.tensors if isinstance(t, SplitTensor)}
        args, kwargs = trees.map_tensors(
            lambda t: copies[id(t)].whole if id(t) in copies else t, (self.args, self.kwargs)
        )
        result = self.func(*args, **kwargs)
        if isinstance(written, SplitTensor):
            copies[id(written)].write_back()
            written.aliases.spread(copies[id(written)])
            return None if result is None else written
        if any(_shares_memory(t, copies[id(self.like)].whole) for t in trees.tensors(result)):
            self.like.lend(copies[id(self.like)])
        if isinstance(result, np.ndarray) and result.base is not None:
            result.flags.writeable = False  # No version would show a write, to pass it on.
        return result

    def has_gaps(self) -> bool:
        """Whether it is a run of each row's tokens. On some ranks, that is all of the part."""
        like = self.like
        return like.chunks.lengths != like.aliases.lengths and like.shape[: like.axis].numel() > 1

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def leading_axis(self, tensor: Tensor) -> int | None:
        """For an operand whose leading dimensions are those of `like`."""
        axis = self.like.axis
        return axis if tensor.shape[axis : axis + 1] == (self.like.chunks.size,) else None

    def trailing_axis(self, tensor: Tensor) -> int | None:
        """For an operand that broadcasts."""
        axis = self.like.axis - self.like.ndim + tensor.ndim
        return axis if axis >= 0 and tensor.shape[axis] == self.like.chunks.size else None

    # The rules.

    def elementwise(self, func: Func | None = None) -> Any:
        if len(self.args) == 1 and operation_of(self.func).name == "where":
            return UNFIT
        return self.each(self.trailing_axis, self.like.axis - self.like.ndim, func)

    def contiguous(self) -> Any:
        if self.has_gaps() and not self.kwargs:
            return self.like.clone(memory_format=torch.contiguous_format)
        return self.elementwise()

    def dropout(self) -> Any:
        draws = self.argument(1, "p") and self.argument(2, "training", self.kwargs.get("train"))
        return self.elementwise(self.like.chunks.drawing(self.func)) if draws else self.like

    def on_features(self) -> Any:
        """The call acts on the last dimensions of its first tensor, and any others are weights."""
        like, name = self.like, operation_of(self.func).name
        count = 0 if name in ("embedding", "one_hot", "view_as_real") else 1
        if name == "pad":
            count = len(self.argument(1, "pad")) // 2
        elif name.endswith("norm"):
            count = len(list(trees.leaves(self.argument(1, "normalized_shape"))))
        # These options of an embedding depend on which tokens the batch has.
        uses_batch = self.kwargs.get("max_norm") or self.kwargs.get("scale_grad_by_freq")
        if like is not self.tensors[0] or like.axis >= like.ndim - count or uses_batch:
            return UNFIT
        return self.each(lambda tensor: like.axis if tensor is like else None, like.axis)

    def as_other_numbers(self) -> Any:
        return self.on_features()

    def along(self, position: int, default: int | None = None) -> Any:
        """The call acts along the dimensions that its argument at `position` names."""
        like, name = self.like, operation_of(self.func).name
        given = self.argument(position, "dim", self.kwargs.get("axis", default))
        dims = list(trees.leaves(self.kwargs.get("dims", given)))
        if name in ("max", "min") and isinstance(given, Tensor):
            return self.elementwise()
        if name == "flip":
            dims = list(trees.leaves((self.args[1:], self.kwargs)))
        if name == "cat" and like.numel() == sum(each.numel() for each in self.tensors):
            # A cache starts out empty.
            dtype = functools.reduce(torch.promote_types, [each.dtype for each in self.tensors])
            return like.to(dtype, copy=True) if like.numel() else UNFIT
        fits = all(t.ndim == like.ndim and self.leading_axis(t) is not None for t in self.tensors)
        if not (fits and dims and all(type(dim) is int for dim in dims)):
            return UNFIT
        if name == "stack":  # its dimension is a new one, before or after the tokens'
            return self.each(
                self.leading_axis, like.axis + (dims[0] % (like.ndim + 1) <= like.axis)
            )
        if all(dim % like.ndim > like.axis for dim in dims):
            return self.each(self.leading_axis, like.axis)
        if all(dim % like.ndim < like.axis for dim in dims):
            return self.each(self.leading_axis, like.axis - like.ndim)
        return UNFIT

    def view(self) -> Any:
        """The call is tried on a tensor without values, whose strides show where the tokens go."""
        like, name = self.like, operation_of(self.func).name
        if name == "__getitem__" and self.args[1] is like and like.dtype == torch.int64:
            return self.each(lambda t: like.axis if t is like else None, like.axis)  # a lookup
        if (self.tensors[1:] and name != "expand_as") or operation_of(self.func).in_place:
            return UNFIT
        strides = [_MARK if dim == like.axis else 1 for dim in range(like.ndim)]
        probe = torch.empty_strided(like.shape, strides, device="meta")
        view, *others = trees.tensors(self.func(probe, *self.args[1:], **self.kwargs))
        marked = _MARK, like.chunks.size
        found = [dim for dim in range(view.ndim) if (view.stride(dim), view.size(dim)) == marked]
        if found and name.startswith("expand"):
            sizes = [-1 if dim == found[0] else size for dim, size in enumerate(view.shape)]
            return like.of([part.expand(sizes) for part in like.parts()], found[0], like.chunks)
        if found:
            return self.each(self.leading_axis, found[0])
        if others or view.stride() != probe.stride() or not view.numel():
            return UNFIT
        if view.select(like.axis, 0).shape != probe.select(like.axis, 0).shape:
            return UNFIT
        # A run of the tokens, as where a loss drops the last one, or a cache keeps the last few.
        start, chunks = view.storage_offset() // _MARK, like.chunks
        if chunks.sequences > 1:
            return UNFIT
        before, kept = chunks.between(0, start), chunks.between(start, start + view.size(like.axis))
        parts = [
            part.narrow(like.axis, before.held_in(strip), kept.held_in(strip))
            for part, strip in zip(like.parts(), chunks.strips.mine, strict=True)
        ]
        return like.of(parts, like.axis, kept)

    def repeat(self) -> Any:
        counts, axis = list(trees.leaves((self.args[1:], self.kwargs))), self.like.axis
        axis -= self.like.ndim
        return self.each(self.leading_axis, axis) if counts[axis] == 1 else UNFIT

    def reshape(self) -> Any:
        """The tokens may join the dimensions before them, or leave those again."""
        like, length = self.like, sum(self.like.chunks.lengths)
        probe = torch.empty(like.shape, dtype=like.dtype, device="meta")
        new = self.func(probe, *self.args[1:], **self.kwargs)
        leading = math.prod(like.shape[: like.axis + 1])
        for axis, size in enumerate(new.shape):
            fits = math.prod(new.shape[: axis + 1]) == leading and size % length == 0
            if fits and new.dtype == like.dtype and new.numel():
                shape = [*new.shape[:axis], -1, *new.shape[axis + 1 :]]
                chunks = replace(like.chunks, sequences=size // length)
                if self.has_gaps() and chunks != like.chunks:
                    like = like.contiguous()  # type: ignore[assignment]
                parts = [part.reshape(shape) for part in like.parts()]
                result, is_view = (
                    like.of(parts, axis, chunks),
                    _shares_memory(parts[0], like.parts()[0]),
                )
                return result.join(like.aliases) if is_view else result
        return UNFIT

    def matmul(self) -> Any:
        """The first factor's rows are tokens. Eager attention so scores only its own queries."""
        like, other = self.like, self.tensors[1]
        if like is not self.tensors[0] or like is other or like.axis != like.ndim - 2:
            return UNFIT
        return (
            UNFIT if other.ndim < 2 else self.each(lambda t: like.axis if t is like else None, -2)
        )

    def cross_entropy(self) -> Any:
        """Each token's loss is gathered, so their sum has one order."""
        like, options = self.like, self.kwargs
        if (
            len(self.tensors) != 2
            or like is not self.tensors[0]
            or (like.ndim, like.axis) != (2, 0)
        ):
            return UNFIT
        target, reduction = self.tensors[1], options.get("reduction")
        is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
        if target.ndim != 1 or len(target) != len(like) or is_legacy or reduction is None:
            return UNFIT
        losses = token_losses(
            functools.partial(self.func, **options | {"reduction": "none"}), like, target
        )
        if reduction == "mean":
            count = (target != options["ignore_index"]).sum()
            return (losses.sum() / count.clamp_min(1)).where(count > 0, math.nan)
        return losses.sum() if reduction == "sum" else losses

    def attention(self) -> Any:
        """Keys and values are gathered, and each part's queries attend to them."""
        like = self.like
        if like is not self.tensors[0] or like.axis != like.ndim - 2:
            return UNFIT
        if self.func is F.scaled_dot_product_attention:
            return attention.scaled_dot_product(*self.args, **self.kwargs)
        return attention.attend(*self.args, **self.kwargs)


_TABLE: dict[str, Callable[[_Call], Any]] = {
    "celu elu gelu hardswish leaky_relu log_sigmoid mish relu6 selu silu softplus where": (
        _Call.elementwise
    ),
    "contiguous": _Call.contiguous,
    "dropout": _Call.dropout,
    "embedding layer_norm linear one_hot pad rms_norm": _Call.on_features,
    "view_as_complex view_as_real": _Call.as_other_numbers,
    """all amax amin any argmax argmin cumsum flip gather log_softmax logsumexp max mean min prod
    scatter scatter_add softmax std sum var""": lambda call: call.along(1),
    "cat concat stack": lambda call: call.along(1, 0),
    "argsort glu sort": lambda call: call.along(1, -1),
    "linalg_vector_norm norm normalize repeat_interleave": lambda call: call.along(2),
    "topk": lambda call: call.along(2, -1),
    """T.__get__ __getitem__ chunk expand expand_as mT.__get__ movedim permute select split squeeze
    swapaxes t tensor_split transpose unbind unsqueeze""": _Call.view,
    "flatten reshape reshape_as unflatten view view_as": _Call.reshape,
    "__matmul__ bmm matmul mm": _Call.matmul,
    "repeat": _Call.repeat,
    "cross_entropy": _Call.cross_entropy,
    "attention scaled_dot_product_attention": _Call.attention,
}
_RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}
