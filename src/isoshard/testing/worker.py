"""A rank's part: a pytest session of its own, which runs the items that it is sent.

So fixtures, marks and assertions are pytest's own. Each file is collected when first needed.
"""

import gc
import os
import warnings
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch

from isoshard.launch.failure import Failure
from isoshard.launch.forkserver import Link
from isoshard.launch.launcher import save_work, set_environment
from isoshard.launch.rendezvous import World, seed_all
from isoshard.launch.supervisor import Done, Started
from isoshard.runtime import c10d
from isoshard.testing import DistributedTest, isolation
from isoshard.testing.verdict import RankReport, Warned

# Each test starts from this plus its rank: repeatable, and unlike its peers, as on a cluster.
_SEED = 0x5EED_0000
# How long a rank that failed or skipped stays for its peers to do the same.
_LINGER_SECONDS = 1.0
# What belongs to the main process alone.
_OPTIONS = {
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "cacheclear", "pyargs"), False),
    **dict.fromkeys(("stepwise", "stepwise_skip", "stepwise_reset"), False),
    **dict.fromkeys(("usepdb", "trace", "distload", "looponfail"), False),
    **dict.fromkeys(("xmlpath", "debug", "pastebin", "report_log"), None),
    "no_summary": True,
    "maxfail": 0,
    "numprocesses": 0,
    "dist": "no",
    "log_file": os.devnull,
    "timeout": 0,  # pytest-timeout's.
}
# Other plugins may add fields that cannot be pickled.
_REPORT_FIELDS = (
    *("nodeid", "location", "keywords", "when", "outcome", "longrepr", "wasxfail"),
    *("sections", "start", "duration"),
)


@dataclass(frozen=True)
class Task:
    """One item to run."""

    address: tuple[str, ...]
    ending: int | None  # How many collectors around the item end with it. None for all.
    world: World
    tmp_path: Path

    @classmethod
    def of(cls, item: pytest.Item, then: pytest.Item | None, world: World, path: Path) -> "Task":
        ending = len(set(item.listchain()[:-1]) - set(then.listchain())) if then else None
        return cls(_address(item), ending, world, path)


class _Next(pytest.Item):
    """Stands for the next test, to tell pytest which collectors to keep set up."""

    def runtest(self) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class Worker:
    __name__ = "isoshard-rank"  # pytest registers it under this name.

    _rank: int
    _arguments: list[str]
    _folder: Path
    _environment: dict[str, str]
    _files: list[str]
    _basetemp: Path

    def main(self, link: Link) -> None:
        self.device, self._link = torch.device("cpu"), link
        self._deferring = True
        self._deferred: dict[str, list[pytest.File]] = {}
        self._items: dict[tuple[str, ...], pytest.Item] = {}
        self._collection_errors: list[str] = []
        self._task: Task | None = None
        self._raised: BaseException | None = None
        self._cut_short = False
        self._fixture_holds_group = False
        set_environment(self._environment)
        os.chdir(self._folder)
        # The server has imported isoshard, which pytest would like to rewrite as a plugin.
        extra = ["--capture=no", "-Wignore::pytest.PytestAssertRewriteWarning"]
        given = self._arguments
        split = given.index("--") if "--" in given else len(given)
        pytest.main([*given[:split], *extra, *given[split:]], plugins=[self])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Iterator[None]:
        early_config.known_args_namespace.cov_source = []  # The launcher measures this process.
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Iterator[None]:
        options = vars(config.option)
        options.update({name: value for name, value in _OPTIONS.items() if name in options})
        options["basetemp"] = self._basetemp
        config.args = self._files
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        # Assertion rewriting needs a terminal reporter, so this one is muted, not removed.
        self._config, plugins = config, config.pluginmanager
        if plugins.has_plugin("terminalreporter"):
            plugins.unregister(name="terminalreporter")
            sink = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
            config.add_cleanup(sink.close)
            plugins.register(pytest.TerminalReporter(config, sink), "terminalreporter")

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Any:
        if not (self._deferring and isinstance(collector, pytest.File)):
            return None
        self._deferred.setdefault(str(collector.path), []).append(collector)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._deferring = False
        self._link.report_stacks()  # pytest has pointed faulthandler at stderr.
        channel = self._link.channel
        with suppress(EOFError, ConnectionError):
            while self._run(session, channel.recv()):
                channel.recv()  # Every rank is done with the group.
                channel.send(Started())
                isolation.leave_group()
                channel.send(Done())
        return True

    def _run(self, session: pytest.Session, task: Task) -> bool:
        """Run one item, and say whether this session is fit to run another."""
        self._task, self._cut_short = task, False
        try:
            task.world.enter(self._rank)
            item = self._find(session, task.address)
            # What is left from the last test that ran on this rank may not be needed now.
            session._setupstate.teardown_exact(item)
            self.device = task.world.join()
            seed_all(_SEED + self._rank)
            self._link.channel.send(Started())
            nextitem = None
            if task.ending is not None:
                around = [node for node in item.listchain() if isinstance(node, pytest.Collector)]
                nextitem = _Next.from_parent(around[-1 - task.ending], name="next")
            item.ihook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        except BaseException as error:
            self._link.channel.send(Failure.from_exception(self._rank, error))
            return False
        finally:
            self._task = None
            save_work()
            self._link.channel.send(Done(linger=_LINGER_SECONDS) if self._cut_short else Done())
        return True

    def _find(self, session: pytest.Session, address: tuple[str, ...]) -> pytest.Item:
        for file in self._deferred.pop(address[0], ()):
            items = list(session.genitems(file))
            self._items.update({_address(item): item for item in items})
            # For the marks that a conftest adds. The main process has done the selecting.
            session.config.hook.pytest_collection_modifyitems(
                session=session, config=session.config, items=items
            )
            gc.collect()
            gc.freeze()  # So the collection after each test need not visit what was imported.
        if address not in self._items:
            raise LookupError(
                "\n".join(self._collection_errors)
                or f"This rank did not collect {'::'.join(address)}. Test names and parameter ids "
                "must be the same in every process: give random parameters fixed ids."
            )
        return self._items[address]

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Iterator[None]:
        if request.scope == "function":
            return (yield)
        with c10d.on_default_group_use(lambda: setattr(self, "_fixture_holds_group", True)):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Iterator[None]:
        try:
            return (yield)
        finally:
            if self._fixture_holds_group:  # The next test has another group, of any size.
                self._fixture_holds_group = False
                item.session._setupstate.teardown_exact(None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._raised = call.excinfo.value if call.excinfo else None
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        raised, self._raised = self._raised, None
        if type(report) is not pytest.TestReport and not report.failed:
            return  # A subtest that skips does not skip its test.
        failure = None
        if raised is not None and (report.failed or hasattr(report, "wasxfail")):
            failure = Failure.from_exception(self._rank, raised)
            self._link.channel.send(failure)
        self._cut_short |= raised is not None
        whole = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        data = {name: whole[name] for name in _REPORT_FIELDS if name in whole}
        data["$report_type"] = "TestReport"
        data["user_properties"] = [(name, _plain(value)) for name, value in report.user_properties]
        self._link.channel.send(RankReport(self._rank, data, failure))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest" and self._task:
            seen = warning_message
            warned = Warned(seen.category.__name__, str(seen.message), seen.filename, seen.lineno)
            self._link.channel.send(warned)

    @pytest.fixture
    def tmp_path(self) -> Path:
        """The test's temporary folder, which is the same on all ranks."""
        assert self._task
        return self._task.tmp_path

    @pytest.fixture(autouse=True)
    def _isolated(self, request: pytest.FixtureRequest) -> Iterator[None]:
        # Fixtures of a wider scope come before this one, so what they set lasts, as usual.
        assert self._task
        if isinstance(request.instance, DistributedTest):
            request.instance.world_size = self._task.world.size
        with isolation.settings_restored():
            yield


def _address(item: pytest.Item) -> tuple[str, ...]:
    """An item's file and its names in it. A node id would depend on the command line."""
    names = [node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item)]
    return (str(item.path), *names)


def _plain(value: object) -> object:
    return value if type(value) in (bool, int, float, str) else str(value)
