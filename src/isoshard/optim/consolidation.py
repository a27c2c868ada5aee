"""State in the form of a stock optimizer's `state_dict`, out and in."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.layout.placement import Placement
from isoshard.optim.entries import Held, label
from isoshard.optim.pieces import Piece
from isoshard.optim.plan import Plan
from isoshard.optim.team import Team
from isoshard.runtime import internals, marks, trees
from isoshard.runtime.marks import this_rank
from isoshard.sharding import whole_of

# Parameters are consolidated about this many bytes at a time, to bound the copies in transit.
BATCH_BYTES = 64 << 20

State = dict[str, Any]


class StateView(MutableMapping[Any, Any]):
    """`optimizer.state`: the wrapped optimizers' own dicts, under the user's parameters."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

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
        return iter([*filter(self.__contains__, self._plan.pieces), *common_state(self._plan)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, key: Any, default: Any = None) -> Any:
        table, inner = self._find(key)
        return table.get(inner, default)

    def _find(self, key: Any) -> tuple[dict[Any, Any], Any]:
        if (piece := self._plan.pieces.get(key)) is None:
            return self._plan.optimizers[0].state, key
        if piece.optimizer is None:
            return _Elsewhere(), key
        return piece.optimizer.state, piece.proxy


class _Elsewhere(dict[Any, Any]):
    """The state of another rank's parameter, which reads as empty, as an unstepped one's does."""

    def __missing__(self, key: Any) -> State:
        return {}


@dataclass(frozen=True)
class InMemory:
    """A `Stored` tensor that is at hand: whole, or with `is_local`, this rank's part of it."""

    values: Tensor
    param: Tensor
    is_local: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(marks.global_shape(self.param) if self.is_local else self.values.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def read_like_param(self) -> Tensor:
        return (
            self.values if self.is_local else marks.cut_out(self.values, marks.part_of(self.param))
        )

    def read_whole(self) -> Tensor:
        return self.values


def common_state(plan: Plan) -> dict[Any, Any]:
    """What some optimizers keep in `state` under keys that are not parameters."""
    state = plan.optimizers[0].state
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def as_stored(piece: Piece) -> State:
    """A piece's present state, as another piece of the same parameter can read it."""
    return {
        key: InMemory(entry.values, piece.param, entry.cut_like_param)
        if isinstance(entry, Held)
        else entry
        for key, entry in piece.held().items()
    }


def from_stock(piece: Piece, state: Mapping[str, Any]) -> State:
    """A stock optimizer's entries, from one process or from this layout, as `Stored` ones."""
    param = piece.param

    def stored(values: Tensor) -> InMemory:
        sliced = marks.split_of(param) is not None and values.shape == param.shape
        if not (isinstance(values, DTensor) or sliced):
            return InMemory(values, param, is_local=False)
        if marks.local(values).shape != piece.local.shape:
            raise ValueError(
                f"The state of {label(param)} was sharded in another way than the parameter is. "
                "Load a consolidated state_dict, or use isoshard.save and isoshard.load."
            )
        if piece.owner is None:
            return InMemory(marks.local(values), param, is_local=True)
        joined = whole_of(param, values)
        return InMemory(joined if piece.optimizer else joined.to("meta"), param, is_local=False)

    return {key: stored(x) if isinstance(x, Tensor) else x for key, x in state.items()}


def as_stock(piece: Piece) -> State:
    """What a stock optimizer would have on this rank, for a piece without an owner."""

    def plain(entry: Held) -> Tensor:
        if not (entry.cut_like_param and isinstance(piece.param, DTensor)):
            return entry.values
        return internals.wrap_local(entry.values, internals.dtensor_spec(piece.param))

    return {key: plain(x) if isinstance(x, Held) else x for key, x in piece.held().items()}


def consolidate(plan: Plan, rank: int) -> dict[Any, Any]:
    """On `rank`, a copy on the host of the state that one process would have."""
    state = copy.deepcopy(common_state(plan))
    shared: dict[Team, list[Piece]] = {}
    for piece in plan.pieces.values():
        if rank not in piece.placement.ranks:
            continue
        if len(piece.placement.ranks) > 1:
            shared.setdefault(plan.team_of(piece.placement), []).append(piece)
        else:
            state[piece.param] = _joined(piece.placement, {rank: _on_host(piece)})
    plan.meet(f"consolidate_state_dict(to={rank})", shared)
    for team, pieces in shared.items():
        for batch in _batches(pieces):
            mine = [_on_host(piece) if _reports(piece, rank) else {} for piece in batch]
            reports = team.collect(mine, rank)
            for index, piece in enumerate(batch) if reports else ():
                parts = {peer: each[index] for peer, each in reports.items() if each[index]}
                state[piece.param] = _joined(piece.placement, parts)
    order = [*plan.pieces, *common_state(plan)]
    return {key: state[key] for key in order if not isinstance(key, Tensor) or state.get(key)}


def _reports(piece: Piece, receiver: int) -> bool:
    return piece.owner is not None or this_rank() in piece.placement.sources(receiver)


def _on_host(piece: Piece) -> State:
    return trees.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), piece.held())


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


def _batches(pieces: list[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += torch.Size(piece.placement.shape).numel() * piece.local.itemsize
        if size >= BATCH_BYTES or piece is pieces[-1]:
            yield batch
            batch, size = [], 0
