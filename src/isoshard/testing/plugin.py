"""The pytest plugin's options, marks and fixtures.

pytest loads this in every project, so nothing here imports torch until a test needs ranks.
"""

import os
from collections import Counter
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from isoshard.runtime.terminal import counted
from isoshard.testing import settings
from isoshard.testing.devices import SessionLauncher
from isoshard.testing.dispatch import ItemDispatcher

if TYPE_CHECKING:
    import torch

_LAUNCHER = pytest.StashKey[SessionLauncher]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("isoshard", "multi-rank tests")
    group.addoption(
        "--ranks-device",
        metavar="TYPE",
        help="Run ranks on this type of device, such as cpu or cuda, sharing devices if need be. "
        "Default: the accelerator if each rank can have one, else cpu.",
    )
    group.addoption(
        "--ranks-strict",
        action="store_true",
        help="Fail tests that would be skipped, or would run on CPU, for want of accelerators.",
    )
    parser.addini(
        "ranks_timeout", "The time limit of a multi-rank test, in seconds.", default="300"
    )
    parser.addini("ranks_preload", "Modules to import once, before ranks are forked.", type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*counts, timeout=None, threads=None, device=None, backend=None, fresh=False): "
        "run the test on this many ranks, with one item for each count.",
    )
    config.addinivalue_line(
        "markers", "accelerators(count): skip the test on a host with fewer accelerators."
    )
    config.stash[_LAUNCHER] = launcher = SessionLauncher(config)
    if not config.pluginmanager.has_plugin("isoshard-rank"):
        config.pluginmanager.register(ItemDispatcher(config, launcher), "isoshard-dispatcher")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    test = metafunc.definition
    if settings.is_multi_rank(test) and len(counts := settings.read(test).counts) > 1:
        metafunc.fixturenames.append(settings.COUNT)
        metafunc.parametrize(settings.COUNT, counts, ids=lambda count: f"ranks{count}")


def pytest_itemcollected(item: pytest.Item) -> None:
    # A function given to `spawn` then keeps its rewritten assertions, and needs no import.
    if isinstance(item, pytest.Function) and item.module:
        item.config.stash[_LAUNCHER].by_value.add(item.module.__name__)


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    with session.config.stash[_LAUNCHER]:
        return (yield)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = [report for reports in terminalreporter.stats.values() for report in reports]
    reasons = Counter(report.ranks_on_cpu for report in reports if hasattr(report, "ranks_on_cpu"))
    for reason, count in reasons.items():
        tests = counted(count, "test")
        terminalreporter.write_line(f"isoshard: {tests} ran on CPU ranks: {reason}.")
    skipped = {name for report in reports for name in getattr(report, "ranks_not_preloaded", ())}
    for name in sorted(skipped):
        terminalreporter.write_line(
            f"isoshard: {name} was not preloaded, because importing it initializes the accelerator."
        )


@pytest.fixture
def rank(request: pytest.FixtureRequest) -> int:
    """This process's rank: 0 in a test that has no ranks."""
    return int(os.environ["RANK"]) if settings.is_multi_rank(request.node) else 0


@pytest.fixture
def world_size(request: pytest.FixtureRequest) -> int:
    """The number of ranks: 1 in a test that has none."""
    return int(os.environ["WORLD_SIZE"]) if settings.is_multi_rank(request.node) else 1


@pytest.fixture
def device(request: pytest.FixtureRequest) -> "torch.device":
    """This rank's device."""
    import torch

    if worker := request.config.pluginmanager.get_plugin("isoshard-rank"):
        return worker.device
    return torch.device(request.config.stash[_LAUNCHER].choose_device(1))
