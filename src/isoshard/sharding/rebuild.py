"""Changes that give parameters new memory: `.to(dtype)`, leaving `meta`, and `deepcopy`."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isoshard.runtime import internals, marks
from isoshard.runtime.device import init
from isoshard.runtime.marks import CLAIM, SLOT
from isoshard.sharding.engine import Engine, engines_of
from isoshard.sharding.slot import Slot, slot_of


def slots_of(module: nn.Module) -> list[Slot]:
    found = (slot_of(param) for param in module.parameters())
    return list(dict.fromkeys(slot for slot in found if slot is not None))


def hide_weights(module: nn.Module) -> None:
    """Put shards back where torch's API leaves whole weights between passes."""
    for slot in slots_of(module):
        if (bucket := slot.bucket()) is not None and bucket.shown:
            bucket.hide()


def rebuild(changed: Mapping[Slot, Tensor | None], call: str) -> None:
    """Rehouse the engines of these slots, whose dtype or strides the caller has changed.

    A slot's new rows are given, or None to keep them. Gradients and the parameter objects stay.
    """
    engines = {engine for slot in changed if (engine := slot.engine()) is not None}
    for engine in sorted(engines, key=lambda engine: engine.number):
        engine.session.meet(call)
        if engine.session.block or any(bucket.pins for bucket in engine.buckets):
            raise RuntimeError(
                f"{call} can't be called inside `{engine.session.block or 'gathered'}`."
            )
        engine.session.flush()
        gradients = {slot: slot.param.grad for slot in engine.slots}
        engine.build(lambda slot: slot.local if changed.get(slot) is None else changed[slot])
        for slot, gradient in gradients.items():
            if gradient is not None:
                local = torch.empty_like(slot.local).copy_(marks.local(gradient))
                slot.param.grad = internals.wrap_local(local, internals.dtensor_spec(slot.plain))
    marks.announce_move()


def convert(
    module: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> nn.Module:
    """`module.to(...)` and its kin. They convert small stand-ins, which show what was asked."""
    session = vars(module)[CLAIM].engine.session
    if session.converting:
        return original(*args, **kwargs)
    hide_weights(module)
    slots = slots_of(module)
    before = {slot: _stand_in(slot) for slot in slots}
    strides = {slot: stand_in.stride() for slot, stand_in in before.items()}
    tables = {id(internals.parameter_table(each)) for each in module.modules()}
    sites = [(slot, *site) for slot in slots for site in slot.sites if id(site[0]) in tables]
    previous = [table[key] for _, table, key in sites]
    for slot, table, key in sites:
        table[key] = before[slot]
    session.converting = True
    try:
        original(*args, **kwargs)
        after = {slot: table[key] for slot, table, key in sites}
    finally:
        session.converting = False
        for (_, table, key), tensor in zip(sites, previous, strict=True):
            table[key] = tensor
    for slot, result in after.items():
        _check_device(slot, result.device)
    changed = [
        slot
        for slot, result in after.items()
        if (result.dtype, result.is_meta, result.stride())
        != (slot.dtype, slot.is_meta, strides[slot])
    ]
    for slot in changed:
        result = after[slot]
        slot.dtype, slot.is_meta = result.dtype, result.is_meta
        if result.stride() != strides[slot]:
            slot.strides = result.stride()
    rebuild(dict.fromkeys(changed), "a conversion of the model")
    return module


def allocate(model: nn.Module) -> None:
    """Give zeroed memory to whatever is on `meta`, keeping ties and all other values."""
    device = init()
    on_meta = [slot for slot in slots_of(model) if slot.is_meta]
    for slot in on_meta:
        slot.is_meta = False
    rebuild(dict.fromkeys(on_meta), "the allocation of a model")
    for param in model.parameters():
        if param.is_meta:
            real = nn.Parameter(torch.zeros_like(param, device=device), param.requires_grad)
            vars(real).update(vars(param))
            torch.utils.swap_tensors(param, real)
    made: dict[Tensor, Tensor] = {}
    for table in map(internals.buffer_table, model.modules()):
        for key, buffer in table.items():
            if buffer is not None and buffer.is_meta:
                table[key] = made.setdefault(buffer, torch.zeros_like(buffer, device=device))


def load_state_dict(
    module: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """With `assign=True` torch replaces parameters. Take their values, and put ours back."""
    hide_weights(module)
    sites = [
        (slot, table, key, table[key]) for slot in slots_of(module) for table, key in slot.sites
    ]
    assigned: dict[Slot, Tensor] = {}
    try:
        return original(*args, **kwargs)
    finally:
        for slot, table, key, before in sites:
            if table[key] is not before:
                assigned[slot], table[key] = table[key].detach(), before
        rows: dict[Slot, Tensor | None] = {}
        for slot, value in assigned.items():
            slot.dtype, slot.is_meta = value.dtype, value.is_meta
            if isinstance(value, DTensor):
                mesh = slot.plain.device_mesh
                rows[slot] = marks.local(value.redistribute(mesh, slot.route.placements))
            else:
                rows[slot] = slot.own_rows(value)
        rebuild(rows, "load_state_dict(assign=True)")


def copy_model(
    model: nn.Module, memo: dict[int, Any], detached: Callable[[nn.Module], Any]
) -> tuple[nn.Module, Iterator[Engine]]:
    """A deep copy, sharded alike, that never has a whole weight. Attach each engine in turn."""
    engines = engines_of(model)
    for session in dict.fromkeys(engine.session for engine in engines):
        session.meet("copy.deepcopy(model)")
    sources: dict[int, Slot] = {}
    for slot in slots_of(model):
        shell = torch.empty_strided(slot.shape, slot.strides, dtype=slot.dtype, device="meta")
        blank = memo[id(slot.param)] = memo[id(slot.leaf)] = nn.Parameter(shell, slot.trainable)
        vars(blank).update({key: value for key, value in slot.attributes.items() if key != SLOT})
        sources[id(blank)] = slot
    inside = set(model.modules())
    members = {e: [entry for entry in e.members() if entry[0] in inside] for e in engines}
    with detached(model):
        copied = copy.deepcopy(model, memo)
    return copied, (_copy_engine(engine, members[engine], memo, sources) for engine in engines)


def _copy_engine(
    engine: Engine, members: list[Any], memo: dict[int, Any], sources: dict[int, Slot]
) -> Engine:
    children = {child for module, _, _ in members for child in module.children()}
    roots = [memo[id(module)] for module, _, _ in members if module not in children]
    precisions = {
        memo[id(module)]: unit.precision
        for module, unit, starts_unit in members
        if starts_unit or module not in children
    }
    ignored = {
        param
        for root in roots
        for param in root.parameters()
        if id(param) not in sources and slot_of(param) is None
    }
    twin = Engine(roots, list(precisions), precisions, ignored, engine.topology, engine.settings)
    twin.controls = dataclasses.replace(engine.controls, prefetch={})
    twin.shows_weights, twin.is_outermost = engine.shows_weights, engine.is_outermost
    origins = {slot: sources[id(blank)] for slot, blank in twin.originals.items()}
    for slot, origin in origins.items():
        slot.is_meta = origin.is_meta
    twin.take_over(lambda slot, blank: origins[slot].local)
    return twin


def _stand_in(slot: Slot) -> nn.Parameter:
    shape = (min(slot.shape[0], 2), *slot.shape[1:]) if slot.shape else ()
    small = torch.empty_strided(shape, slot.cut.strides, dtype=slot.dtype, device=slot.local.device)
    return nn.Parameter(small, requires_grad=False)


def _check_device(slot: Slot, device: torch.device) -> None:
    engine = slot.engine()
    if engine and device not in (
        engine.topology.device,
        engine.storage_device,
        torch.device("meta"),
    ):
        raise RuntimeError(
            f"`{slot.name}` is sharded on {engine.topology.device}, and can't move to {device}. "
            "Use isoshard.full_state_dict for a copy, or shard with offload=True."
        )
