"""The report as text."""

import textwrap
from collections.abc import Sequence

from isoshard.parity.findings import Cell, Comparison, Finding, Kind
from isoshard.runtime.terminal import printable

_WIDTH = 100
_ROWS = 12


def render(comparisons: Sequence[Comparison]) -> str:
    sections = [section for each in comparisons for section in _sections(each)]
    return printable("\n\n".join(sections))


def headline(comparison: Comparison) -> str:
    ranks = _count(comparison.ranks, "rank")
    if comparison.verdict == "equal":
        how = "bit-identical to" if comparison.identical else "within rounding of"
        return f"EQUAL on {ranks}: {how} one process for {_count(comparison.steps, 'step')}"
    word = "DIFFERENT" if comparison.verdict == "different" else "COULD NOT TELL"
    return f"{word} on {ranks}{_where(comparison.findings[0])}"


def describe(cell: Cell) -> str:
    return f"step {cell.step} {label(cell.kind)}" if cell.step else "initial weights"


def label(kind: Kind) -> str:
    return "weights" if kind in ("initial", "weight") else kind


def _where(finding: Finding) -> str:
    if finding.step is None:
        return ""
    when = f"step {finding.step}" if finding.step else "before the first step"
    name = printable(finding.parameter or "", keep="")
    return f": {when}, `{name}`" if name else f": {when}"


def _sections(comparison: Comparison) -> list[str]:
    messages = [_wrap(finding.message) for finding in comparison.findings]
    sections = ["\n".join([headline(comparison), *messages])]
    sections += [finding.details for finding in comparison.findings if finding.details]
    if comparison.cells and not comparison.identical:
        sections.append(_table(comparison.cells))
    if comparison.notes:
        sections.append("\n".join(_wrap(f"Note: {note}") for note in comparison.notes))
    return sections


def _table(cells: Sequence[Cell]) -> str:
    """For each parameter, where it first differs, or else where it comes closest to that."""
    first: dict[str, Cell] = {}
    closest: dict[str, Cell] = {}
    for cell in cells:
        if cell.status == "different":
            first.setdefault(cell.parameter, cell)
    for cell in sorted(cells, key=lambda cell: -cell.excess):
        if cell.parameter not in first:
            closest.setdefault(cell.parameter, cell)
    chosen = [*first.values(), *closest.values()]
    rows = [["parameter", "at", "error", "between ranks", "tolerance", ""]]
    for cell in chosen[:_ROWS]:
        figures = (f"{x:.1e}" if x else "0" for x in (cell.error, cell.spread, cell.tolerance))
        rows.append([printable(cell.parameter, keep=""), describe(cell), *figures, cell.status])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(f"{v:{side}{n}}" for v, side, n in zip(row, "<<>>><", widths, strict=True))
        for row in rows
    ]
    if hidden := chosen[_ROWS:]:
        wrong = sum(cell.status == "different" for cell in hidden)
        lines.append(f"and {_count(len(hidden), 'more parameter')}, {wrong} of them different")
    return "\n".join(f"  {line}".rstrip() for line in lines)


def _wrap(message: str) -> str:
    return textwrap.fill(message, _WIDTH, break_long_words=False, break_on_hyphens=False)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
