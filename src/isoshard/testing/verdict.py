"""Turn the reports of all ranks into the one verdict that pytest shows."""

import builtins
import warnings
from dataclasses import dataclass, replace
from typing import Any

import pytest

from isoshard.launch.failure import Failure, RankError, alike
from isoshard.runtime.errors import name_ranks


@dataclass(frozen=True)
class RankReport:
    """A rank's report on its setup, call or teardown."""

    rank: int
    report: dict[str, Any]  # As pytest serializes it.
    failure: Failure | None  # What it raised, even if that was expected.


@dataclass(frozen=True)
class Warned:
    """A warning from a rank, for pytest's summary."""

    category: str
    message: str
    filename: str
    lineno: int


@dataclass(frozen=True)
class _PhaseResult:
    rank: int
    report: pytest.TestReport
    failure: Failure | None

    @property
    def weight(self) -> int:
        """The lightest finding decides."""
        if self.failure and self.failure.lost_peer:
            return 2
        if self.report.failed:
            # With no exception it is a strict xfail that passed, which another rank may undo.
            return 0 if self.failure else 3
        return 1 if self.report.skipped else 4


class ItemVerdict:
    def __init__(
        self,
        item: pytest.Item,
        notes: list[RankReport | Warned],
        error: RankError | None,
        output: list[dict[str, str]],
    ) -> None:
        config, self._error, self._size = item.config, error, len(output)
        load = config.hook.pytest_report_from_serializable
        findings = [
            _PhaseResult(note.rank, load(config=config, data=note.report), note.failure)
            for note in notes
            if isinstance(note, RankReport)
        ]
        blame = error.failures if error else []
        findings.sort(
            key=lambda each: (
                each.weight,
                blame.index(each.failure) if each.failure in blame else 0,
                each.report.when != "call",
                each.rank,
            )
        )
        self._findings = findings
        self._body = next((each for each in findings if each.report.when != "teardown"), None)
        self._fatal = self._without_report()
        self._teardown = next((each for each in findings if each.report.when == "teardown"), None)
        if self._teardown and self._teardown.weight > 1 and not self._all_else_passed():
            self._teardown = None
        _attach(item, findings, output)
        for warned in dict.fromkeys(note for note in notes if isinstance(note, Warned)):
            _record(item, warned)

    def problem(self, phase: str) -> str | None:
        """Why this phase fails, if it does."""
        if self._fatal:
            return self._fatal if phase == "call" else None
        finding = self._deciding(phase)
        if finding and finding.failure and finding.report.failed:
            return f"Rank {finding.rank} {finding.failure.summary}"
        return None

    def apply(self, report: pytest.TestReport) -> None:
        """Give the main process's report on a phase the outcome of that phase on the ranks."""
        durations = [each.report.duration for each in self._findings if each.report.when == "call"]
        if durations and report.when == "setup":  # Here, all the time passed during setup.
            report.duration = max(report.duration - max(durations), 0)
        elif durations and report.when == "call":
            report.duration = max(durations)
        finding = self._deciding(report.when)
        if finding is None or (report.when == "teardown" and finding.report.passed):
            return
        report.outcome, report.longrepr = finding.report.outcome, finding.report.longrepr
        vars(report).pop("wasxfail", None)
        if hasattr(finding.report, "wasxfail"):
            report.wasxfail = finding.report.wasxfail
        if finding.failure and finding.report.failed and self._error:
            report.longrepr = self._explain(finding.report.longrepr, finding.failure, self._error)

    def _deciding(self, phase: str) -> _PhaseResult | None:
        if phase == "teardown":
            return self._teardown
        body = None if self._fatal else self._body
        return body if body and body.report.when == phase else None

    def _without_report(self) -> str | None:
        """The whole story, if the cause is a hang or a death, which leave no report."""
        if self._error is None:
            return None
        reported = {each.failure: each for each in self._findings if each.failure}
        for failure in self._error.failures:
            if failure not in reported:
                return str(self._error)
            if reported[failure].weight == 0:
                return None
        return None if self._error.timeout is None else str(self._error)

    def _all_else_passed(self) -> bool:
        return not self._fatal and self._body is not None and self._body.report.passed

    def _explain(self, longrepr: Any, failure: Failure, error: RankError) -> Any:
        """Put the rank's name before pytest's account of a failure, and the other ranks after."""
        groups = alike([each for each in error.failures if each.lost_peer == failure.lost_peer])
        same = next(group for group in groups if failure in group)
        who = name_ranks({each.rank for each in same})
        verb = "only lost a peer" if failure.lost_peer else "failed"
        heading = f"{who.capitalize()} of {self._size} {verb}:"
        others = "\n\n".join(error.paragraphs(omit=same))
        if not hasattr(longrepr, "chain"):
            return f"{heading}\n{longrepr}\n\n{others}".rstrip()
        nothing = replace(longrepr.reprtraceback, reprentries=[], extraline=None)
        longrepr.chain.insert(0, (nothing, None, heading))
        if longrepr.reprcrash:
            longrepr.reprcrash.message = f"[{who}] {longrepr.reprcrash.message}"
        if others:
            longrepr.addsection("Other ranks", others)
        return longrepr


def _attach(item: pytest.Item, findings: list[_PhaseResult], output: list[dict[str, str]]) -> None:
    """Give the item each rank's output, log records and recorded properties."""
    latest = {
        each.rank: each.report for each in sorted(findings, key=lambda each: each.report.start)
    }
    for rank, streams in enumerate(output):
        sections = dict(latest[rank].sections) if rank in latest else {}
        log = "\n".join(
            text for title, text in sections.items() if title.startswith("Captured log")
        )
        for name, text in (*streams.items(), ("log", log)):
            item.add_report_section("call", f"{name} [rank {rank}]", text)
    for _, report in sorted(latest.items()):
        for recorded in report.user_properties:
            if recorded not in item.user_properties:
                item.user_properties.append(recorded)


def _record(item: pytest.Item, warned: Warned) -> None:
    # xdist imports the class in its main process, which may know only the built-in ones.
    category, text = getattr(builtins, warned.category, None), warned.message
    if category is None:
        category, text = Warning, f"{warned.category}: {text}"
    message = warnings.WarningMessage(category(text), category, warned.filename, warned.lineno)
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={
            "warning_message": message,
            "when": "runtest",
            "nodeid": item.nodeid,
            "location": None,
        }
    )
