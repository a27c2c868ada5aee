"""What a check found. Plain data, with nothing of torch."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from isoshard.runtime.terminal import counted, printable

Verdict = Literal["equal", "different", "inconclusive"]
Kind = Literal["initial", "gradient", "weight", "buffer"]
Status = Literal["identical", "equal", "noisy", "different"]

KINDS: tuple[Kind, ...] = get_args(Kind)
# These causes keep a check from telling. All others show a difference.
_OBSTACLES = frozenset(
    """batch-size data incomparable no-signal no-step needs-gpu noisy not-distributed not-divided
    random recording reference-failed unrepeatable""".split()  # noqa: SIM905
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

    @property
    def when(self) -> str:
        kind = "weights" if self.kind == "weight" else self.kind
        return f"step {self.step} {kind}" if self.step else "initial weights"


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

    @property
    def headline(self) -> str:
        ranks = counted(self.ranks, "rank")
        if not self.findings:
            how = "bit-identical to" if self.identical else "within rounding of"
            return f"EQUAL on {ranks}: {how} one process for {counted(self.steps, 'step')}"
        first = self.findings[0]
        line = f"{'DIFFERENT' if self.verdict == 'different' else 'COULD NOT TELL'} on {ranks}"
        if first.step is not None:
            line += f": step {first.step}" if first.step else ": before the first step"
        return f"{line}, `{printable(first.parameter, keep='')}`" if first.parameter else line
