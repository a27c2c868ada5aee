"""How far the ranks' tensors are from one process's, and how far they may be."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor

from isoshard.parity import noise
from isoshard.parity.findings import KINDS, Cell, Status
from isoshard.parity.pieces import chunks, distance, dot, finite, norm
from isoshard.parity.record import Key, RunRecord

# A tolerance is this many times the largest effect that a perturbation had.
MARGIN = 5.0
# A tolerance above this share of a gradient or an update would hide a real mistake.
TOO_NOISY = 0.5


@dataclass
class Fit:
    """How well the ranks' values are explained as a multiple of one process's."""

    ours: float = 0.0  # squared norms
    theirs: float = 0.0
    product: float = 0.0

    @classmethod
    def of(cls, ours: Tensor, theirs: Tensor, origin: Tensor | None = None) -> "Fit":
        fit = cls()
        for a, b, *rest in chunks(ours, theirs, *([] if origin is None else [origin])):
            (a, aa), (b, bb) = (finite(each - rest[0] if rest else each) for each in (a, b))
            fit += cls(aa, bb, dot(a, b))
        return fit

    def __add__(self, other: "Fit") -> "Fit":
        return Fit(self.ours + other.ours, self.theirs + other.theirs, self.product + other.product)

    @property
    def factor(self) -> float:
        return self.product / self.ours if self.ours else math.nan

    def is_multiple(self, factor: float, tolerance: float) -> bool:
        """Whether the ranks' values are `factor` times one process's, up to rounding."""
        square = self.theirs - 2 * factor * self.product + factor**2 * self.ours
        residue = math.sqrt(max(square - 1e-14 * self.theirs, 0))  # less its own rounding
        return residue <= tolerance * max(factor, 1)


@dataclass
class Gap:
    """One tensor at one step. Distances are Euclidean, and absolute."""

    key: Key
    error: float
    size: float = 0.0  # of one process's gradient, update or initial weights
    scale: float = 0.0  # what the report divides distances by
    grain: float = 0.0  # the distance, per unit of roughness, that one rounding can make
    spread: float = 0.0  # between replicas
    error_of_sum: float = math.inf  # if the replicas were added
    find_fit: Callable[[], Fit] | None = None  # None if only one side has the tensor
    finite: bool = True  # in one process
    floor: float = 0.0  # the tolerance, at least
    noise: float = 0.0
    tolerance: float = 0.0

    @functools.cached_property
    def fit(self) -> Fit | None:
        """It takes double precision, and only an explanation needs it."""
        return self.find_fit and self.find_fit()

    @property
    def excess(self) -> float:
        worst = max(self.error, self.spread)
        return worst / self.tolerance if self.tolerance else math.inf if worst else 0.0

    @property
    def apart(self) -> bool:
        return self.spread > self.tolerance

    @property
    def noisy(self) -> bool:
        return not self.finite or self.tolerance > TOO_NOISY * self.size

    @property
    def status(self) -> Status:
        if self.excess > 1:
            return "different"
        if self.finite and not self.excess:
            return "identical"
        return "noisy" if self.noisy else "equal"

    def is_multiple(self, factor: float) -> bool:
        return self.fit is not None and self.fit.is_multiple(factor, self.tolerance)

    def cell(self) -> Cell:
        relative = (each / (self.scale or 1) for each in (self.error, self.spread, self.tolerance))
        return Cell(self.key.name, self.key.step, self.key.kind, self.status, *relative)


class Gaps:
    """Every comparison between the ranks' record and one process's, earliest first."""

    def __init__(self, ranks: RunRecord, alone: RunRecord, rtol: float) -> None:
        self.ranks, self.alone, self._rtol = ranks, alone, rtol
        self.steps = min(ranks.completed, alone.completed)
        self._roundings = max(2, math.sqrt(ranks.ranks))  # on a gradient's way through the ranks
        order = {name: index for index, name in enumerate(alone.shapes | ranks.shapes)}
        keys = [key for key in alone.pieces | ranks.pieces if key.step <= self.steps]
        keys.sort(key=lambda key: (key.step, KINDS.index(key.kind), order.get(key.name, 0)))
        self.all = [gap for key in keys if (gap := self._measure(key))]
        self.groups = {at: list(gaps) for at, gaps in groupby(self.all, lambda gap: gap.key[:2])}
        self._allow_for_cancellation()
        self.reduced_in_step = self._allow_for_late_reduction()
        self.add_noise(alone)

    def different(self) -> list[Gap]:
        return [gap for gap in self.all if gap.status == "different"]

    def beside(self, gap: Gap) -> list[Gap]:
        """All gaps of the same step and kind."""
        return self.groups[gap.key[:2]]

    def changed_settings(self, key: Key) -> dict[str, tuple[Any, Any]]:
        """The optimizer's settings that differ: the ranks' value, then one process's."""
        theirs, ours = (r.steps[key.step].settings[key.name] for r in (self.ranks, self.alone))
        shared = (name for name in ours if name in theirs)
        return {n: (theirs[n], ours[n]) for n in shared if not _close(theirs[n], ours[n])}

    def add_noise(self, other: RunRecord) -> None:
        """Widen the tolerances by another one-process run's distances, and its layers' dtype."""
        rounding = self._roundings * other.roughness
        draws: dict[tuple[str, str], list[float]] = defaultdict(list)
        for gap in self.all:
            moved = other.moves.get(gap.key, math.inf)
            if gap.key.kind != "initial" and math.isfinite(moved):
                gap.noise = max(gap.noise, moved)
            if gap.key.kind in ("gradient", "buffer"):
                gap.floor = max(gap.floor, rounding * gap.grain)
            draws[gap.key[1:]].append(gap.noise)
        for gap in self.all:
            # One measurement of a small tensor's noise may be low by chance, so use its median too.
            usual = statistics.median_high(draws[gap.key[1:]]) if gap.size else 0.0
            gap.tolerance = max(MARGIN * max(gap.noise, usual), gap.floor, self._rtol * gap.size)

    def _measure(self, key: Key) -> Gap | None:
        if key not in self.alone.pieces or key not in self.ranks.pieces:
            trained = self.alone.has_values(key) or self.ranks.has_values(key)
            return Gap(key, math.inf) if key.kind == "gradient" and trained else None
        if key.kind == "buffer" and not self._is_trained(key):
            return None
        ours, whole = self.alone.whole(key).values, self.ranks.whole(key)
        theirs = whole.values
        gap = Gap(key, distance(ours, theirs), spread=whole.spread)
        gap.find_fit = functools.partial(self._fit, key)
        gap.size = length = norm(ours)
        if (before := self._before(key)) is not None:
            gap.size = distance(ours, before)
            gap.size = gap.size if math.isfinite(gap.size) else math.sqrt(self._fit(key).ours)
        gap.scale = gap.size or length
        roughness = max(noise.roughness(ours.dtype), noise.roughness(theirs.dtype))
        largest = _largest(ours) if ours.numel() and roughness else 0.0
        # In a small tensor, one value that rounds the other way is much of the norm.
        gap.grain = length + (2 * largest if math.isfinite(largest) else 0.0)
        if key.kind in ("gradient", "buffer"):
            gap.floor = self._roundings * roughness * gap.grain
            gap.finite = math.isfinite(largest)
            gap.error_of_sum = distance(ours, whole.summed()) if whole.spread else math.inf
        elif key.kind == "initial" or not self.changed_settings(key):
            gap.floor = roughness * gap.grain
        return gap

    def _is_trained(self, key: Key) -> bool:
        """A buffer that never changes may describe its rank, and shows in the gradients."""
        steps = (self.alone.pieces.get(key._replace(step=step), []) for step in self.alone.steps)
        changes = len({piece.file for pieces in steps for piece in pieces}) > 1
        return changes and self.ranks.fits(key, self.alone.pieces[key][0].place.shape)

    def _before(self, key: Key) -> Tensor | None:
        """What matters of a weight is its update, which may be tiny beside it."""
        is_weight = key.kind == "weight"
        return self.ranks.whole(self.ranks.weights_before(key)).values if is_weight else None

    def _fit(self, key: Key) -> Fit:
        return Fit.of(self.alone.whole(key).values, self.ranks.whole(key).values, self._before(key))

    def _allow_for_cancellation(self) -> None:
        """A gradient whose terms cancel to zero still has their rounding error: allow for it."""
        for (_, kind), group in self.groups.items():
            gaps = [gap for gap in group if kind == "gradient" and gap.find_fit]
            pieces = [self.alone.pieces[gap.key][0] for gap in gaps]
            counts = [math.prod(piece.place.shape) for piece in pieces]
            typical = total(gaps, "size") / math.sqrt(sum(counts) or 1)
            for gap, piece, count in zip(gaps, pieces, counts, strict=True):
                gap.floor += noise.sum_roughness(piece.dtype) * typical * math.sqrt(count)

    def _allow_for_late_reduction(self) -> set[str]:
        """Replicas' gradients may differ if the optimizer reduces them, and so keeps them alike."""
        weights = [gap for gap in self.all if gap.key.kind == "weight"]
        apart = {gap.key.name for gap in weights if gap.spread}
        late = [
            gap
            for gap in self.all
            if gap.key.kind == "gradient" and gap.key.name not in apart and gap.spread > gap.floor
        ]
        names = {gap.key.name for gap in late}
        if not any(gap.fit and gap.fit.theirs for gap in weights if gap.key.name in names):
            return set()  # Weights that never move stay alike anyway.
        for gap in late:
            gap.error, gap.spread = min(gap.error, gap.error_of_sum), 0.0
        return names


def total(gaps: Iterable[Gap], figure: Literal["error", "size", "floor", "tolerance"]) -> float:
    """A figure of several tensors, as if they were one."""
    return math.hypot(*(getattr(gap, figure) for gap in gaps))


def _largest(values: Tensor) -> float:
    ends = torch.aminmax(values.abs() if values.is_complex() else values)
    return float(torch.stack(ends).abs().max())


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_close, a, b))
    return isinstance(a, list) or isinstance(b, list) or math.isclose(a, b, rel_tol=1e-6)
