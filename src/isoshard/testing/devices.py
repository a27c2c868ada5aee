"""Which device a test's ranks get, under --ranks-device and --ranks-strict."""

import os
import threading
from types import ModuleType

import pytest

from isoshard.launch.launcher import Launcher
from isoshard.launch.spawn import check_count
from isoshard.runtime.terminal import counted


class SessionLauncher(Launcher):
    """The launcher that a session's marked tests and its calls of `spawn` share."""

    def __init__(self, config: pytest.Config) -> None:
        preload = ["isoshard.testing.worker", *_plugins(config), *config.getini("ranks_preload")]
        super().__init__(preload)
        self.fallback: str | None = None  # Why the current test's ranks are on CPU.
        self._forced: str | None = config.getoption("ranks_device")
        self._strict: bool = config.getoption("ranks_strict")

    def __enter__(self) -> Launcher:
        self.environment = dict(os.environ)  # With what conftest files and test modules have set.
        return super().__enter__()

    def choose_device(self, ranks: int, asked: str | None = None, *, share: bool = False) -> str:
        """The device type for `ranks` ranks. `asked` and `share` are the test's own wishes."""
        from isoshard.launch import rendezvous

        if asked == "cpu":
            return asked
        if self._forced:
            try:
                return rendezvous.check(self._forced, ranks)
            except ValueError as error:
                problem = f"--ranks-device={self._forced}: {error}"
            pytest.fail(problem, pytrace=False)
        kind, count = rendezvous.accelerators()
        if asked in (None, kind) and (count >= ranks or (share and rendezvous.can_share(kind))):
            return kind
        shortage = _describe(kind, count)
        if self._strict:
            pytest.fail(f"--ranks-strict: this test would run on CPU: {shortage}.", pytrace=False)
        self.fallback = shortage
        return "cpu"

    def require_accelerators(self, mark: pytest.Mark) -> None:
        """Skip or fail a test that is marked as needing more accelerators than it can have."""
        from isoshard.launch import rendezvous

        needed = mark.args[0] if mark.args else mark.kwargs.get("count", 1)
        check_count("The argument of the accelerators mark", needed)
        kind, count = rendezvous.accelerators()
        if count >= needed and self._forced != "cpu":
            return
        shortage = "--ranks-device is cpu" if self._forced == "cpu" else _describe(kind, count)
        reason = f"needs {counted(needed, 'accelerator')}, and {shortage}"
        if self._strict:
            pytest.fail(f"--ranks-strict: this test {reason}.", pytrace=False)
        raise pytest.skip.Exception(reason, _use_item_location=True)


def _plugins(config: pytest.Config) -> list[str]:
    """pytest's own plugins and the installed ones: importing them is most of a rank's start."""
    if threading.active_count() > 1:  # One of them may start a thread, which a fork would lose.
        return []
    installed = [plugin for plugin, _ in config.pluginmanager.list_plugin_distinfo()]
    return [
        plugin.__name__
        for _, plugin in config.pluginmanager.list_name_plugin()
        if isinstance(plugin, ModuleType)
        and (plugin in installed or plugin.__name__.startswith("_pytest."))
    ]


def _describe(kind: str, count: int) -> str:
    found = counted(count, f"{kind} device") if count else "no accelerator"
    return f"this host has {found}"
