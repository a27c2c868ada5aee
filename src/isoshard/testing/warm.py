"""The warm ranks. A test on N ranks uses the first N, and the others wait."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from isoshard.launch.launcher import Rank, dismiss, end
from isoshard.launch.supervisor import Supervisor
from isoshard.testing.devices import SessionLauncher
from isoshard.testing.settings import RanksMark
from isoshard.testing.verdict import ItemVerdict

if TYPE_CHECKING:
    from isoshard.launch.rendezvous import World

# For destroying the process group, which waits for transfers that a test left unfinished.
_RELEASE_SECONDS = 10.0
# For tearing down the fixtures that outlive a test.
_EXIT_SECONDS = 30.0


class WarmRanks:
    def __init__(self, config: pytest.Config, launcher: SessionLauncher) -> None:
        self.files: list[str] = []  # Those that have multi-rank tests.
        self._config, self._launcher = config, launcher
        # By device type and sharing, which a process cannot change once it has started.
        self._warm: dict[tuple[str, bool], dict[int, Rank]] = {}

    def run(
        self, item: pytest.Item, nextitem: pytest.Item | None, asked: RanksMark, timeout: float
    ) -> ItemVerdict:
        from isoshard.launch import rendezvous

        self._launcher.warm_up()
        with rendezvous.private_store(self._launcher.folder) as (store, port):
            return self._run(item, nextitem, asked, self._world(asked, store, port, timeout))

    def _run(
        self, item: pytest.Item, nextitem: pytest.Item | None, asked: RanksMark, world: "World"
    ) -> ItemVerdict:
        from isoshard.testing import worker

        folder = self._new_folder(re.sub(r"\W", "_", item.name)[:30])
        task = worker.Task.of(item, None if asked.fresh else nextitem, world, folder)
        members = {} if asked.fresh else self._warm.setdefault((world.device, world.sharing), {})
        try:
            end([rank for rank in members.values() if not rank.available], _RELEASE_SECONDS)
            for number in range(world.size):
                if number not in members or not members[number].available:
                    members[number] = self._start(number, world)
            ranks = [members[number] for number in range(world.size)]
            for rank in ranks:
                rank.send(task)
            supervisor = Supervisor(ranks, world.timeout)
            error = supervisor.run()
            # An error on an accelerator can poison the process for good.
            if ending := asked.fresh or (error and world.device != "cpu"):
                dismiss(ranks, _RELEASE_SECONDS)
            else:
                _release([rank for rank in ranks if rank.available])
            output = [rank.take_output() for rank in ranks]
        except BaseException:
            end(members.values())
            raise
        if ending:
            end(ranks)
        return ItemVerdict(item, supervisor.notes, error, output)

    def close(self) -> None:
        for members in self._warm.values():
            end(members.values(), _EXIT_SECONDS)

    def _world(self, asked: RanksMark, store: str, port: int, timeout: float) -> "World":
        from isoshard.launch import rendezvous

        (size,), backend = asked.counts, asked.backend
        served = rendezvous.device_of(backend) if backend else None
        wish = rendezvous.type_of(asked.device) if asked.device else served
        device = self._launcher.choose_device(size, wish, share=bool(asked.device))
        if served not in (None, device):
            backend = None  # NCCL, say, on ranks that fell back to CPU.
        threads = asked.threads or rendezvous.default_threads()
        return rendezvous.World(size, store, port, device, threads, backend, timeout)

    def _new_folder(self, name: str) -> Path:
        # pytest offers its factory only as a fixture, and no fixture runs in this process.
        return self._config._tmp_path_factory.mktemp(name)  # type: ignore[attr-defined]

    def _start(self, number: int, world: "World") -> Rank:
        from isoshard.testing.worker import Worker

        worker = Worker(
            number,
            [str(argument) for argument in self._config.invocation_params.args],
            self._config.invocation_params.dir,
            self._launcher.environment | world.device_variables(number),  # Before any conftest.
            self.files,
            self._new_folder(f"rank{number}-"),
        )
        capture = self._config.getoption("capture", "no") != "no"
        return self._launcher.start(number, worker.main, capture=capture)


def _release(ranks: list[Rank]) -> None:
    """Have ranks leave their group. One that cannot is ended, so the next test does not pay."""
    for rank in ranks:
        rank.send(None)
    Supervisor(ranks, _RELEASE_SECONDS).run()
