"""Changes that give parameters new memory: `.to(...)`, leaving `meta`, and `deepcopy`."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isoshard.runtime import internals, marks
from isoshard.runtime.device import init, leave_meta
from isoshard.runtime.wrapping import Call
from isoshard.sharding.core.param import ParamSpec, ParamState
from isoshard.sharding.module.engine import Engine, engine_of, engines_of
from isoshard.sharding.module.managed import ManagedParam, managed_param, managed_params
from isoshard.sharding.module.partition import Partition
from isoshard.tensor import ShardedTensor
from isoshard.tensor.rows import is_slice, own_rows, require_own_rows


def unexpose(module: nn.Module) -> list[ManagedParam]:
    """Make sure that the module holds its sharded parameters, and return them."""
    params = managed_params(module.parameters())
    for managed in params:
        managed.unexpose()
    return params


def rebuild(
    call: str, specs: Mapping[ManagedParam, ParamSpec], rows: Mapping[ParamState, Tensor]
) -> None:
    """Give these parameters new specs, and any new rows. Their gradients are kept."""
    by_state = {managed.state: spec for managed, spec in specs.items()}
    for engine in sorted(dict.fromkeys(map(engine_of, specs)), key=lambda e: e.config.number):
        engine.session.meet(call)
        if block := next(filter(None, (managed.open_block() for managed in engine.params)), None):
            raise RuntimeError(f"{call} can't be called inside `{block}`.")
        engine.session.flush()
        gradients = [managed.state.param.grad for managed in engine.params]
        engine.rebuild(by_state, rows)
        for managed, gradient in zip(engine.params, gradients, strict=True):
            if gradient is not None:
                state = managed.state
                local = torch.empty_like(state.local).copy_(marks.local(gradient))
                spec = internals.dtensor_spec(state.plain)
                state.param.grad = internals.wrap_local(local, spec, ShardedTensor)
        marks.announce_move()


def convert(module: nn.Module, original: Call, /, *args: Any, **kwargs: Any) -> nn.Module:
    """`module.to(...)` and its kin. They convert small stand-ins, which show what was asked."""
    params = unexpose(module)  # none, in the calls that `original` makes on children
    before = {managed: _stand_in(managed) for managed in params}
    strides = {managed: stand_in.stride() for managed, stand_in in before.items()}
    tables = {id(internals.parameter_table(each)) for each in module.modules()} if params else ()
    sites = [(m, table, key) for m in params for table, key in m.state.sites if id(table) in tables]
    previous = [table[key] for _, table, key in sites]
    for managed, table, key in sites:
        table[key] = before[managed]
    try:
        with _without_cudnn():
            original(*args, **kwargs)
        after = {managed: table[key] for managed, table, key in sites}
    finally:
        for (_, table, key), tensor in zip(sites, previous, strict=True):
            table[key] = tensor
    specs = {}
    for managed, result in after.items():
        state, restrided = managed.state, result.stride() != strides[managed]
        parked = _parks(managed, result.device)
        dtype = _stored_dtype(managed, result.dtype)
        changes = {"dtype": dtype, "is_meta": result.is_meta, "parked": parked}
        if restrided or any(getattr(state, name) != value for name, value in changes.items()):
            new_strides = result.stride() if restrided else state.strides
            specs[managed] = state.changed(strides=new_strides, **changes)
    rebuild("a conversion of the model", specs, {})
    return module


def park(model: nn.Module, *, parked: bool) -> None:
    """Move shards and their gradients to the host, or back."""
    moving = [managed for managed in unexpose(model) if managed.state.parked != parked]
    specs = {managed: managed.state.changed(parked=parked) for managed in moving}
    rebuild("to_host" if parked else "to_device", specs, {})


def allocate(model: nn.Module) -> None:
    """Give zeroed memory to whatever is on `meta`, keeping ties and all other values."""
    device = init()
    on_meta = [managed for managed in managed_params(model.parameters()) if managed.state.is_meta]
    rebuild("the allocation of a model", {m: m.state.changed(is_meta=False) for m in on_meta}, {})
    for param in model.parameters():
        if param.is_meta:
            leave_meta(param, device)
    made: dict[Tensor, Tensor] = {}
    for table in map(internals.buffer_table, model.modules()):
        for key, buffer in table.items():
            if buffer is not None and buffer.is_meta:
                table[key] = made.setdefault(buffer, torch.zeros_like(buffer, device=device))


def load_state_dict(
    module: nn.Module, original: Call, /, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    """With `assign=True` torch replaces parameters. Take their values, and put ours back."""
    sites = [(m, table, key, table[key]) for m in unexpose(module) for table, key in m.state.sites]
    # First, since DTensor's own operators swap a mesh for a cached one that compares equal.
    if sites and isinstance(state_dict, Mapping):
        for value in state_dict.values():
            if isinstance(value, DTensor):
                require_own_rows(*map(internals.dtensor_spec, (value, sites[0][0].state.plain)))
    try:
        return original(state_dict, *args, **kwargs)
    finally:
        specs, rows = {}, {}
        for managed, table, key, before in sites:
            if table[key] is not before:
                state, value, table[key] = managed.state, table[key].detach(), before
                specs[managed] = state.changed(dtype=value.dtype, is_meta=value.is_meta)
                if is_slice(value) and value.placements == state.plain.placements:
                    rows[state] = marks.local(value)
                elif state.sliced:
                    whole = value.full_tensor() if isinstance(value, DTensor) else value
                    rows[state] = own_rows(whole, internals.dtensor_spec(state.plain))
                elif isinstance(value, DTensor):
                    mesh = state.plain.device_mesh
                    rows[state] = marks.local(value.redistribute(mesh, state.route.placements))
                else:
                    rows[state] = state.own_rows(marks.local(value))
        rebuild("load_state_dict(assign=True)", specs, rows)


def copy_model(
    model: nn.Module, memo: dict[int, Any], detached: Callable[[nn.Module], Any]
) -> tuple[nn.Module, Iterator[Engine]]:
    """A deep copy, sharded alike, that never has a whole weight. Attach each engine in turn."""
    engines = engines_of(model)
    for session in dict.fromkeys(engine.session for engine in engines):
        session.meet("copy.deepcopy(model)")
    sources: dict[int, ParamState] = {}
    for state in (managed.state for managed in managed_params(model.parameters())):
        if managed_param(memo.get(id(state.param))) is not None:  # with another module
            continue
        if id(state.param) in memo:
            raise RuntimeError(
                f"copy.deepcopy reached `{state.name}` before its model, as through an optimizer, "
                "and the copies would not be linked. Put the model first, or copy them apart."
            )
        shell = torch.empty_strided(state.shape, state.strides, dtype=state.dtype, device="meta")
        blank = nn.Parameter(shell, state.trainable)
        vars(blank).update({k: v for k, v in state.attributes.items() if k != marks.MANAGED})
        memo[id(state.param)] = memo[id(state.unsharded)] = blank
        sources[id(blank)] = state
    inside = set(model.modules())
    members = {e: [entry for entry in e.members() if entry[0] in inside] for e in engines}
    with detached(model):
        copied = copy.deepcopy(model, memo)
    return copied, (_copy_engine(engine, members[engine], memo, sources) for engine in engines)


def _copy_engine(
    engine: Engine, members: list[Any], memo: dict[int, Any], sources: dict[int, ParamState]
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
        if id(param) not in sources and managed_param(param) is None
    }
    partition, config = Partition(roots, list(precisions), precisions, ignored), engine.config
    for spec, blank in partition.originals.items():
        spec.is_meta, spec.parked = sources[id(blank)].is_meta, sources[id(blank)].parked
    partition.find_experts(len(config.topology.shard_ranks))
    controls = dataclasses.replace(config.controls, prefetch={})
    twin = Engine(
        partition, config.topology, config.settings, controls, lambda _, b: sources[id(b)].local
    )
    twin.is_outermost = engine.is_outermost
    # For what the same `deepcopy` reaches later, such as an optimizer.
    for blank, managed in zip(partition.originals.values(), twin.params, strict=True):
        memo[id(sources[id(blank)].param)] = managed.state.param
    return twin


def _stand_in(managed: ManagedParam) -> nn.Parameter:
    state = managed.state
    dtype = state.compute_dtype if managed.session.computing else state.dtype
    shape = (min(state.shape[0], 2), *state.shape[1:]) if state.shape else ()
    small = state.local.new_empty_strided(shape, state.cut.strides, dtype=dtype)
    return nn.Parameter(small, requires_grad=False)


def _stored_dtype(managed: ManagedParam, asked: torch.dtype) -> torch.dtype:
    """A conversion inside a pass is about the weight that computes, and not about its shard."""
    state = managed.state
    if not managed.session.computing:
        return asked
    if asked == state.dtype != state.compute_dtype:
        warnings.warn(
            f"The model converts `{state.name}` to {asked} as it runs, but its precision keeps it "
            f"in {state.compute_dtype}. Give its module a precision of its own, as in "
            "shard(model, precision={model: precision, module: isoshard.Precision()}).",
            stacklevel=2,
        )
    return state.dtype if asked == state.compute_dtype else asked


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """A converted RNN packs its weights for cuDNN, which would reject the stand-ins' shapes."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _parks(managed: ManagedParam, device: torch.device) -> bool:
    """Whether a move to `device` takes the shard off the accelerator that it computes on."""
    config = managed.config
    if device in (config.device, torch.device("meta")):
        return False
    if device.type != "cpu":
        raise RuntimeError(
            f"`{managed.name}` is sharded on {config.device}, and can move only between it and the "
            f"CPU, not to {device}. Use isoshard.full_state_dict for a copy."
        )
    return not config.settings.offload
