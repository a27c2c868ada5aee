"""Tensors inside the containers and dataclasses that models take and return.

torch's pytree would miss tensors, since it takes unregistered dataclasses and mappings for leaves.
It also rebuilds every container, and a model may count on getting the caller's own list or dict.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def leaves(tree: Any) -> Iterator[Any]:
    """Everything in `tree` that is not a tuple, list, mapping or dataclass."""
    if isinstance(tree, tuple | list):
        items: Iterable[Any] = tree
    elif isinstance(tree, Tensor) or not (isinstance(tree, Mapping) or _is_dataclass(tree)):
        yield tree
        return
    else:
        items = list((tree if isinstance(tree, Mapping) else _fields(tree)).values())
    for item in items:
        if item is None or isinstance(item, Tensor):  # most are, and a generator is slow to start
            yield item
        else:
            yield from leaves(item)


def tensors(tree: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(tree) if isinstance(leaf, Tensor))


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `change` to each tensor. Containers in which nothing changes keep their identity."""
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, tuple | list):
        items = [map_tensors(change, item) for item in tree]
        if all(new is old for new, old in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    mapping = isinstance(tree, MutableMapping)
    if not mapping and not _is_dataclass(tree):
        return tree
    result = tree
    for key, old in (tree if mapping else _fields(tree)).items():
        if (new := map_tensors(change, old)) is not old:
            result = copy.copy(tree) if result is tree else result
            if mapping:
                result[key] = new
            else:
                object.__setattr__(result, key, new)  # frozen dataclasses too
    return result


def _is_dataclass(value: Any) -> bool:
    if value is None:  # the compiler of torch 2.11 can't ask this of None
        return False
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
