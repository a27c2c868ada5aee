"""Converting state to and from the form that a stock optimizer's `state_dict` has."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.layout.placement import Placement
from isoshard.optim.bindings import Binding
from isoshard.optim.entries import Held, InMemory, copied, is_ordinary, label
from isoshard.optim.stepper import Stepper, holders_of
from isoshard.runtime import marks
from isoshard.runtime.marks import this_rank
from isoshard.sharding import from_local_values, whole_of
from isoshard.transport import Group

# Parameters are consolidated about this many bytes at a time, to bound the copies in transit.
BATCH_BYTES = 64 << 20

State = dict[str, Any]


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
        if binding.optimizer is None:
            return _Elsewhere(), key
        return binding.optimizer.state, binding.proxy


class _Elsewhere(dict[Any, Any]):
    """The state of another rank's parameter, which reads as empty, as an unstepped one's does."""

    def __missing__(self, key: Any) -> State:
        return {}


def common_state(stepper: Stepper) -> dict[Any, Any]:
    """What some optimizers keep in `state` under keys that are not parameters."""
    state = stepper.optimizers[0].state
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def from_stock(binding: Binding, state: Mapping[str, Any]) -> State:
    """A stock optimizer's entries, from one process or from this layout, as `Stored` ones."""
    param = binding.param

    def stored(values: Tensor) -> InMemory:
        if not isinstance(values, DTensor):
            return InMemory(values, param, is_local=False)
        if marks.local(values).shape != binding.local.shape:
            raise ValueError(
                f"The state of {label(param)} was sharded in another way than the parameter is. "
                "Load a consolidated state_dict, or use isoshard.save and isoshard.load."
            )
        if binding.owner is None:
            return InMemory(marks.local(values), param, is_local=True)
        joined = whole_of(param, values)
        return InMemory(joined if binding.optimizer else joined.to("meta"), param, is_local=False)

    return {key: stored(x) if is_ordinary(x) else x for key, x in state.items()}


def as_stock(binding: Binding) -> State:
    """What a stock optimizer would have on this rank, for a binding without an owner."""

    def plain(entry: Held) -> Tensor:
        if not (entry.cut_like_param and isinstance(binding.param, DTensor)):
            return entry.values
        return from_local_values(entry.values, binding.param)

    return {key: plain(x) if isinstance(x, Held) else x for key, x in binding.held().items()}


def consolidate(stepper: Stepper, rank: int) -> dict[Any, Any]:
    """On `rank`, a copy on the host of the state that one process would have."""
    state = copy.deepcopy(common_state(stepper))
    shared: dict[Group, list[Binding]] = {}
    for binding in stepper.bindings.values():
        if rank not in binding.placement.ranks:
            continue
        if len(binding.placement.ranks) > 1:
            shared.setdefault(holders_of(binding.placement), []).append(binding)
        else:
            state[binding.param] = _joined(binding.placement, {rank: _on_host(binding)})
    stepper.meet(f"consolidate_state_dict(to={rank})", shared)
    for holders, bindings in shared.items():
        for batch in _batches(bindings):
            mine = [_on_host(binding) if _must_send(binding, rank) else {} for binding in batch]
            reports = dict(
                zip(holders.ranks, holders.gather_to(mine, holders.ranks.index(rank)), strict=False)
            )
            for index, binding in enumerate(batch) if reports else ():
                parts = {peer: each[index] for peer, each in reports.items() if each[index]}
                state[binding.param] = _joined(binding.placement, parts)
    order = [*stepper.bindings, *common_state(stepper)]
    return {key: state[key] for key in order if not isinstance(key, Tensor) or state.get(key)}


def _must_send(binding: Binding, receiver: int) -> bool:
    return binding.owner is not None or this_rank() in binding.placement.sources(receiver)


def _on_host(binding: Binding) -> State:
    return copied(binding.held(), "cpu")


def _joined(placement: Placement, parts: Mapping[int, State]) -> State:
    state: State = {}
    for rank, part in parts.items():
        for key, entry in part.items():
            if not isinstance(entry, Held):
                state[key] = entry
            elif not (entry.cut_like_param and placement.is_cut):
                state[key] = entry.values
            else:
                if key not in state:
                    state[key] = entry.values.new_empty(entry.shape)
                for box, index in placement.part(rank).boxes():
                    state[key][box.slices] = entry.values[index]
    return state


def _batches(bindings: list[Binding]) -> Iterator[list[Binding]]:
    batch, size = [], 0
    for binding in bindings:
        batch.append(binding)
        size += torch.Size(binding.placement.shape).numel() * binding.local.itemsize
        if size >= BATCH_BYTES or binding is bindings[-1]:
            yield batch
            batch, size = [], 0
