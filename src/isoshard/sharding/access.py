"""What optimizers and checkpoints may ask of the engine, in terms of parameters only."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isoshard.layout.placement import Division, Placement
from isoshard.runtime import internals, marks
from isoshard.sharding.engine import Engine
from isoshard.sharding.parameter import Retired
from isoshard.sharding.slot import slot_of


class Origin(NamedTuple):
    """What `shard` knows of a parameter, and its DTensor does not."""

    name: str
    strides: tuple[int, ...]  # before it was sharded
    exact: bool


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a parameter of a live model from `shard`, at any stage."""
    return slot_of(tensor) is not None


def is_spread(tensor: Tensor) -> bool:
    """Whether ranks hold parts of one tensor. Otherwise each has its own, which may differ."""
    return is_sharded(tensor) or isinstance(tensor, DTensor) or marks.split_of(tensor) is not None


def origin_of(param: Tensor) -> Origin | None:
    if (slot := slot_of(param)) is None or (engine := slot.engine()) is None:
        return None
    return Origin(slot.name, slot.strides, engine.settings.exact)


def as_parameter(value: Any, *, refuse_stale: bool = False) -> Any:
    """The sharded parameter that `value` stands for, or else `value`.

    A module may hold the unsharded form, and user code one that it took before calling `shard`.
    """
    if refuse_stale and type(value) is Retired:
        value.detach()  # raises, with the remedy
    slot = slot_of(value) if isinstance(value, Tensor) else None
    return value if slot is None else slot.param


def local_values(tensor: Tensor) -> Tensor:
    """This rank's values, detached. A sharded parameter's are one object until they move."""
    slot = slot_of(tensor)
    return marks.local(tensor).detach() if slot is None else slot.local


def placement_of(param: Tensor, replicas: tuple[int, ...]) -> Placement:
    """A parameter that is neither sharded nor tensor-parallel is whole on each of `replicas`."""
    slot, split = slot_of(param), marks.split_of(param)
    shape = tuple(marks.global_shape(param))
    if slot is None or (engine := slot.engine()) is None:
        if split is None:
            return Placement(shape, replicas)
        return Placement(
            shape, split.ranks, (Division(split.dim, len(split.ranks), 1, split.spans),)
        )
    ranks, slices = engine.topology.all_ranks, engine.topology.sizes["tensor"]
    divisions = []
    if split is not None:
        first = ranks.index(marks.this_rank()) // slices * slices
        peers = ranks[first : first + slices]
        if set(peers) != set(split.ranks):
            raise ValueError(
                f"`{slot.name}` is tensor-parallel over ranks that are not the tensor axis of the "
                "mesh given to `shard`. Give both calls the same whole isoshard.mesh(...)."
            )
        spans = tuple(split.spans[split.ranks.index(peer)] for peer in peers)
        divisions.append(Division(split.dim, slices, 1, spans))
    if slot.cut.parts > 1:
        divisions.append(Division(0, slot.cut.parts, slices))
    return Placement(shape, ranks, tuple(divisions))


def by_placement(params: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group parameters that have one dtype and are spread over the same ranks in the same way."""
    groups: dict[object, list[Tensor]] = {}
    with internals.without_overrides():
        for param in params:
            slot, split = slot_of(param), marks.split_of(param)
            where = isinstance(param, DTensor) if slot is None else (slot.engine, slot.cut.parts)
            groups.setdefault((where, split and split.ranks, param.dtype), []).append(param)
    return list(groups.values())


def representatives(params: Iterable[Tensor]) -> list[Tensor]:
    """A few sharded parameters, which serve for all in `before_write` and in the calls below.

    When any parameter's local values move, those of one of these do too.
    """
    slots = filter(None, map(slot_of, params))
    return list({(slot.engine, slot.bucket()): slot.param for slot in slots}.values())


def complete_gradients(call: str, params: Iterable[Tensor]) -> None:
    """Reduce the gradients that `no_sync` kept back. Raises inside a block."""
    for engine, param in _engines(params).items():
        param.grad  # noqa: B018 (the read is what completes it)
        if block := engine.session.block:
            raise RuntimeError(
                f"{call} was called inside `{block}`, where gradients are incomplete and other "
                "ranks may be reading the weights. Call it after the block."
            )


def open_block(params: Iterable[Tensor]) -> str | None:
    """The name of a `with` block or loop, such as `microbatches`, that is using these weights."""
    for slot in filter(None, map(slot_of, params)):
        engine, bucket = slot.engine(), slot.bucket()
        if engine and (engine.session.block or engine.session.editor or (bucket and bucket.pins)):
            return engine.session.block or "gathered"
    return None


def unsharded_attributes(module: nn.Module) -> dict[str, Any]:
    """`vars(module)` without what `shard` added."""
    claim = vars(module).get(marks.CLAIM)
    added = {marks.CLAIM, *(claim.wrappers if claim else ())}
    return {key: value for key, value in vars(module).items() if key not in added}


def _engines(params: Iterable[Tensor]) -> dict[Engine, Tensor]:
    slots = filter(None, map(slot_of, params))
    return {engine: slot.param for slot in slots if (engine := slot.engine()) is not None}
