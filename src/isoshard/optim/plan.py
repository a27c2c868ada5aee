"""Who steps what. One `Plan` serves an optimizer until its parameters get new memory.

Note [One optimizer a round]: an owner puts its tensors together a few at a time, in rounds. Each
round has its own instance of the wrapped class, which is stepped once a step, so an optimizer that
counts steps in its groups or in itself still counts right.
"""

import copy
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from isoshard.layout.placement import Placement
from isoshard.optim import kinds, owners, pieces
from isoshard.optim.fused import FusedAdam
from isoshard.optim.kinds import options_of
from isoshard.optim.owners import Status
from isoshard.optim.pieces import Owned, Piece, Window
from isoshard.optim.team import Team
from isoshard.runtime import internals
from isoshard.runtime.marks import this_rank
from isoshard.sharding import is_spread, meet, placement_of, together

Group = dict[str, Any]


class Plan:
    """All ranks make the same calls. `groups` are always the outer optimizer's."""

    def __init__(
        self,
        factory: kinds.Factory,
        replicas: tuple[int, ...],
        groups: Sequence[Group],
        given: Sequence[Group],
    ) -> None:
        self.pieces: dict[Tensor, Piece] = {}
        self.optimizers: dict[int, Optimizer] = {}  # by round
        self.owned: dict[Team, list[Owned]] = {}
        self._factory = factory
        self._replicas = replicas
        self._elementwise = kinds.class_of(factory) in kinds.ELEMENTWISE
        self._defaults = getattr(factory, "keywords", {})
        self._given: list[Group] = []  # each group's options as the user wrote them
        self._teams: dict[tuple[int, ...], Team] = {}
        self._sole_owner: int | None = None
        self._choose_sole_owner(groups, given)
        self.extend(groups, given)

    def extend(self, groups: Sequence[Group], given: Sequence[Group]) -> None:
        """Take on the last of `groups`, whose options are `given`. On failure, nothing changes."""
        first = len(self._given)
        ledgers = {team: copy.deepcopy(team.ledger) for team in self._teams.values()}
        added = self._place(groups, first, given)
        before, self._given = dict(self.optimizers), [*self._given, *given]
        teams = _by_team(added, self._teams)
        error: Exception | None = None
        for number in range(max((piece.round for piece in added), default=0) + 1):
            now = [piece for piece in added if piece.round == number]
            # A constructor may look at the values, to keep a master copy, say.
            for team, owned in teams.items():
                owners.bring(team, [(p, Status.UNUSED) for p in owned if p.round == number])
            for window in (piece for piece in now if isinstance(piece, Window)):
                window.open()
            try:
                self._hand_over(number, now, groups)
            except Exception as raised:
                error = error or raised
            for piece in now:
                piece.close()
        for number in self.optimizers if error is None else ():
            self._hand_over(number, [], groups)
        if error := _agree(self._teams.values(), error):
            self.optimizers, self._given = before, self._given[:first]
            for optimizer in before.values():
                del optimizer.param_groups[first:]
                for piece in added:
                    optimizer.state.pop(piece.proxy, None)
            for team, ledger in ledgers.items():
                team.ledger = ledger
            raise error
        self.pieces.update((piece.param, piece) for piece in added)
        for group, inner in list(zip(groups, self.optimizers[0].param_groups, strict=True))[first:]:
            group.update(options_of(inner) | options_of(group))
        self._index()

    def rebind(self, groups: Sequence[Group]) -> None:
        """Follow parameters to their new memory. Their pieces come back without state."""
        for param, old in self.pieces.items():
            place = param, placement_of(param, old.placement.ranks), old.group, old.index
            new = self.pieces[param] = (
                Owned(*place, old.owner, old.round)
                if old.owner is not None
                else pieces.in_place(*place, groups[old.group])
            )
            if (optimizer := old.optimizer) is not None:
                optimizer.state.pop(old.proxy, None)
                new.optimizer = optimizer
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["params"].clear()
        for piece in self.pieces.values():
            if piece.optimizer is not None:
                piece.optimizer.param_groups[piece.group]["params"].append(piece.proxy)
        self.share_options(groups)
        self._index()

    def meet(self, call: str, teams: Iterable[Team]) -> None:
        for team in teams:
            together(call, [piece.param for piece in self.owned.get(team, [])[:1]])
            meet(call, team.ranks)

    def team_of(self, placement: Placement) -> Team:
        ranks = tuple(sorted(placement.ranks))
        if ranks not in self._teams:
            self._teams[ranks] = Team(ranks)
        return self._teams[ranks]

    @torch.no_grad()
    def step(self, groups: Sequence[Group], kwargs: Mapping[str, Any], *, joined: bool) -> None:
        statuses = {team: self._survey(team, groups, joined) for team in self.owned}
        self.share_options(groups)
        error: Exception | None = None
        for number in range(self._rounds):
            due = {
                team: [(p, status) for p, status in found if status and p.round == number]
                for team, found in statuses.items()
            }
            for team, found in due.items():
                owners.bring(team, found)
            try:
                if number == 0:
                    self._step_first(kwargs)
                elif number in self.optimizers:
                    self.optimizers[number].step(**kwargs)
            except Exception as raised:  # the other ranks are waiting for our tensors
                error = error or raised
            for team, found in due.items():
                owners.send_back(team, [piece for piece, _ in found])
                with internals.without_overrides():
                    increment_version([piece.param for piece, _ in found])
                for piece, _ in found:
                    piece.close()
        if error := _agree(self.owned, error):
            raise error
        options = [options_of(group) for group in self.optimizers[0].param_groups]
        for team in self.owned if self._sole_owner is not None else ():
            options = team.from_rank(team.ranks[0], options)
        for group, changed in zip(groups, options, strict=True):
            group.update(changed)

    def share_options(self, groups: Sequence[Group]) -> None:
        options = [options_of(group) for group in groups]
        for number, optimizer in self.optimizers.items():
            # Copies, or every round would advance a counter that is a tensor.
            mine = copy.deepcopy(options) if number else options
            for inner, each in zip(optimizer.param_groups, mine, strict=True):
                inner.update(each)

    def _step_first(self, kwargs: Mapping[str, Any]) -> None:
        """Step the first round's optimizer, which also has all that needs no owner."""
        if self._short_cut is not None and not kwargs and self._short_cut.step():
            return
        stepped, windows = [], []
        with internals.without_overrides():
            for piece in self._direct:
                if (gradient := piece.param.grad) is not None:
                    piece.proxy.grad = internals.local_tensor(gradient)  # type: ignore[arg-type]
                    stepped.append(piece)
            for window in self._windows:
                if (gradient := window.param.grad) is not None:
                    window.open()
                    window.proxy.grad = window.padded(internals.local_tensor(gradient))  # type: ignore[arg-type]
                    windows.append(window)
        try:
            if self._sole_owner in (None, this_rank()):
                self.optimizers[0].step(**kwargs)
        finally:
            for piece in stepped:
                piece.proxy.grad = None
            for window in windows:
                window.write_back()
                window.close()
            with internals.without_overrides():
                increment_version([piece.param for piece in (*stepped, *windows)])

    def _survey(
        self, team: Team, groups: Sequence[Group], joined: bool
    ) -> list[tuple[Owned, Status]]:
        """Agree on what has a gradient, and bring ranks that have joined up to date."""
        owned = self.owned[team]
        self.meet("optimizer.step", [team])
        mine = [Status.FROZEN if joined else owners.status_of(piece) for piece in owned]
        *codes, anyone_joined = team.highest([*mine, joined])
        statuses = list(zip(owned, map(Status, codes), strict=True))
        if anyone_joined:
            flags = team.highest(joined and rank == this_rank() for rank in team.ranks)
            done = {rank for rank, flag in zip(team.ranks, flags, strict=True) if flag}
            lender = team.ranks[flags.index(0)]
            options = team.from_rank(lender, [options_of(group) for group in groups])
            for group, current in zip(groups, options, strict=True) if joined else ():
                group.update(current)
            owners.lend_gradients(team, statuses, lender, done)
        return statuses

    def _choose_sole_owner(self, groups: Sequence[Group], given: Sequence[Group]) -> None:
        if self._elementwise:
            return
        params = [param for group in groups for param in group["params"]]
        teams = {frozenset(placement_of(param, self._replicas).ranks) for param in params}
        widest = max(teams, key=len, default=frozenset())
        as_given = [each | {"params": g["params"]} for g, each in zip(groups, given, strict=True)]
        if len(widest) < 2 or not kinds.couples_tensors(self._factory, as_given):
            return
        name, self._sole_owner = kinds.name_of(self._factory), min(widest)
        self._replicas = tuple(sorted(widest))
        warnings.warn(
            f"{name} updates each tensor from the gradients of others, so rank {min(widest)} "
            "steps all parameters at once and holds all the state. The results are right, but "
            "that rank needs memory for the whole model.",
            stacklevel=2,
        )

    def _place(self, groups: Sequence[Group], first: int, given: Sequence[Group]) -> list[Piece]:
        placed: dict[tuple[int, int], Piece] = {}
        wanting: dict[Team, list[tuple[Tensor, Placement, int, int]]] = {}
        for number, options in enumerate(given, first):
            options = self._defaults | options | options_of(groups[number])
            for index, param in enumerate(groups[number]["params"]):
                place = param, (placement := placement_of(param, self._replicas)), number, index
                if self._sole_owner is not None and set(placement.ranks) != set(self._replicas):
                    raise ValueError(
                        f"{kinds.name_of(self._factory)} needs all parameters at once, but they "
                        "are spread over different ranks. Give each model its own optimizer."
                    )
                if self._wants_owner(param, placement, options):
                    wanting.setdefault(self.team_of(placement), []).append(place)
                else:
                    placed[number, index] = pieces.in_place(*place, options)
        for team, places in wanting.items():
            placed.update(((p.group, p.index), p) for p in self._give_out(team, places))
        return [placed[key] for key in sorted(placed)]

    def _wants_owner(self, param: Tensor, placement: Placement, options: Group) -> bool:
        if len(placement.ranks) == 1:
            return False
        is_replica = not is_spread(param)
        return is_replica or not self._elementwise or pieces.needs_owner(param, placement, options)

    def _give_out(
        self, team: Team, places: list[tuple[Tensor, Placement, int, int]]
    ) -> Iterable[Owned]:
        meet("ShardedOptimizer", team.ranks)
        team.require_equal(
            [(placement.shape, param.dtype, *where) for param, placement, *where in places],
            "parameters",
        )
        trainable = team.highest(param.requires_grad for param, *_ in places)
        sizes = [math.prod(placement.shape) * param.itemsize for param, placement, _, _ in places]
        for at in sorted(range(len(places)), key=lambda at: -sizes[at]):
            if self._sole_owner is not None:
                yield Owned(*places[at], self._sole_owner, 0)
                continue
            owner = team.ledger.owner(sizes[at], trainable=bool(trainable[at]))
            number = team.ledger.round(owner, sizes[at]) if places[at][1].is_cut else 0
            yield Owned(*places[at], owner, number)

    def _hand_over(self, number: int, added: list[Piece], groups: Sequence[Group]) -> None:
        """Give a round's optimizer the groups that it lacks, with this rank's pieces of them."""
        mine = [piece for piece in added if piece.owner in (None, this_rank())]
        if number and not mine and number not in self.optimizers:
            return
        inner: list[Group] = [copy.deepcopy(each) | {"params": []} for each in self._given]
        for piece in mine:
            names = groups[piece.group].get("param_names")
            entry = piece.proxy if names is None else (names[piece.index], piece.proxy)
            inner[piece.group]["params"].append(entry)
        for group, outer in zip(inner, groups, strict=True):
            if "param_names" in outer:
                group["param_names"] = []
        if (optimizer := self.optimizers.get(number)) is None:
            optimizer = self.optimizers[number] = self._make(inner)
        for group in inner[len(optimizer.param_groups) :]:
            optimizer.add_param_group(group)
        for piece in mine:
            piece.optimizer = optimizer

    def _make(self, groups: list[Group]) -> Optimizer:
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

    def _index(self) -> None:
        everything = self.pieces.values()
        self.owned = _by_team(everything, self._teams)
        self._rounds = max((piece.round for piece in everything), default=0) + 1
        self._direct = [p for p in everything if type(p) is Piece and p.proxy is not p.param]
        self._windows = [piece for piece in everything if isinstance(piece, Window)]
        first = self.optimizers[0], self._direct
        self._short_cut = FusedAdam(*first) if FusedAdam.serves(*first) else None


def _by_team(
    among: Iterable[Piece], teams: Mapping[tuple[int, ...], Team]
) -> dict[Team, list[Owned]]:
    owned: dict[Team, list[Owned]] = {}
    for piece in among:
        if isinstance(piece, Owned):
            owned.setdefault(teams[tuple(sorted(piece.placement.ranks))], []).append(piece)
    return owned


def _agree(teams: Iterable[Team], error: Exception | None) -> Exception | None:
    for team in teams:
        error = team.failure(error)
    return error
