"""What optimizers and checkpoints may ask of the engine, in terms of parameters only."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.layout.placement import Division, Placement
from isoshard.parallel.weights import Replaced
from isoshard.runtime import internals, marks
from isoshard.runtime.absent import holder_of
from isoshard.sharding.module.managed import managed_param, managed_params, state_of
from isoshard.sharding.module.parameter import Retired
from isoshard.tensor import ShardedTensor, adopt, rows


class Origin(NamedTuple):
    """What `shard` knows of a parameter, and its DTensor does not."""

    name: str
    strides: tuple[int, ...]  # before it was sharded
    exact: bool


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a parameter of a live model from `shard`, at any stage."""
    return state_of(tensor) is not None


def is_spread(tensor: Tensor) -> bool:
    """Whether ranks hold parts of one tensor. Otherwise each has its own, which may differ."""
    cut = is_sharded(tensor) or isinstance(tensor, DTensor)
    return cut or holder_of(tensor) is not None


def is_foreign(param: Tensor) -> bool:
    """Whether this is a DTensor that is neither a slice nor of a live model from `shard`."""
    if not isinstance(param, DTensor) or is_sharded(param):
        return False
    return rows.is_sharded(rows.spec_of(param))


def gradient_of(param: Tensor) -> Tensor | None:
    """`.grad` or its local tensor, for callers that have turned overrides off."""
    leaf = marks.local(param) if type(param) is ShardedTensor and rows.is_slice(param) else param
    return leaf.grad


def origin_of(param: Tensor) -> Origin | None:
    if (managed := managed_param(param)) is None:
        return None
    return Origin(managed.name, managed.state.strides, managed.config.settings.exact)


def as_parameter(value: Any, *, refuse_stale: bool = False) -> Any:
    """The sharded parameter that `value` stands for, or else `value`.

    A module may hold the unsharded form, and user code one that it took before calling `shard`.
    """
    if refuse_stale and isinstance(value, Retired | Replaced):
        value.detach()  # type: ignore[union-attr]  # raises, with the remedy
    state = state_of(value) if isinstance(value, Tensor) else None
    return value if state is None else state.param


def local_values(tensor: Tensor) -> Tensor:
    """This rank's values, detached. A sharded parameter's are one object until they move."""
    state = state_of(tensor)
    return marks.local(tensor).detach() if state is None else state.local


def from_local_values(values: Tensor, like: DTensor) -> Tensor:
    """This rank's `values`, as its part of a tensor that is placed as `like` is."""
    spec = internals.dtensor_spec(like)
    if rows.is_labelled(spec):
        return adopt(rows.from_rows(values, spec))
    spec = internals.new_spec(spec.mesh, spec.placements, spec.shape, spec.stride, values.dtype)
    return internals.wrap_local(values, spec)


def placement_of(param: Tensor, replicas: tuple[int, ...]) -> Placement:
    """A parameter that is neither sharded nor tensor-parallel is whole on each of `replicas`.

    A pipeline's parameter, which this rank must hold, is placed on its own stage's ranks.
    """
    managed, split, holder = managed_param(param), marks.split_of(param), holder_of(param)
    shape = tuple(param.shape)
    if managed is None:
        if split is None:
            return Placement(shape, holder.peers if holder else replicas)
        return Placement(
            shape, split.ranks, (Division(split.dim, len(split.ranks), 1, split.spans),)
        )
    topology, divisions = managed.config.topology, []
    grid = topology.grid
    if split is not None:
        peers = grid.along(marks.this_rank(), lambda axis: axis.name == "tensor")
        if set(peers) != set(split.ranks):
            raise ValueError(
                f"`{managed.name}` is tensor-parallel over ranks that are not the tensor axis of "
                "the mesh given to `shard`. Give both calls the same whole isoshard.mesh(...)."
            )
        spans = tuple(split.spans[split.ranks.index(peer)] for peer in peers)
        divisions.append(Division(split.dim, len(peers), grid.stride(peers), spans))
    if (parts := managed.state.cut.parts) > 1:
        divisions.append(Division(0, parts, grid.stride(topology.shard_ranks)))
    return Placement(shape, holder.peers if holder else grid.ranks, tuple(divisions))


def by_placement(params: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group parameters that have one dtype and are spread over the same ranks in the same way."""
    groups: dict[object, list[Tensor]] = {}
    with internals.without_overrides():
        for param in params:
            managed, split = managed_param(param), marks.split_of(param)
            ours = managed and (managed.config, managed.state.cut.parts)
            where = ours or isinstance(param, DTensor)
            stage = (holder := holder_of(param)) and (holder.place, id(holder.everyone))
            groups.setdefault((where, split and split.ranks, stage, param.dtype), []).append(param)
    return list(groups.values())


def representatives(params: Iterable[Tensor]) -> list[Tensor]:
    """A few sharded parameters, which serve for all in `before_write` and in the calls below.

    When any parameter's local values move, those of one of these do too.
    """
    found = managed_params(params)
    return list({(m.config, m.has_bucket and m.bucket): m.state.param for m in found}.values())


def complete_gradients(call: str, params: Iterable[Tensor]) -> None:
    """Reduce the gradients that `no_sync` held back. Raises inside a block."""
    for managed in {each.session: each for each in managed_params(params)}.values():
        managed.complete_gradient()
        if block := managed.session.block:
            raise RuntimeError(
                f"{call} was called inside `{block}`, where gradients are incomplete and other "
                "ranks may be reading the weights. Call it after the block."
            )


def open_block(params: Iterable[Tensor]) -> str | None:
    """The name of a `with` block or loop, such as `microbatches`, that is using these weights."""
    for managed in managed_params(params):
        if (block := managed.open_block()) or managed.suppliers.editor:
            return block or "gathered"
    return None
