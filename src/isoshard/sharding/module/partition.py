"""Dividing a model's modules and parameters between units."""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from threading import get_ident
from typing import NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from isoshard.parallel import expert
from isoshard.runtime import internals
from isoshard.runtime.absent import first_absent
from isoshard.runtime.marks import CLAIM
from isoshard.sharding.core.bucket import Bucket
from isoshard.sharding.core.param import ParamSpec, ParamState, Site
from isoshard.sharding.core.settings import Precision
from isoshard.sharding.module import forms, fp8
from isoshard.sharding.module.managed import ManagedParam, managed_param
from isoshard.sharding.module.saved import Recording


@dataclass(eq=False)
class Unit:
    """A module whose parameters are unsharded together while it runs."""

    name: str
    precision: Precision
    params: list[ManagedParam] = field(default_factory=list)  # tied ones of other units too
    states: list[ParamState] = field(default_factory=list)
    buckets: list[Bucket] = field(default_factory=list)
    threads: list[int] = field(default_factory=list)  # that are running it
    has_had_hooks: bool = False
    recording: Recording = field(default_factory=Recording)

    def is_running(self) -> bool:
        """Whether the calling thread is inside this unit. A compiler can't trace which it is."""
        return bool(self.threads) if is_dynamo_compiling() else get_ident() in self.threads

    def refresh(self) -> None:
        """Look up the parameters' states and buckets, which a conversion replaces."""
        gathered = [param for param in self.params if param.state.experts is None]
        self.states = [param.state for param in gathered]
        self.buckets = list(dict.fromkeys(p.bucket for p in gathered if p.has_bucket))


class Member(NamedTuple):
    module: "weakref.ref[nn.Module]"
    unit: Unit
    starts_unit: bool


class Partition:
    """Making one changes nothing, so that a refused call leaves the model as it was."""

    def __init__(
        self,
        roots: Sequence[nn.Module],
        chosen: Sequence[nn.Module],
        precisions: Mapping[nn.Module, Precision],
        ignored: set[Tensor],
    ) -> None:
        self.roots = roots
        self.units = [root := Unit("", precisions[roots[0]])]
        self.members: list[Member] = []  # the modules that no earlier call has claimed
        self.originals: dict[ParamSpec, Tensor] = {}
        self.owners: dict[ParamSpec, Unit] = {}
        self.uses: dict[Unit, list[ParamSpec | ManagedParam]] = defaultdict(list)
        self.borrowed: list[tuple[ManagedParam, Site]] = []  # ties to an earlier call's parameters
        self.ignored: set[tuple[int, str]] = set()  # sites, by the id of their table
        free = [module for module in (*chosen, *precisions) if CLAIM not in vars(module)]
        starts = {module: Unit("", Precision()) for module in free} | dict.fromkeys(roots, root)
        names = [f"{index}" if len(roots) > 1 else "" for index in range(len(roots))]
        found = _enclosing(zip(names, roots, strict=True), starts, root)
        holders: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
        for module, (name, around) in found.items():
            if CLAIM not in vars(module):
                if (unit := around[-1]) is starts.get(module) and unit is not root:
                    unit.name = name
                    unit.precision = precisions.get(module, around[-2].precision)
                    self.units.append(unit)
                self.members.append(Member(weakref.ref(module), unit, unit is starts.get(module)))
            table = internals.parameter_table(module)
            for key, param in table.items():
                if param in ignored:
                    self.ignored.add((id(table), key))
                elif param is not None:
                    holders[param].append((module, key))
        for param, places in holders.items():
            name = join(found[places[0][0]][0], places[0][1])
            self._assign(name, param, places, [found[module][1] for module, _ in places])
        fp8.choose(roots, self.originals)

    def find_experts(self, shards: int) -> None:
        """Note the parameters whose tokens are dispatched between this many ranks."""
        specs = {param: spec for spec, param in self.originals.items()}
        for module in (member.module() for member in self.members):
            if module is None or not expert.is_marked(module):
                continue
            if first_absent(params := list(module.parameters())) is not None:
                continue  # another pipeline stage's
            layer = expert.Experts(module)
            if shards % (layer.size or 1):
                raise ValueError(
                    f"expert_parallel's size, {layer.size}, must divide the number of ranks that "
                    f"shard, which is {shards}."
                )
            own = [specs[param] for param in params if param in specs]
            alike = len({(self.owners[spec], spec.precision) for spec in own}) == 1
            if len(own) < len(params) or not alike:
                raise ValueError(
                    f"The parameters of the experts `{layer.name}` must be sharded together: in "
                    "one call, one unit and one precision, with none ignored."
                )
            if shards > 1:
                for spec in own:
                    spec.experts = layer

    def _assign(
        self,
        name: str,
        param: Tensor,
        places: list[tuple[nn.Module, str]],
        paths: list[tuple[Unit, ...]],
    ) -> None:
        """A tied parameter belongs to the innermost unit around all of its modules."""
        sites = [(internals.parameter_table(module), key) for module, key in places]
        used: ParamSpec | ManagedParam
        if (managed := managed_param(param)) is None:
            owner = functools.reduce(_common, paths)[-1]
            used = forms.describe(name, param, owner.precision, sites)
            self.originals[used], self.owners[used] = param, owner
            users = [owner, *(path[-1] for path in paths)]
        else:
            used, ours = managed, [CLAIM not in vars(module) for module, _ in places]
            self.borrowed += [(managed, site) for site in itertools.compress(sites, ours)]
            users = [path[-1] for path in itertools.compress(paths, ours)]
        for unit in dict.fromkeys(users):
            self.uses[unit].append(used)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def _enclosing(
    roots: Iterable[tuple[str, nn.Module]], starts: Mapping[nn.Module, Unit], outer: Unit
) -> dict[nn.Module, tuple[str, tuple[Unit, ...]]]:
    """Each module's name, and the units that are running whichever parent calls it."""
    found: dict[nn.Module, tuple[str, tuple[Unit, ...]]] = {}
    top: tuple[Unit, ...] = (outer,)
    stack = [(name, root, top) for name, root in roots][::-1]
    while stack:
        name, module, around = stack.pop()
        if module in starts and starts[module] is not outer:
            around = (*around, starts[module])
        if module in found:
            name, before = found[module]
            if (around := _common(before, around)) == before:
                continue
        found[module] = name, around
        stack += [(join(name, key), child, around) for key, child in module.named_children()][::-1]
    return found


def _common(first: tuple[Unit, ...], second: tuple[Unit, ...]) -> tuple[Unit, ...]:
    return tuple(unit for unit in first if unit in second)
