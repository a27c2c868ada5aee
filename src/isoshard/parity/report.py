"""The result of `isoshard.check`, as text, as JSON and as a page."""

import json
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from markupsafe import Markup, escape

from isoshard.parity.findings import Cell, Comparison, Finding, Verdict
from isoshard.runtime.terminal import counted, printable

_ROWS = 12
_wrap = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False).fill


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
            vars(each)
            | {"verdict": each.verdict, "identical": each.identical}
            | {"findings": _plain(each.findings), "cells": _plain(each.cells)}
            for each in self.comparisons
        ]
        summary = {"verdict": self.verdict, "identical": self.identical}
        finding = self.finding and vars(self.finding)
        return json.dumps({**summary, "finding": finding, "comparisons": comparisons}, indent=1)

    def to_html(self) -> str:
        """One page that needs no other file, and has no scripts."""
        loader = jinja2.PackageLoader("isoshard.parity", "")
        templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
        templates.filters["prose"] = _prose
        page = templates.get_template("page.html", globals={"rows": _rows, "shade_of": _shade_of})
        return printable(page.render(comparisons=self._worst_first()))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return printable("\n\n".join(map(_text, self._worst_first())))

    def __repr__(self) -> str:
        return f"<Report {self.verdict}{f': {self.finding.message}' if self.finding else ''}>"

    def _worst_first(self) -> list[Comparison]:
        worst = self.worst
        return sorted(self.comparisons, key=lambda each: each is not worst)


def _plain(items: Iterable[Cell | Finding]) -> list[dict[str, Any]]:
    return [{k: None if v == math.inf else v for k, v in vars(item).items()} for item in items]


def _text(comparison: Comparison) -> str:
    findings = comparison.findings
    sections = ["\n".join([comparison.headline, *(_wrap(each.message) for each in findings)])]
    sections += [each.details for each in findings]
    if comparison.cells and not comparison.identical:
        sections.append(_table(comparison.cells))
    sections.append("\n".join(_wrap(f"Note: {note}") for note in comparison.notes))
    return "\n\n".join(filter(None, sections))


def _table(cells: Sequence[Cell]) -> str:
    """For each parameter, where it first differs, or else where it comes closest to that."""
    ranked = sorted(cells, key=lambda c: -math.inf if c.status == "different" else -c.excess)
    chosen = [next(iter(row.values())) for row in _rows(ranked).values()]
    rows = [["parameter", "at", "error", "between ranks", "tolerance", ""]]
    for cell in chosen[:_ROWS]:
        figures = (f"{x:.1e}" if x else "0" for x in (cell.error, cell.spread, cell.tolerance))
        rows.append([printable(cell.parameter, keep=""), cell.when, *figures, cell.status])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(f"{v:{side}{n}}" for v, side, n in zip(row, "<<>>><", widths, strict=True))
        for row in rows
    ]
    if hidden := chosen[_ROWS:]:
        wrong = sum(cell.status == "different" for cell in hidden)
        lines.append(f"and {counted(len(hidden), 'more parameter')}, {wrong} of them different")
    return "\n".join(f"  {line}".rstrip() for line in lines)


def _rows(cells: Sequence[Cell]) -> dict[str, dict[str, Cell]]:
    rows: dict[str, dict[str, Cell]] = {}
    for cell in cells:
        rows.setdefault(cell.parameter, {})[cell.when] = cell
    return rows


def _shade_of(cell: Cell) -> tuple[str, str]:
    """A cell's class on the page, and its label."""
    excess = cell.excess
    if cell.status == "equal":
        return "far" if excess < 0.1 else "near", f"{max(excess, 0.01):.2f}"
    if cell.status == "different":
        return "over" if excess < 10 else "gross", f"{excess:.3g}".replace("inf", "∞")
    return ("same", "=") if cell.status == "identical" else ("noisy", "?")


def _prose(words: str) -> Markup:
    return Markup(re.sub(r"`([^`]*)`", r"<code>\1</code>", str(escape(words))))
