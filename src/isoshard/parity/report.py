"""What a check found. Plain data, with nothing of torch."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

Verdict = Literal["equal", "different", "inconclusive"]
Kind = Literal["initial", "gradient", "weight"]
Status = Literal["identical", "equal", "noisy", "different"]

KINDS: tuple[Kind, ...] = get_args(Kind)
# These causes keep a check from telling. All others show a difference.
_OBSTACLES = frozenset(
    """data incomparable no-signal no-step noisy not-distributed random recording reference-failed
    unrepeatable""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Cell:
    """One tensor at one step.

    Distances are Euclidean, and relative to one process's gradient, update or initial weights.
    """

    parameter: str
    step: int
    kind: Kind
    status: Status
    error: float  # from one process
    spread: float  # between replicas
    tolerance: float

    @property
    def excess(self) -> float:
        """The larger distance, as a multiple of the tolerance."""
        worst = max(self.error, self.spread)
        return worst / self.tolerance if self.tolerance else math.inf if worst else 0.0


@dataclass(frozen=True)
class Finding:
    """A difference, or the reason why the check could not tell."""

    cause: str
    message: str
    step: int | None = None  # from 1; 0 for the initial weights
    parameter: str | None = None
    details: str = ""  # stacks and output

    @property
    def proves(self) -> bool:
        return self.cause not in _OBSTACLES


@dataclass(frozen=True)
class Comparison:
    """One rank count against one process."""

    ranks: int
    steps: int
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    cells: tuple[Cell, ...]

    @property
    def verdict(self) -> Verdict:
        if not self.findings:
            return "equal"
        return "different" if any(each.proves for each in self.findings) else "inconclusive"

    @property
    def identical(self) -> bool:
        return not self.findings and not any(cell.error or cell.spread for cell in self.cells)


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `isoshard.check`. It is true if it is `ok`, and `str` gives its text."""

    comparisons: tuple[Comparison, ...]

    @property
    def verdict(self) -> Verdict:
        return self.worst.verdict

    @property
    def ok(self) -> bool:
        return self.verdict == "equal"

    @property
    def identical(self) -> bool:
        """Whether every tensor had the same bits as in one process."""
        return all(each.identical for each in self.comparisons)

    @property
    def finding(self) -> Finding | None:
        """What the report leads with, unless it is `ok`."""
        return next(iter(self.worst.findings), None)

    @property
    def worst(self) -> Comparison:
        order = ("different", "inconclusive", "equal")
        return min(self.comparisons, key=lambda each: (order.index(each.verdict), each.identical))

    def to_json(self) -> str:
        """Everything in the report. A distance that is not finite is null."""
        comparisons = [
            {
                "ranks": each.ranks,
                "verdict": each.verdict,
                "identical": each.identical,
                "steps": each.steps,
                "findings": _plain(each.findings),
                "notes": each.notes,
                "cells": _plain(each.cells),
            }
            for each in self.comparisons
        ]
        summary = {"verdict": self.verdict, "identical": self.identical}
        finding = self.finding and vars(self.finding)
        return json.dumps({**summary, "finding": finding, "comparisons": comparisons}, indent=1)

    def to_html(self) -> str:
        """One page that needs no other file."""
        from isoshard.parity import page

        return page.render(self)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        from isoshard.parity import text

        return text.render(self)

    def __repr__(self) -> str:
        return f"<Report {self.verdict}{f': {self.finding.message}' if self.finding else ''}>"


def _plain(items: Iterable[Cell | Finding]) -> list[dict[str, Any]]:
    return [{k: None if v == math.inf else v for k, v in vars(item).items()} for item in items]
