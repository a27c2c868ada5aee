"""The result of `isoshard.check`."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from isoshard.parity import page, text
from isoshard.parity.findings import Cell, Comparison, Finding, Verdict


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
        return page.render(self._worst_first())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return text.render(self._worst_first())

    def __repr__(self) -> str:
        return f"<Report {self.verdict}{f': {self.finding.message}' if self.finding else ''}>"

    def _worst_first(self) -> list[Comparison]:
        worst = self.worst
        return sorted(self.comparisons, key=lambda each: each is not worst)


def _plain(items: Iterable[Cell | Finding]) -> list[dict[str, Any]]:
    return [{k: None if v == math.inf else v for k, v in vars(item).items()} for item in items]
