"""What one call of `shard` makes: units, their slots, and the buckets in which those travel."""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from isoshard.layout import cuts
from isoshard.runtime import internals
from isoshard.runtime.marks import CLAIM
from isoshard.sharding import storage, units
from isoshard.sharding.bucket import Bucket, Context
from isoshard.sharding.parameter import ShardedParameter, retire
from isoshard.sharding.session import Session
from isoshard.sharding.settings import STAGES, Controls, Precision, Settings
from isoshard.sharding.slot import Slot, slot_of
from isoshard.sharding.topology import Topology
from isoshard.sharding.units import Unit


@dataclass(frozen=True)
class Claim:
    engine: "Engine"
    unit: Unit
    starts_unit: bool
    key: tuple[int, int]  # names the module alike on all ranks
    # For each method that we wrap: our wrapper, and the instance attribute that it covers.
    wrappers: dict[str, tuple[object, object | None]]


class Engine:
    """Planning (the constructor) changes nothing, so that a refused call leaves the model as is."""

    def __init__(
        self,
        roots: Sequence[nn.Module],
        chosen: Sequence[nn.Module],
        precisions: Mapping[nn.Module, Precision],
        ignored: set[Tensor],
        topology: Topology,
        settings: Settings,
    ) -> None:
        self.topology = topology
        self.settings = settings
        self.stage = STAGES[settings.stage]
        self.session = Session.of(topology.ranks)
        self.controls = Controls()
        self.number = -1
        self.is_outermost = True
        self.shows_weights = False  # torch's rule: units that stay gathered keep plain tensors
        self.before_forward: list[Callable[[], object]] = []
        self.root = Unit("", precisions[roots[0]])
        self.slots: list[Slot] = []
        self.buckets: list[Bucket] = []
        self._ignored: set[tuple[int, str]] = set()
        self._roster: list[int] = []
        self._plan(roots, chosen, precisions, ignored)

    @property
    def storage_device(self) -> torch.device:
        return torch.device("cpu") if self.settings.offload else self.topology.device

    def members(self) -> list[tuple[nn.Module, Unit, bool]]:
        """This engine's modules, each with its unit and whether it starts that unit."""
        found = ((reference(), unit, starts) for reference, unit, starts in self._members)
        return [(module, unit, starts) for module, unit, starts in found if module is not None]

    def roots(self) -> list[nn.Module]:
        return [module for module, unit, starts in self.members() if starts and unit is self.root]

    def take_over(self, rows: Callable[[Slot, Tensor], Tensor | None]) -> None:
        """Replace the model's parameters, one at a time, with `rows(slot, original)`."""

        def source(slot: Slot) -> Tensor | None:
            original = self.originals.pop(slot)
            values = rows(slot, original)
            retire(original, slot)
            return values

        for slot, table, key in self._borrowed:
            slot.sites.append((table, key))
        self.build(source)

    def build(self, source: storage.Source) -> None:
        """Put the parameters, with new values and dtypes, in new memory and buckets. Collective."""
        topology, device = self.topology, self.topology.device
        if self.number < 0:
            self.number = self.session.engines_made = self.session.engines_made + 1
        routes = functools.cache(functools.partial(topology.route, self.settings.transport))
        for bucket in self.buckets:
            bucket.hide()
        for slot in self.slots:
            # A scalar has no rows to cut, and an empty tensor none worth sending.
            slot.route = routes(sharded=self.stage.shards and bool(slot.shape and all(slot.shape)))
            slot.offloaded = self.settings.offload and device.type != "cpu"
            slot.engine = weakref.ref(self)
        storage.house(self.slots, source, topology.parameter_mesh, self.storage_device)
        for slot in self.slots:
            slot.make_leaf(device, functools.partial(_on_gradient, weakref.ref(slot)))
        for slot in {slot for unit in self.units for slot in unit.slots}:
            for table, key in slot.sites:
                table[key] = slot.param
        self.buckets = [] if any(slot.is_meta for slot in self.slots) else self._make_buckets()
        self._in_common = [slot for slot in self.slots if slot.address]
        self._roster = []

    def check(self) -> None:
        """Before a pass first uses this model, catch up with what the user did to it."""
        tables = [
            table(module).values()
            for reference, _, _ in self._members
            if (module := reference()) is not None
            for table in (internals.parameter_table, internals.child_table)
        ]
        if (roster := list(map(id, itertools.chain.from_iterable(tables)))) != self._roster:
            self._inspect()
            self._roster = roster
        for unit in self._borrowers:
            self._find_buckets(unit)
        storage.restore_addresses(self._in_common)
        for bucket in self.buckets:
            bucket.notice_updates()
        while self.before_forward:
            self.before_forward.pop()()

    def refuse_writes(self) -> None:
        for bucket in self.buckets:
            bucket.refuse_writes()

    def demand(self, slot: Slot) -> Tensor:
        """The whole weight, for a running pass that reached it from outside its unit."""
        with self.session.visit(self, (self.number, slot.name)):
            self.session.demand(bucket_of(slot))
        return slot.leaf

    def ignores(self, module: nn.Module, key: str) -> bool:
        return (id(internals.parameter_table(module)), key) in self._ignored

    def _plan(
        self,
        roots: Sequence[nn.Module],
        chosen: Sequence[nn.Module],
        precisions: Mapping[nn.Module, Precision],
        ignored: set[Tensor],
    ) -> None:
        free = [module for module in (*chosen, *precisions) if CLAIM not in vars(module)]
        starts = {module: Unit("", Precision()) for module in free}
        starts |= dict.fromkeys(roots, self.root)
        names = [f"{index}" if len(roots) > 1 else "" for index in range(len(roots))]
        found = units.enclosing(zip(names, roots, strict=True), starts, self.root)
        self.units = [self.root]
        self._members: list[tuple[weakref.ref[nn.Module], Unit, bool]] = []
        self._borrowers: list[Unit] = []
        self.originals: dict[Slot, Tensor] = {}  # until `take_over` has read them
        self._borrowed: list[tuple[Slot, dict[str, object], str]] = []
        holders: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
        for module, (name, around) in found.items():
            if CLAIM not in vars(module):
                if (unit := around[-1]) is starts.get(module) and unit is not self.root:
                    unit.name = name
                    unit.precision = precisions.get(module, around[-2].precision)
                    self.units.append(unit)
                self._members.append((weakref.ref(module), unit, unit is starts.get(module)))
            table = internals.parameter_table(module)
            for key, param in table.items():
                if param in ignored:
                    self._ignored.add((id(table), key))
                elif param is not None:
                    holders[param].append((module, key))
        for param, places in holders.items():
            paths = [found[module][1] for module, _ in places]
            sites = [(internals.parameter_table(module), key) for module, key in places]
            name = units.join(found[places[0][0]][0], places[0][1])
            if (slot := slot_of(param)) is None:
                owner = functools.reduce(units.common, paths)[-1]
                slot = Slot(name, param, owner.precision)
                slot.sites = sites
                self.slots.append(slot)
                self.originals[slot] = param
                owner.owned.append(slot)
                users = [owner, *(path[-1] for path in paths)]
            else:  # sharded by an earlier call, and perhaps tied to a module of ours
                ours = [CLAIM not in vars(module) for module, _ in places]
                self._borrowed += [(slot, *site) for site in itertools.compress(sites, ours)]
                users = [path[-1] for path in itertools.compress(paths, ours)]
                self._borrowers += users
            for unit in dict.fromkeys(users):
                unit.slots.append(slot)

    def _make_buckets(self) -> list[Bucket]:
        session, topology = self.session, self.topology
        context = Context(
            self.number,
            self.settings,
            self.controls,
            topology.device,
            session.pool(),
            topology.context,
        )
        groups: dict[tuple[Unit, Hashable], list[Slot]] = defaultdict(list)
        for unit in self.units:
            for slot in unit.owned:
                kind = unit is self.root, slot.dtype, slot.route.placements, slot.precision
                groups[unit, kind].append(slot)
        keys = list(groups)
        sizes = [(key[1], sum(slot.nbytes for slot in groups[key])) for key in keys]
        buckets = []
        for run in cuts.merge(sizes, self.settings.bucket_bytes):
            first, last = keys[run[0]][0], keys[run[-1]][0]
            name = (first.name or "root") if first is last else f"{first.name} to {last.name}"
            slots = [slot for index in run for slot in groups[keys[index]]]
            make = functools.partial(Bucket, name=name, slots=slots, context=context)
            buckets.append(session.crew.enrol(make))
        for unit in self.units:
            self._find_buckets(unit)
        return buckets

    def _find_buckets(self, unit: Unit) -> None:
        found = (slot.bucket() for slot in unit.slots)
        unit.buckets = [bucket for bucket in dict.fromkeys(found) if bucket is not None]

    def _inspect(self) -> None:
        if slot := next((slot for slot in self.slots if slot.is_meta), None):
            raise _still_on_meta(slot.name)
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
                        raise _still_on_meta(f"{key}` of a `{type(each).__name__}")
                for key, param in internals.parameter_table(each).items():
                    unknown = isinstance(param, nn.Parameter) and slot_of(param) is None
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


def engines_of(model: nn.Module) -> list[Engine]:
    """The engines of `model` and its parts, in the order in which they were made."""
    found = {vars(m)[CLAIM].engine for m in model.modules() if CLAIM in vars(m)}
    return sorted(found, key=lambda engine: engine.number)


def bucket_of(slot: Slot) -> Bucket:
    if (bucket := slot.bucket()) is None:
        raise _still_on_meta(slot.name)
    return bucket


def _still_on_meta(name: str) -> RuntimeError:
    return RuntimeError(
        f"`{name}` is still on the meta device. Fill the model with isoshard.materialize, "
        "isoshard.load or isoshard.load_full_state_dict before running it."
    )


def _on_gradient(reference: "weakref.ref[Slot]", leaf: Tensor) -> None:
    gradient, leaf.grad = leaf.grad, None
    if gradient is not None and (slot := reference()) and (engine := slot.engine()):
        engine.session.take_gradient(slot, bucket_of(slot), gradient)


internals.allow_foreach(ShardedParameter)
