"""The figures, as a table and as JSON."""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from isoshard.cli.bench.spec import Case, Engine
from isoshard.cli.display import print_table

_YARDSTICKS = ("floor", "ddp", "fsdp2")
_STATE_BYTES = 16  # per parameter: an fp32 weight, its gradient and Adam's two moments


@dataclass
class Figures:
    engine: Engine
    seconds: list[float] = field(default_factory=list)
    loss: float | None = None  # the first rank's, at the last step
    sent_bytes: int | None = None  # per step, from the first rank's host
    peak_bytes: dict[str, int] = field(default_factory=dict)  # by allocator setting


@dataclass
class Result:
    case: Case
    parameters: int
    engines: dict[str, Figures]

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(f.seconds) for name, f in self.engines.items() if f.seconds}

    def ratios(self, name: str) -> dict[str, float]:
        medians = self.medians()
        return {other: medians[name] / medians[other] for other in _YARDSTICKS if other in medians}

    def copies(self, name: str) -> dict[str, float]:
        """Peak memory, in copies of the model's training state."""
        peaks = self.engines[name].peak_bytes
        return {key: peak / (_STATE_BYTES * self.parameters) for key, peak in peaks.items()}


def show(result: Result) -> None:
    rows = []
    for name, figures in result.engines.items():
        row = {"engine": name}
        if figures.seconds:
            row["ms a step"] = f"{result.medians()[name] * 1e3:,.1f}"
            row["range"] = f"{min(figures.seconds) * 1e3:,.0f}-{max(figures.seconds) * 1e3:,.0f}"
            row |= {f"÷ {other}": f"{ratio:.2f}" for other, ratio in result.ratios(name).items()}
            row["loss"] = f"{figures.loss:.4f}"
        if figures.sent_bytes is not None:
            row["MB sent"] = f"{figures.sent_bytes / 1e6:,.1f}"
        row |= {f"PSS, {key}": f"{copies:.2f}×" for key, copies in result.copies(name).items()}
        rows.append(row)
    case = result.case
    print_table(
        f"{case.model}: {result.parameters:,} parameters; ranks: {case.ranks}; "
        f"tokens a rank: {case.tokens}; threads a rank: {case.threads}",
        rows,
    )
    if any(figures.peak_bytes for figures in result.engines.values()):
        print(
            "PSS: the ranks' peak sum above idle, in copies of weights, gradients and moments. "
            "mmap: with MALLOC_MMAP_THRESHOLD_=131072.\n"
        )


def record(results: Sequence[Result], setup: dict[str, Any]) -> dict[str, Any]:
    def engine(result: Result, name: str) -> dict[str, Any]:
        return {
            **asdict(result.engines[name]),
            "median_seconds": result.medians().get(name),
            "ratios": result.ratios(name),
            "peak_copies": result.copies(name),
        }

    runs = [
        {
            **asdict(result.case),
            "parameters": result.parameters,
            "engines": {name: engine(result, name) for name in result.engines},
        }
        for result in results
    ]
    return {"command": ["isoshard", *sys.argv[1:]], **setup, "runs": runs}
