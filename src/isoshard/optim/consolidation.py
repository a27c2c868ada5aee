"""Converting state to and from the form that a stock optimizer's `state_dict` has."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.optim.bindings import Binding
from isoshard.optim.entries import Held, State, copied, is_ordinary, label
from isoshard.optim.stepper import Stepper, holders_of
from isoshard.runtime import marks
from isoshard.runtime.marks import this_rank
from isoshard.sharding import from_local_values, whole_of


class StateView(MutableMapping[Any, Any]):
    """`optimizer.state`: the wrapped optimizers' own dicts, under the user's parameters."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def __getitem__(self, key: Any) -> Any:
        table, inner = self._find(key)
        return table[inner]

    def __setitem__(self, key: Any, value: Any) -> None:
        table, inner = self._find(key)
        table[inner] = value

    def __delitem__(self, key: Any) -> None:
        table, inner = self._find(key)
        del table[inner]

    def __contains__(self, key: Any) -> bool:
        table, inner = self._find(key)
        return inner in table

    def __iter__(self) -> Iterator[Any]:
        return iter(
            [*filter(self.__contains__, self._stepper.bindings), *common_state(self._stepper)]
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, key: Any, default: Any = None) -> Any:
        table, inner = self._find(key)
        return table.get(inner, default)

    def _find(self, key: Any) -> tuple[dict[Any, Any], Any]:
        if (binding := self._stepper.bindings.get(key)) is None:
            return self._stepper.optimizers[0].state, key
        if binding.optimizer is None:  # it reads as empty, as an unstepped parameter's does
            return defaultdict(dict), key
        return binding.optimizer.state, binding.proxy


def common_state(stepper: Stepper) -> dict[Any, Any]:
    """What some optimizers keep in `state` under keys that are not parameters."""
    state = stepper.optimizers[0].state
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def from_stock(binding: Binding, state: Mapping[str, Any]) -> State:
    """A stock optimizer's entries, from one process or from this layout, as `Stored` ones."""
    param = binding.param

    def stored(values: Tensor) -> Held:
        if not isinstance(values, DTensor):
            return Held(values, param)
        if marks.local(values).shape != binding.local.shape:
            raise ValueError(
                f"The state of {label(param)} was sharded in another way than the parameter is. "
                "Load a consolidated state_dict, or use isoshard.save and isoshard.load."
            )
        if binding.owner is None:
            return Held(marks.local(values), param, cut_like_param=True)
        joined = whole_of(param, values)
        return Held(joined if binding.optimizer else joined.to("meta"), param)

    return {key: stored(x) if is_ordinary(x) else x for key, x in state.items()}


def as_stock(binding: Binding) -> State:
    """What a stock optimizer would have on this rank, if it has any state."""

    def plain(entry: Held) -> Tensor:
        if not (entry.cut_like_param and isinstance(binding.param, DTensor)):
            return entry.values
        return from_local_values(entry.values, binding.param)

    return {key: plain(x) if isinstance(x, Held) else x for key, x in binding.held().items()}


@torch.no_grad()
def consolidate(stepper: Stepper, rank: int) -> dict[Any, Any]:
    """On `rank`, a copy on the host of the state that one process would have."""
    bindings = [each for each in stepper.bindings.values() if rank in each.placement.ranks]
    shared = (holders_of(each.placement) for each in bindings if len(each.placement.ranks) > 1)
    stepper.meet(f"consolidate_state_dict(to={rank})", dict.fromkeys(shared))
    state = {}
    for binding in bindings:  # one at a time, to bound the copies in transit
        entries = as_stock(binding)
        if binding.owner is None:
            for key, value in entries.items():
                if isinstance(value, DTensor):
                    entries[key] = whole_of(binding.param, value)
        elif binding.owner != rank:
            holders = holders_of(binding.placement)
            reports = holders.gather_to(copied(entries, "cpu"), holders.ranks.index(rank))
            entries = next(filter(None, reports), {})
        if entries and rank == this_rank():
            state[binding.param] = copied(entries, "cpu")
    return state | copy.deepcopy(common_state(stepper))
