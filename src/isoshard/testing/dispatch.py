"""The main pytest process's part: hand multi-rank items to ranks, and report what they found.

Such an item goes through pytest's usual steps here, with no fixtures and no body. Its setup runs
the whole test on the ranks, and its reports then take on their verdict.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial

import pytest

from isoshard.launch.spawn import check_seconds
from isoshard.testing import settings
from isoshard.testing.devices import SessionLauncher
from isoshard.testing.verdict import ItemVerdict
from isoshard.testing.warm import WarmRanks


class ItemDispatcher:
    def __init__(self, config: pytest.Config, launcher: SessionLauncher) -> None:
        self._launcher = launcher
        self._warm = WarmRanks(config, launcher)
        self._verdict: ItemVerdict | None = None
        self._refusal: BaseException | None = None
        text = config.getini("ranks_timeout")
        try:
            self._timeout = check_seconds("ranks_timeout", float(text))
        except ValueError:
            raise pytest.UsageError(
                f"ranks_timeout must be a positive number of seconds, not {text!r}."
            ) from None

    # Innermost, so that the ranks' coverage is merged before pytest-cov reports it.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._warm.files = sorted(
            {str(item.path) for item in session.items if settings.is_multi_rank(item)}
        )
        if self._warm.files and not session.config.getoption("collectonly"):
            self._launcher.warm_up()
        try:
            return (yield)
        finally:
            self._warm.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self._verdict = self._launcher.fallback = None
        if settings.is_multi_rank(item):
            self._take_over(item, nextitem)
        return (yield)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._verdict = self._refusal = None
        if mark := item.get_closest_marker("accelerators"):
            with self._refusal_postponed():
                self._launcher.require_accelerators(mark)
            if self._refusal:
                self._take_over(item, None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._verdict:
            self._verdict.apply(report)
        if report.when == "call" and self._launcher.fallback:
            report.ranks_on_cpu = self._launcher.fallback  # type: ignore[attr-defined]
        if report.when == "call" and self._launcher.skipped:
            report.ranks_not_preloaded = self._launcher.skipped  # type: ignore[attr-defined]
        return report

    def _take_over(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        vars(item).update(
            setup=partial(self._run, item, nextitem),
            runtest=partial(self._replay, "call"),
            teardown=partial(self._replay, "teardown"),
        )

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        if self._refusal:
            return
        asked = settings.of_item(item)
        with self._refusal_postponed():
            self._verdict = self._warm.run(item, nextitem, asked, asked.timeout or self._timeout)
        self._replay("setup")

    @contextmanager
    def _refusal_postponed(self) -> Iterator[None]:
        """A missing device fails the test. Raised during setup, it would count as an error."""
        try:
            yield
        except pytest.fail.Exception as refusal:
            self._refusal = refusal

    def _replay(self, phase: str) -> None:
        if self._refusal and phase == "call":
            raise self._refusal
        # Raising lets other plugins see the failure. `ItemVerdict.apply` then puts in the details.
        if self._verdict and (problem := self._verdict.problem(phase)):
            pytest.fail(problem, pytrace=False)
