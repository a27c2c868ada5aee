"""The entries of a parameter's optimizer state, on their way out of an optimizer and back in."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard, runtime_checkable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from isoshard.runtime import marks, subclasses, trees
from isoshard.sharding import from_local_values, is_sharded, local_values, origin_of

State = dict[str, Any]

# The entries of torch's optimizers that are one number, whatever the parameter's shape.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
_ON_HOST = frozenset({"step", "mu_product"})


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
class Held:
    """A `Stored` tensor that is at hand: whole, or with `cut_like_param`, this rank's part."""

    values: Tensor
    param: Tensor
    cut_like_param: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.param.shape if self.cut_like_param else self.values.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def read_like_param(self) -> Tensor:
        if self.cut_like_param:
            return self.values
        return marks.cut_out(self.values, marks.part_of(self.param))

    def read_whole(self) -> Tensor:
        return self.values


@dataclass(frozen=True)
class Deferred:
    """A saved value that only the ranks which need it read."""

    read: Callable[[], Any]


class Slot:
    """Where an optimizer keeps a parameter's state: under `proxy`, the tensor that it steps.

    `optimizer` is None on a rank that has no state for the parameter.
    """

    def __init__(self, param: Tensor, group: int, optimizer: Optimizer | None) -> None:
        self.param, self.proxy, self.group, self.optimizer = param, param, group, optimizer
        self.local = local_values(param) if is_sharded(param) else marks.local(param)

    @property
    def state(self) -> State:
        return {} if self.optimizer is None else self.optimizer.state.get(self.proxy, {})

    @state.setter
    def state(self, state: State) -> None:
        if self.optimizer is not None:
            self.optimizer.state.pop(self.proxy, None)
            if state:
                self.optimizer.state[self.proxy] = state

    def held(self) -> State:
        """The state, with a `Held` view for each tensor."""
        state = dict(self.state)
        for key, value in state.items():
            if is_ordinary(value):
                is_cut = self._is_cut(key, value)
                values = self._own_part(value) if is_cut else marks.local(value)
                state[key] = Held(values.detach(), self.param, is_cut)
        return state

    @torch.no_grad()
    def read(self, saved: Mapping[str, Any], options: Mapping[str, Any]) -> State:
        """A copy of `saved`, as the optimizer would hold it."""
        return {key: self._entry(key, entry, options) for key, entry in saved.items()}

    def _entry(self, key: str, entry: object, options: Mapping[str, Any]) -> Any:
        like = self.local
        if isinstance(entry, Deferred):
            entry = entry.read()
        if not isinstance(entry, Stored):
            return copied(entry if isinstance(entry, Tensor) else copy.deepcopy(entry), like.device)
        # torch's own optimizers keep state in the parameter's dtype. Others may keep master copies.
        is_stock = type(self.optimizer).__module__.startswith("torch.optim")
        dtype = like.dtype if is_stock and like.is_floating_point() else entry.dtype
        if _follows(key, entry.shape, self.param.shape):
            result = self._blank(dtype)
            self._own_part(result).copy_(self._read(entry))
            return result
        values = entry.read_whole()
        if values.ndim or key not in _COUNTERS:
            return values.to(like.device, dtype, copy=True)
        if key == "step" and options.get("fused"):
            return values.to(like.device, torch.float32, copy=True)
        on_host = key in _ON_HOST and not options.get("capturable")
        return values.to("cpu" if on_host else like.device, copy=True)

    def _is_cut(self, key: str, value: Tensor) -> bool:
        """Whether this entry is cut as the parameter is. Otherwise it must be whole."""
        alike = getattr(value, "placements", None) == getattr(self.proxy, "placements", None)
        is_cut = alike and _follows(key, value.shape, self.proxy.shape)
        if not isinstance(value, DTensor):
            return is_cut
        if not is_ordinary(marks.local(value)):
            problem = "quantized shard by shard"
        elif not (is_cut or all(each.is_replicate() for each in value.placements)):
            problem = "not cut as its parameter is"
        else:
            return is_cut
        raise ValueError(
            f"The optimizer's `{key}` is {problem}, so it has no form that another layout could "
            "load. Run this optimizer through isoshard.ShardedOptimizer."
        )

    def _blank(self, dtype: torch.dtype) -> Tensor:
        """An entry with a value for each element of the proxy."""
        blank = torch.empty_like(self.local, dtype=dtype, requires_grad=False)
        return from_local_values(blank, self.proxy) if isinstance(self.proxy, DTensor) else blank

    def _own_part(self, tensor: Tensor) -> Tensor:
        return marks.local(tensor)

    def _read(self, entry: Stored) -> Tensor:
        return entry.read_like_param()


def restore(
    slots: Iterable[Slot],
    saved: Mapping[Tensor, Mapping[str, Any]],
    groups: Sequence[Mapping[str, Any]],
) -> None:
    """Replace the slots' state. If a read fails, nothing changes."""
    mine = [slot for slot in slots if slot.optimizer is not None]
    read = [slot.read(saved.get(slot.param, {}), groups[slot.group]) for slot in mine]
    for slot, state in zip(mine, read, strict=True):
        slot.state = state


def is_ordinary(value: object) -> TypeGuard[Tensor]:
    """Whether this is a tensor that may be cut. Quantized state is kept whole, as it is."""
    return isinstance(value, Tensor) and not subclasses.is_wrapper(value)


def copied(value: Any, device: torch.device | str) -> Any:
    """`value`, with its tensors copied to `device`."""

    def copy_of(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True)

    return trees.map_tensors(lambda tensor: subclasses.map_inner(copy_of, tensor), value)


def label(param: Tensor) -> str:
    if origin := origin_of(param):
        return f"`{origin.name}`"
    return f"a parameter of shape {tuple(param.shape)}"


def require_elementwise(state: Mapping[str, object], param: Tensor) -> None:
    shape = tuple(param.shape)
    for key, entry in state.items():
        if isinstance(entry, Stored) and key not in _COUNTERS and tuple(entry.shape) != shape:
            raise ValueError(
                f"The saved `{key}` has shape {tuple(entry.shape)}, but is for {label(param)}. "
                "Load the state of the same optimizer class and parameters, in the same order."
            )


def _follows(key: str, shape: Sequence[int], param_shape: Sequence[int]) -> bool:
    """Whether an entry has a value for each element of its parameter."""
    return tuple(shape) == tuple(param_shape) and (bool(shape) or key not in _COUNTERS)
