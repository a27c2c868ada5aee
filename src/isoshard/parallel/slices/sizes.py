"""Sizes that remember that they are one rank's.

As an integer, a slice's size stays local, since programs lay out this rank's memory by it. It
stands for the whole size where it can't mean memory: in a ratio or a root, in a call on the
gathered tensor, and in the shape of a random draw. Python lets no subclass of `int` see
`1.0 / size`, `range(size)` or `len`. Sums and products forget: they may be the size of a buffer, or
the whole size as the user has worked it out.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isoshard.parallel.slices import ops
from isoshard.parallel.slices.mark import Mark, mark_of, running, set_mark
from isoshard.runtime import trees

SIZE_CALLS = frozenset({Tensor.shape.__get__, Tensor.size, Tensor.numel, Tensor.nelement})  # type: ignore[attr-defined]
_KNOW_OF_SLICES = ("isoshard", "torch")
_DIVISIONS = ("__idiv__", "__itruediv__", "__rdiv__", "__truediv__", "div", "divide", "true_divide")
_PRODUCTS = ("__imul__", "__mul__", "__rmul__", "mul", "multiply")
_DRAWS = ("normal", "rand", "randint", "randn")


class _Size(int):
    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class _Quotient(_Size):
    """`size // k`. It is right already if `k` is this rank's too, as a count of heads is."""


class LocalSize(_Size):
    whole: int
    # Of the slice, if this is an entry of its shape.
    shape: tuple[int, ...] = ()
    mark: Mark

    @staticmethod
    def of(local: int, whole: int) -> "LocalSize":
        size = LocalSize(local)
        size.whole = whole
        return size

    def __sub__(self, other: Any) -> Any:
        if type(other) is not int:
            return super().__sub__(other)
        return LocalSize.of(int(self) - other, self.whole - other)

    def __floordiv__(self, other: Any) -> Any:
        return _Quotient(int(self) // other) if type(other) is int else super().__floordiv__(other)

    def __float__(self) -> float:
        return float(self.whole)

    def __rtruediv__(self, other: Any) -> Any:
        return widened(other) / self.whole if isinstance(other, int) else NotImplemented

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        return pow(self.whole if isinstance(exponent, float) else int(self), exponent, modulus)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = ops.name_of(func), kwargs or {}
        name = name if name.startswith("__") else name.removesuffix("_")
        if running.where is None:
            if name in _DIVISIONS or (name in _PRODUCTS and _has_floats(args)):
                return func(*widened(args), **widened(kwargs))
            if name in _DRAWS and (size := _drawn_like(args, kwargs)) is not None:
                return _draw(func, args, kwargs, size)
        if args and mark_of(args[0]) and isinstance(args[0], Tensor):  # it may be gathered
            others = tuple(kind for kind in types if kind is not cls)
            for kind in others:
                result = kind.__torch_function__(func, others, args, kwargs)
                if result is not NotImplemented:
                    return result
        return func(*_replaced(args, int), **_replaced(kwargs, int))


def remembering(func: Callable[..., Any], size: Any, args: Any, kwargs: Any) -> Any:
    """What one of `SIZE_CALLS` gives. `__torch_function__` itself must call this."""
    mark = mark_of(args[0])
    if mark is None or running.where is not None or mark.role == "manual":
        return size
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if caller == "torch.nn.init":  # it goes on to work with the whole tensor
        return func(
            torch.empty(mark.whole_shape(args[0]), device="meta"), *args[1:], **kwargs or {}
        )
    known = caller.partition(".")[0] in _KNOW_OF_SLICES
    if known or mark.dim is None or len(mark.split.ranks) == 1:
        return size
    shape = args[0].shape
    if func is not Tensor.size and isinstance(size, int):
        return LocalSize.of(size, mark.whole_shape(args[0]).numel())
    cut = LocalSize.of(shape[mark.dim], mark.split.size)
    cut.shape, cut.mark, entries = tuple(shape), mark, list(shape)
    entries[mark.dim] = cut
    dim = (*args[1:], (kwargs or {}).get("dim"))[0]
    return torch.Size(entries) if dim is None else entries[dim]


def widened(value: Any) -> Any:
    """With the whole sizes in place of this rank's."""
    return _replaced(value, lambda size: getattr(size, "whole", int(size)))


def for_whole(value: Any, mark: Mark, call: str) -> Any:
    """The arguments of a call on the gathered tensor."""

    def change(size: _Size) -> int:
        if isinstance(size, LocalSize):
            return size.whole
        raise mark.error(
            f"`{call}` on the whole tensor was given a fraction of a slice's size",
            "Use the layer's own sizes, such as `out_features`, or `int(...)` if it is meant.",
        )

    return _replaced(value, change)


def _replaced(value: Any, change: Callable[[_Size], int]) -> Any:
    if isinstance(value, _Size):
        return change(value)
    if type(value) is slice:
        return slice(*_replaced((value.start, value.stop, value.step), change))
    if type(value) is dict:
        return {key: _replaced(each, change) for key, each in value.items()}
    if type(value) in (tuple, list, torch.Size):
        return type(value)([_replaced(each, change) for each in value])
    return value


def _has_floats(args: Any) -> bool:
    """A product of integers may be an offset into this rank's memory."""
    return any(tensor.is_floating_point() for tensor in trees.tensors(args))


def _drawn_like(args: Any, kwargs: dict[str, Any]) -> LocalSize | None:
    """The cut entry of the shape that is asked for, if that is a slice's."""
    if next(trees.tensors((args, kwargs)), None) is not None:
        return None
    shape = kwargs.get("size", args[-1] if args and isinstance(args[-1], tuple | list) else args)
    size = next((each for each in shape if isinstance(each, LocalSize)), None)
    fits = size is not None and tuple(shape) == size.shape and shape[size.mark.dim] is size
    return size if fits else None


def _draw(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], size: LocalSize) -> Tensor:
    whole = func(*widened(args), **widened(kwargs))
    mine = size.mark.split_of(whole).cut(whole.detach()).requires_grad_(whole.requires_grad)
    return set_mark(mine, size.mark)


torch.serialization.add_safe_globals([int])  # which a saved size names
