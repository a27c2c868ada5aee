"""The entries of a parameter's optimizer state, on their way out of an optimizer and back in."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard, runtime_checkable

import torch
from torch import Tensor

from isoshard.runtime import marks, subclasses, trees
from isoshard.sharding import origin_of

# The entries of torch's optimizers that are one number, whatever the parameter's shape.
COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
_ON_HOST = frozenset({"step", "mu_product"})


@dataclass
class Held:
    """What this rank has of a state tensor whose shape in one process is `shape`.

    With `cut_like_param`, `values` is a view of this rank's part, cut as the parameter is.
    Otherwise it is the whole tensor.
    """

    values: Tensor
    shape: tuple[int, ...]
    cut_like_param: bool


@runtime_checkable
class Stored(Protocol):
    """A state tensor that can be read in part. `shape` is the one it has in one process."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read_like_param(self) -> Tensor:
        """This rank's part. Only if `shape` is the parameter's."""

    def read_whole(self) -> Tensor: ...


@dataclass(frozen=True)
class InMemory:
    """A `Stored` tensor that is at hand: whole, or with `is_local`, this rank's part of it."""

    values: Tensor
    param: Tensor
    is_local: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.param.shape if self.is_local else self.values.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def read_like_param(self) -> Tensor:
        return (
            self.values if self.is_local else marks.cut_out(self.values, marks.part_of(self.param))
        )

    def read_whole(self) -> Tensor:
        return self.values


@dataclass(frozen=True)
class Deferred:
    """A saved value that only the ranks which need it read."""

    read: Callable[[], Any]


def is_ordinary(value: object) -> TypeGuard[Tensor]:
    """Whether this is a tensor that may be cut. Quantized state is kept whole, as it is."""
    return isinstance(value, Tensor) and not subclasses.is_wrapper(value)


def copied(value: Any, device: torch.device | str) -> Any:
    """`value`, with its tensors copied to `device`."""

    def copy_of(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True)

    return trees.map_tensors(lambda tensor: subclasses.map_inner(copy_of, tensor), value)


def follows_param(key: str, shape: tuple[int, ...], param_shape: tuple[int, ...]) -> bool:
    """Whether an entry has a value for each element of its parameter."""
    return tuple(shape) == tuple(param_shape) and (bool(shape) or key not in COUNTERS)


def label(param: Tensor) -> str:
    if origin := origin_of(param):
        return f"`{origin.name}`"
    return f"a parameter of shape {tuple(param.shape)}"


def require_elementwise(state: Mapping[str, object], param: Tensor) -> None:
    shape = tuple(param.shape)
    for key, entry in state.items():
        if isinstance(entry, Stored) and key not in COUNTERS and tuple(entry.shape) != shape:
            raise ValueError(
                f"The saved `{key}` has shape {tuple(entry.shape)}, but is for {label(param)}. "
                "Load the state of the same optimizer class and parameters, in the same order."
            )


def held_whole(value: object) -> object:
    if not is_ordinary(value):
        return value
    return Held(value.detach(), tuple(value.shape), cut_like_param=False)


def dtype_for(optimizer: object, stored: Stored, like: Tensor) -> torch.dtype:
    """torch's own optimizers keep state in the parameter's dtype. Others may keep master copies."""
    stock = type(optimizer).__module__.startswith("torch.optim")
    return like.dtype if stock and like.is_floating_point() else stored.dtype


def read_whole(
    optimizer: object, group: Mapping[str, Any], key: str, entry: object, like: Tensor
) -> Any:
    """A copy of an entry that is not cut, in the form that `optimizer` keeps for `like`."""
    if isinstance(entry, Deferred):
        entry = entry.read()
    if not isinstance(entry, Stored):
        return copied(entry if isinstance(entry, Tensor) else copy.deepcopy(entry), like.device)
    values = entry.read_whole()
    if values.ndim or key not in COUNTERS:
        return values.to(like.device, dtype_for(optimizer, entry, like), copy=True)
    if key == "step" and group.get("fused"):
        return values.to(like.device, torch.float32, copy=True)
    on_host = key in _ON_HOST and not group.get("capturable")
    return values.to("cpu" if on_host else like.device, copy=True)
