"""Which rank steps which parameter, and the step itself.

Note [One optimizer a round]: an owner gathers its whole tensors a few at a time, in rounds. Each
round has its own instance of the wrapped class, which is stepped once a step, so an optimizer that
counts steps in its groups or in itself still counts right.
"""

import copy
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from isoshard.layout.placement import Placement
from isoshard.optim import bindings, kinds, owners
from isoshard.optim.bindings import Binding, Owned, Padded
from isoshard.optim.fused import FusedAdam
from isoshard.optim.kinds import options_of
from isoshard.optim.owners import OwnerLedger, Status
from isoshard.runtime import internals, marks
from isoshard.runtime.absent import Absent, holder_of
from isoshard.runtime.errors import PeerError
from isoshard.runtime.marks import this_rank
from isoshard.sharding import is_sharded, is_spread, local_values, meet, placement_of, together
from isoshard.transport import Group

ParamGroup = dict[str, Any]


class Stepper:
    """Runs the wrapped optimizers. All ranks make the same calls.

    `groups` are always the outer optimizer's parameter groups, and `holders` the ranks that hold
    parts or replicas of a parameter.
    """

    def __init__(
        self,
        factory: kinds.Factory,
        replicas: tuple[int, ...],
        groups: Sequence[ParamGroup],
        given: Sequence[ParamGroup],
    ) -> None:
        self.bindings: dict[Tensor, Binding] = {}
        self.optimizers: dict[int, Optimizer] = {}  # by round
        self.owned: dict[Group, list[Owned]] = {}
        self._factory = factory
        self._replicas = replicas
        self._elementwise = kinds.class_of(factory) in kinds.ELEMENTWISE
        self._defaults = getattr(factory, "keywords", {})
        self._given: list[ParamGroup] = []  # each group's options as the user wrote them
        self._ledgers: dict[Group, OwnerLedger] = {}
        self._sole_owner: int | None = None  # for an optimizer that couples tensors
        self._choose_sole_owner(groups, given)
        self.extend(groups, given)
        marks.shard_keepers.add(self)

    def extend(self, groups: Sequence[ParamGroup], given: Sequence[ParamGroup]) -> None:
        """Add the last of `groups`, whose own options are `given`. On failure, nothing changes."""
        first = len(self._given)
        ledgers = {holders: copy.deepcopy(ledger) for holders, ledger in self._ledgers.items()}
        added = self._place(groups, first, given)
        before, self._given = dict(self.optimizers), [*self._given, *given]
        by_holders = _owned_by_holders(added)
        error: Exception | None = None
        for number in range(max((binding.round for binding in added), default=0) + 1):
            now = [binding for binding in added if binding.round == number]
            # A constructor may look at the values, to keep a master copy, say.
            for holders, owned in by_holders.items():
                owners.gather(holders, [(p, Status.UNUSED) for p in owned if p.round == number])
            try:
                self._add_to_round(number, now, groups)
            except Exception as raised:
                error = error or raised
            for binding in now:
                binding.close()
        if error is None:
            for number in self.optimizers:
                self._add_to_round(number, [], groups)
        if error := _share_error(self._ledgers, error):
            self.optimizers, self._given = before, self._given[:first]
            for optimizer in before.values():
                del optimizer.param_groups[first:]
            for binding in added:
                binding.state = {}
            self._ledgers = ledgers
            raise error
        self.bindings.update((binding.param, binding) for binding in added)
        for group, inner in list(zip(groups, self.optimizers[0].param_groups, strict=True))[first:]:
            group.update(options_of(inner) | options_of(group))
        self._index()

    def release_moved(self) -> None:
        """Let `model.cpu()` free its memory now. The state moves only in `rebind`, if at all."""
        moved = [
            binding
            for param, binding in self.bindings.items()
            if binding.local is not param
            and is_sharded(param)
            and binding.local is not local_values(param)
        ]
        for binding in moved:
            binding.release()
        if moved:
            self._list_proxies()

    @torch.inference_mode(False)
    @torch.no_grad()
    def rebind(self, groups: Sequence[ParamGroup]) -> None:
        """Follow parameters to their new memory, converting their state one at a time."""
        for param, old in self.bindings.items():
            place = param, placement_of(param, old.placement.ranks), old.group, old.index
            new = (
                Owned(*place, old.owner, old.round)
                if old.owner is not None
                else bindings.in_place(*place, groups[old.group])
            )
            new.optimizer = old.optimizer
            state = new.read(old.held(), groups[old.group])
            old.state, new.state = {}, state
            self.bindings[param] = new
        self._list_proxies()
        self.copy_options(groups)
        self._index()

    def meet(self, call: str, involved: Iterable[Group]) -> None:
        for holders in involved:
            together(call, [binding.param for binding in self.owned.get(holders, [])[:1]])
            meet(call, holders.ranks)

    @torch.no_grad()
    def step(
        self, groups: Sequence[ParamGroup], kwargs: Mapping[str, Any], *, joined: bool
    ) -> None:
        statuses = {
            holders: self._agree_on_gradients(holders, groups, joined) for holders in self.owned
        }

        def step(number: int) -> None:
            if number == 0:
                self._step_first(kwargs)
            elif number in self.optimizers:
                self.optimizers[number].step(**kwargs)

        self._in_rounds(groups, statuses, step)

    @torch.no_grad()
    def call(self, groups: Sequence[ParamGroup], method: str) -> None:
        """Call another method that edits the weights which have state."""
        self.meet(f"optimizer.{method}", self.owned)
        statuses = {}
        for holders, owned in self.owned.items():
            flags = holders.highest(bool(binding.state) for binding in owned)
            statuses[holders] = [(p, Status.UNUSED) for p in itertools.compress(owned, flags)]

        def call(number: int) -> None:
            if number in self.optimizers:
                getattr(self.optimizers[number], method)()

        self._in_rounds(groups, statuses, call)
        with internals.without_overrides():
            increment_version([binding.param for binding in self._direct])

    def _in_rounds(
        self,
        groups: Sequence[ParamGroup],
        statuses: Mapping[Group, list[tuple[Owned, Status]]],
        run: Callable[[int], None],
    ) -> None:
        """Call `run` with each round's number, while that round's tensors are whole."""
        self.copy_options(groups)
        error: Exception | None = None
        for number in range(self._rounds):
            due = {
                holders: [(p, status) for p, status in found if status and p.round == number]
                for holders, found in statuses.items()
            }
            for holders, found in due.items():
                owners.gather(holders, found)
            try:
                run(number)
            except Exception as raised:  # the other ranks are waiting for our tensors
                error = error or raised
            for holders, found in due.items():
                owners.send_back(holders, [binding for binding, _ in found])
                with internals.without_overrides():
                    increment_version([binding.param for binding, _ in found])
                for binding, _ in found:
                    binding.close()
        if error := _share_error(self.owned, error):
            raise error
        options = [options_of(group) for group in self.optimizers[0].param_groups]
        if self._sole_owner is not None:
            for holders in self.owned:
                options = holders.broadcast(options)
        for group, changed in zip(groups, options, strict=True):
            group.update(changed)

    def copy_options(self, groups: Sequence[ParamGroup]) -> None:
        """Pass the outer groups' hyperparameters on to the wrapped optimizers."""
        options = [options_of(group) for group in groups]
        for number, optimizer in self.optimizers.items():
            # Copies, or every round would advance a counter that is a tensor.
            mine = copy.deepcopy(options) if number else options
            for inner, each in zip(optimizer.param_groups, mine, strict=True):
                inner.update(each)

    def _step_first(self, kwargs: Mapping[str, Any]) -> None:
        """Step the first round's optimizer, which also has the parameters without an owner."""
        if self._fused_adam is not None and not kwargs and self._fused_adam.step():
            return
        stepped, opened = [], []
        with internals.without_overrides():
            for binding in self._direct:
                if (gradient := binding.param.grad) is not None:
                    local = internals.local_tensor(gradient)  # type: ignore[arg-type]
                    binding.proxy.grad = local if self._elementwise else owners.aligned(local)
                    stepped.append(binding)
            for padded in self._padded:
                if (gradient := padded.param.grad) is not None:
                    padded.open()
                    padded.proxy.grad = padded.pad(internals.local_tensor(gradient))  # type: ignore[arg-type]
                    opened.append(padded)
        try:
            if self._sole_owner in (None, this_rank()):
                self.optimizers[0].step(**kwargs)
        finally:
            for binding in stepped:
                binding.proxy.grad = None
            for padded in opened:
                padded.write_back()
                padded.close()
            with internals.without_overrides():
                increment_version([binding.param for binding in (*stepped, *opened)])

    def _agree_on_gradients(
        self, holders: Group, groups: Sequence[ParamGroup], joined: bool
    ) -> list[tuple[Owned, Status]]:
        """Agree on what has a gradient, and update ranks that have run out of inputs in `Join`."""
        owned = self.owned[holders]
        self.meet("optimizer.step", [holders])
        mine = [Status.FROZEN if joined else owners.status_of(binding) for binding in owned]
        *codes, anyone_joined = holders.highest([*mine, joined])
        statuses = list(zip(owned, map(Status, codes), strict=True))
        if anyone_joined:
            (flags,) = holders.table(joined)
            done = {rank for rank, flag in zip(holders.ranks, flags, strict=True) if flag}
            lender = holders.ranks[flags.index(0)]
            options = holders.broadcast([options_of(group) for group in groups], flags.index(0))
            if joined:
                for group, current in zip(groups, options, strict=True):
                    group.update(current)
            owners.lend_gradients(holders, statuses, lender, done)
        return statuses

    def _choose_sole_owner(self, groups: Sequence[ParamGroup], given: Sequence[ParamGroup]) -> None:
        if self._elementwise:
            return
        params = [param for group in groups for param in group["params"]]
        as_given = [each | {"params": g["params"]} for g, each in zip(groups, given, strict=True)]
        if any(map(holder_of, params)):
            if kinds.couples_tensors(self._factory, as_given):
                raise ValueError(
                    f"{kinds.name_of(self._factory)} updates each tensor from the gradients of "
                    "others, or fails on the small tensors that would tell. Other pipeline stages "
                    "have those gradients. Shard the model without a pipeline."
                )
            return
        rank_sets = {frozenset(placement_of(param, self._replicas).ranks) for param in params}
        widest = max(rank_sets, key=len, default=frozenset())
        if len(widest) < 2 or not kinds.couples_tensors(self._factory, as_given):
            return
        name, self._sole_owner = kinds.name_of(self._factory), min(widest)
        self._replicas = tuple(sorted(widest))
        warnings.warn(
            f"{name} updates each tensor from the gradients of others, or fails on the small "
            f"tensors that would tell. So rank {min(widest)} steps all parameters at once and "
            "holds all the state. The results are right, but that rank needs memory for the whole "
            "model.",
            stacklevel=2,
        )

    def _place(
        self, groups: Sequence[ParamGroup], first: int, given: Sequence[ParamGroup]
    ) -> list[Binding]:
        placed: dict[tuple[int, int], Binding] = {}
        wanting: dict[Group, list[tuple[Tensor, Placement, int, int]]] = {}
        for number, options in enumerate(given, first):
            options = self._defaults | options | options_of(groups[number])
            for index, param in enumerate(groups[number]["params"]):
                if isinstance(param, Absent):
                    continue
                place = param, (placement := placement_of(param, self._replicas)), number, index
                if self._sole_owner is not None and set(placement.ranks) != set(self._replicas):
                    raise ValueError(
                        f"{kinds.name_of(self._factory)} needs all parameters at once, but they "
                        "are spread over different ranks. Give each model its own optimizer."
                    )
                if self._wants_owner(param, placement, options):
                    wanting.setdefault(holders_of(placement), []).append(place)
                else:
                    placed[number, index] = bindings.in_place(*place, options)
        for holders, places in wanting.items():
            placed.update(((p.group, p.index), p) for p in self._choose_owners(holders, places))
        return [placed[key] for key in sorted(placed)]

    def _wants_owner(self, param: Tensor, placement: Placement, options: ParamGroup) -> bool:
        if len(placement.ranks) == 1:  # under `slices=` even this rank's tensor is a slice
            return marks.split_of(param) is not None and not self._elementwise
        is_replica = not is_spread(param)
        return (
            is_replica or not self._elementwise or bindings.needs_owner(param, placement, options)
        )

    def _choose_owners(
        self, holders: Group, places: list[tuple[Tensor, Placement, int, int]]
    ) -> Iterable[Owned]:
        meet("ShardedOptimizer", holders.ranks)
        holders.require_equal(
            [(placement.shape, param.dtype, *where) for param, placement, *where in places],
            "Ranks gave ShardedOptimizer different parameters. Give it the same parameters, in "
            "the same order, on every rank; or pass the ranks that do as process_group.",
        )
        ledger = self._ledgers.setdefault(holders, OwnerLedger(holders.ranks))
        trainable = holders.highest(param.requires_grad for param, *_ in places)
        sizes = [math.prod(placement.shape) * param.itemsize for param, placement, _, _ in places]
        for at in sorted(range(len(places)), key=lambda at: -sizes[at]):
            if self._sole_owner is not None:
                yield Owned(*places[at], self._sole_owner, 0)
                continue
            owner = ledger.owner(sizes[at], trainable=bool(trainable[at]))
            number = ledger.round(owner, sizes[at]) if places[at][1].is_cut else 0
            yield Owned(*places[at], owner, number)

    def _add_to_round(
        self, number: int, added: list[Binding], groups: Sequence[ParamGroup]
    ) -> None:
        """Give a round's optimizer the groups that it lacks, with this rank's proxies in them."""
        mine = [binding for binding in added if binding.owner in (None, this_rank())]
        if number and not mine and number not in self.optimizers:
            return
        inner: list[ParamGroup] = [copy.deepcopy(each) | {"params": []} for each in self._given]
        for binding in mine:
            names = groups[binding.group].get("param_names")
            entry = binding.proxy if names is None else (names[binding.index], binding.proxy)
            inner[binding.group]["params"].append(entry)
        for group, outer in zip(inner, groups, strict=True):
            if "param_names" in outer:
                group["param_names"] = []
        if (optimizer := self.optimizers.get(number)) is None:
            optimizer = self.optimizers[number] = self._make(inner)
        for group in inner[len(optimizer.param_groups) :]:
            optimizer.add_param_group(group)
        for binding in mine:
            binding.optimizer = optimizer

    def _make(self, groups: list[ParamGroup]) -> Optimizer:
        optimizer = self._factory(list(groups))
        name = kinds.name_of(self._factory)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer_class must make a torch.optim.Optimizer; {name} does not.")
        kinds.refuse_closure_loops(type(optimizer))
        if len(optimizer.param_groups) != len(groups):
            raise ValueError(
                f"{name} rearranges its parameter groups, so they can't be matched between ranks. "
                "Pass the groups that it would make."
            )
        return optimizer

    def _list_proxies(self) -> None:
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["params"].clear()
        for binding in self.bindings.values():
            if binding.optimizer is not None:
                binding.optimizer.param_groups[binding.group]["params"].append(binding.proxy)

    def _index(self) -> None:
        everything = self.bindings.values()
        self.owned = _owned_by_holders(everything)
        self._rounds = max((binding.round for binding in everything), default=0) + 1
        self._direct = [p for p in everything if type(p) is Binding and is_sharded(p.param)]
        self._padded = [binding for binding in everything if isinstance(binding, Padded)]
        first = self.optimizers[0], self._direct
        self._fused_adam = FusedAdam(*first) if FusedAdam.serves(*first) else None


def holders_of(placement: Placement) -> Group:
    return Group.of(sorted(placement.ranks))


def _owned_by_holders(among: Iterable[Binding]) -> dict[Group, list[Owned]]:
    owned: dict[Group, list[Owned]] = {}
    for binding in among:
        if isinstance(binding, Owned):
            owned.setdefault(holders_of(binding.placement), []).append(binding)
    return owned


def _share_error(involved: Iterable[Group], error: Exception | None) -> Exception | None:
    for holders in involved:
        error = holders.share_error(error, (ValueError, TypeError), PeerError)
    return error
