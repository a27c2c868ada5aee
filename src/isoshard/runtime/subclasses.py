"""Tensor subclasses that wrap ordinary tensors, as torchao's quantized ones do."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor


def is_wrapper(value: object) -> bool:
    """Whether this follows torch's protocol for listing inner tensors, and is no DTensor."""
    return hasattr(type(value), "__tensor_flatten__") and not isinstance(value, DTensor)


def flatten(tensor: Any) -> tuple[dict[str, Tensor], Any]:
    """The inner tensors, and what else `unflatten` needs."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, [context, tensor.shape, tensor.stride()]


def unflatten(cls: Any, inner: dict[str, Tensor], rest: Any) -> Tensor:
    return cls.__tensor_unflatten__(inner, *rest)


def map_inner(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`change(tensor)`, or a wrapper of the changed inner tensors. Its own `to` may dequantize."""
    if not is_wrapper(tensor):
        return change(tensor)
    inner, rest = flatten(tensor)
    return unflatten(type(tensor), {k: map_inner(change, v) for k, v in inner.items()}, rest)


def name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def named(name: str) -> type | None:
    """Among the wrappers that the program has defined. A name from a file must import nothing."""

    def below(cls: type) -> Iterator[type]:
        children: list[type] = type.__subclasses__(cls)
        for child in children:
            yield child
            yield from below(child)

    found = (cls for cls in below(Tensor) if name_of(cls) == name and not issubclass(cls, DTensor))
    return next((cls for cls in found if hasattr(cls, "__tensor_flatten__")), None)
