"""What one call of `shard` makes: units, their parameters, and the buckets that carry those."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from isoshard.layout import cuts
from isoshard.runtime import internals, streams
from isoshard.runtime.device import current_job
from isoshard.runtime.marks import CLAIM
from isoshard.sharding.core import capture, storage
from isoshard.sharding.core.bucket import Bucket
from isoshard.sharding.core.param import ParamSpec, ParamState
from isoshard.sharding.core.session import EntryPoint, Session
from isoshard.sharding.core.settings import Config, Controls, Settings
from isoshard.sharding.core.topology import Topology
from isoshard.sharding.module import forms
from isoshard.sharding.module.assigned import Assignments
from isoshard.sharding.module.managed import (
    ManagedParam,
    Suppliers,
    managed_param,
    meta_error,
    parked_error,
)
from isoshard.sharding.module.parameter import free_original, retire
from isoshard.sharding.module.partition import Partition, Unit

# The debug mode of `use_deterministic_algorithms(True)`. With warn_only, attention still varies.
_DETERMINISTIC = 2

# What a new state replaces: the user's own parameter, or an earlier state.
Old = TypeVar("Old", Tensor, ParamState)
# This rank's rows of a new state. None leaves them zero.
Rows = Callable[[ParamState, Old], Tensor | None]


@dataclass(frozen=True)
class Claim:
    """What a module of a sharded model knows."""

    engine: "Engine"
    unit: Unit
    starts_unit: bool
    key: tuple[int, int]  # names the module alike on all ranks
    has_shards: bool  # it is replicated, and has a sharded part that any rank may run

    def entry(self, *, local: bool = False) -> EntryPoint:
        engine = self.engine
        is_model = self.starts_unit and self.unit is engine.root and engine.is_outermost
        outermost = is_model or engine.suppliers.method is not None
        return EntryPoint(self.key, outermost, self.has_shards, local=local)


class Engine:
    def __init__(
        self,
        partition: Partition,
        topology: Topology,
        settings: Settings,
        controls: Controls,
        rows: Rows[Tensor],
    ) -> None:
        """Replace the model's parameters, one at a time, with sharded ones. Collective."""
        self.session = session = Session.of(topology.ranks)
        self.config = Config(
            next(session.engine_numbers), settings, controls, topology, session.pool()
        )
        self.suppliers = Suppliers.of(session)
        self.units, self.root = partition.units, partition.units[0]
        self.is_outermost = True
        self.before_forward: list[Callable[[], object]] = []
        self.assigned = {name: Assignments(name) for name in ("data", "grad")}
        self._members, self._ignored = partition.members, partition.ignored
        self._owners = list(partition.owners.values())  # of each parameter
        self._lenders = {managed.engine for managed, _ in partition.borrowed}  # kept alive
        self.replayer: Any = None  # of `forward_backward(graph=True)`
        self._captured: bool | None = None  # whether its last pass was; None before the first
        self._tables: list[int] = []  # what the modules held at the last `check`

        def take(state: ParamState, original: Tensor) -> Tensor | None:
            values = rows(state, original)
            free_original(original)
            return values

        originals = partition.originals
        self.params = [
            ManagedParam(state, bucket, session, self)
            for state, bucket in self._build(originals, take)
        ]
        made = dict(zip(originals, self.params, strict=True))
        for spec, managed in made.items():
            retire(originals[spec], managed)
        for managed, site in partition.borrowed:
            managed.state.sites.append(site)
        for unit in self.units:
            uses = partition.uses[unit]
            unit.params = [made[used] if isinstance(used, ParamSpec) else used for used in uses]
            unit.refresh()
            for state in (managed.state for managed in unit.params):
                for table, key in state.sites:
                    table[key] = state.param

    def members(self) -> list[tuple[nn.Module, Unit, bool]]:
        """This engine's modules, each with its unit and whether it starts that unit."""
        found = ((reference(), unit, starts) for reference, unit, starts in self._members)
        return [(module, unit, starts) for module, unit, starts in found if module is not None]

    def rebuild(
        self, specs: Mapping[ParamState, ParamSpec], rows: Mapping[ParamState, Tensor]
    ) -> None:
        """Move to new memory, with any new specs and rows. The parameter objects stay."""
        for bucket in self.buckets:
            bucket.release_kept()
        states = [managed.state for managed in self.params]
        earlier = {specs.get(state) or state.changed(): state for state in states}
        built = self._build(earlier, lambda _, old: rows.get(old, old.local))
        for managed, place in zip(self.params, built, strict=True):
            managed.move_to(*place)
        for unit in self.units:
            unit.refresh()
        self._tables, self.replayer = [], None  # a graph would keep the old memory

    def check(self) -> None:
        """Before a pass first uses this model, catch up with what the user did to it."""
        tables = [
            table(module).values()
            for reference, _, _ in self._members
            if (module := reference()) is not None
            for table in (internals.parameter_table, internals.child_table)
        ]
        if (held := list(map(id, itertools.chain.from_iterable(tables)))) != self._tables:
            self._inspect()
            self._tables = held
        if self._lenders:
            for unit in self.units:
                unit.refresh()
        self.assigned["data"].refuse_lost_writes()
        storage.restore_addresses(self._addresses)
        for bucket in self.buckets:
            bucket.notice_updates()
        while self.before_forward:
            self.before_forward.pop()()
        self._check_device()

    def refuse_parked(self) -> None:
        if self._parked:
            raise parked_error(self._parked[0])

    def ignores(self, module: nn.Module, key: str) -> bool:
        return (id(internals.parameter_table(module)), key) in self._ignored

    def ignored_params(self) -> set[Tensor]:
        return {
            param
            for module, _, _ in self.members()
            for each in module.modules()
            for key, param in internals.parameter_table(each).items()
            if self._is_ignored(each, key)
        }

    def _build(
        self, earlier: Mapping[ParamSpec, Old], rows: Rows[Old]
    ) -> list[tuple[ParamState, Bucket | None]]:
        config, topology = self.config, self.config.topology
        route = functools.cache(functools.partial(topology.route, config.settings.transport))
        # A scalar has no rows to cut, and an empty tensor none worth sending.
        cut = {
            s for s in earlier if (config.stage.shards or s.experts) and s.shape and all(s.shape)
        }
        routes = {spec: route(sharded=spec in cut) for spec in earlier}
        states = []
        for (spec, old), memory in zip(
            earlier.items(), storage.allocate(routes, config), strict=True
        ):
            states.append(state := forms.new_state(spec, routes[spec], memory, topology, old))
            values = rows(state, old)
            if values is not None and not values.is_meta:
                state.local.copy_(values)
        self._parked = [state.name for state in states if state.parked]
        self._addresses = storage.common_addresses(states)
        config.fp8.track({state.padded: state.route.shards for state in states if state.is_fp8})
        self.buckets = [] if any(state.is_meta for state in states) else self._make_buckets(states)
        bucket_of = {state: bucket for bucket in self.buckets for state in bucket.states}
        return [(state, bucket_of.get(state)) for state in states]

    def _make_buckets(self, states: list[ParamState]) -> list[Bucket]:
        order = {unit: index for index, unit in enumerate(self.units)}
        groups: dict[tuple[Unit, Any], list[ParamState]] = defaultdict(list)
        owned = zip(self._owners, states, strict=True)
        for unit, state in sorted(owned, key=lambda pair: order[pair[0]]):
            kind = unit is self.root, state.dtype, state.route.placements, state.precision
            # A huge embedding and a huge head are needed at opposite ends of backward.
            apart = state if unit is self.root and state.is_huge else None
            groups[unit, state.experts or apart or kind].append(state)
        keys = list(groups)
        sizes = [(key[1], sum(state.nbytes for state in groups[key])) for key in keys]
        buckets = []
        for run in cuts.merge(sizes, self.config.settings.bucket_bytes):
            first, last = keys[run[0]][0], keys[run[-1]][0]
            name = (first.name or "root") if first is last else f"{first.name} to {last.name}"
            members = [state for index in run for state in groups[keys[index]]]
            name = members[0].experts.name if members[0].experts else name
            name = members[0].name if keys[run[0]][1] is members[0] else name
            buckets.append(self.session.registry.add(name, members, self.config))
        return buckets

    def _check_device(self) -> None:
        device, training = self.config.device, torch.is_grad_enabled()
        capturing = streams.capturing(device)
        if capturing and (training or not all(bucket.is_local for bucket in self.buckets)):
            self._check_capture()
        if training and (capturing or self._captured):
            for managed in self.params:
                managed.state.renew_accumulator()
        if training or self._captured is None:
            self._captured = capturing
        repeatable = device.type == "cpu" or torch.get_deterministic_debug_mode() == _DETERMINISTIC
        if self.config.settings.exact and training and not repeatable:
            self.session.executor.warn_inexact(
                "kernels",
                f"kernels on {device.type} may differ from run to run. Call "
                "torch.use_deterministic_algorithms(True), without warn_only.",
            )

    def _check_capture(self) -> None:
        capture.check(self.buckets)
        if self._captured is None:
            raise capture.refusal(
                "the model has not run yet, and its first steps compile kernels. Run three first."
            )
        controls = self.config.controls
        if not (self.session.block or (controls.sync and controls.all_reduce)):
            raise capture.refusal(
                "under no_sync only the host knows which gradients are owed. Use `microbatches`."
            )
        current_job().once("graph closer", lambda: capture.GraphCloser(self.config.device))

    def _inspect(self) -> None:
        if managed := next((each for each in self.params if each.state.is_meta), None):
            raise meta_error(managed.name)
        self.refuse_parked()
        known = {module for module, _, _ in self.members()}
        for module, unit, _ in self.members():
            strangers = [child for child in module.children() if child not in known]
            added = [m for child in strangers for m in child.modules() if CLAIM not in vars(m)]
            for each in (module, *added):
                where = (
                    f"{type(each).__name__} in `{unit.name}`" if unit.name else type(each).__name__
                )
                for key, buffer in internals.buffer_table(each).items():
                    if buffer is not None and buffer.is_meta:
                        raise meta_error(f"{key}` of a `{type(each).__name__}")
                for key, param in internals.parameter_table(each).items():
                    unknown = isinstance(param, nn.Parameter) and managed_param(param) is None
                    if unknown and param.requires_grad and not self._is_ignored(each, key):
                        raise RuntimeError(
                            f"The parameter `{key}` of a {where} was added or replaced after "
                            "isoshard.shard, so ranks would train it apart. Add it before calling "
                            "shard, or shard its module too."
                        )

    def _is_ignored(self, module: nn.Module, key: str) -> bool:
        claim = vars(module).get(CLAIM)
        return self.ignores(module, key) or (
            claim is not None and claim.engine.ignores(module, key)
        )


def engine_of(managed: ManagedParam) -> Engine:
    return cast(Engine, managed.engine)


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` in another order, without a generator for each level: steps call this."""
    modules, seen = [model], {id(model), id(None)}
    for module in modules:
        for child in internals.child_table(module).values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def engines_of(model: nn.Module) -> list[Engine]:
    """The engines of `model` and its parts, in the order in which they were made."""
    found = dict.fromkeys([vars(m)[CLAIM].engine for m in modules_of(model) if CLAIM in vars(m)])
    return sorted(found, key=lambda engine: engine.config.number)
