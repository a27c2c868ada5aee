"""The warm ranks. A test on N ranks uses the first N, and the others wait."""

import os
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from isoshard.launch.launcher import Rank, end
from isoshard.launch.supervisor import Supervisor
from isoshard.testing.devices import SessionLauncher
from isoshard.testing.settings import Options
from isoshard.testing.verdict import Verdict

if TYPE_CHECKING:
    from isoshard.launch.rendezvous import World

# For destroying the process group, which waits for transfers that a test left unfinished.
_RELEASE_SECONDS = 10.0
# For tearing down the fixtures that outlive a test.
_EXIT_SECONDS = 30.0


class _Process:
    """A rank that runs a pytest session, and the files that catch its output."""

    def __init__(self, rank: Rank, output: dict[str, int]) -> None:
        self.rank, self._output = rank, output

    def take_output(self) -> dict[str, str]:
        taken = {}
        for name, file in self._output.items():
            taken[name] = os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")
            os.ftruncate(file, 0)
            os.lseek(file, 0, os.SEEK_SET)  # The rank's copy shares this position.
        return taken

    def close(self) -> None:
        while self._output:
            os.close(self._output.popitem()[1])


class WarmRanks:
    def __init__(self, config: pytest.Config, launcher: SessionLauncher) -> None:
        self.files: list[str] = []  # Those that have multi-rank tests.
        self._config, self._launcher = config, launcher
        # By device type and sharing, which a process cannot change once it has started.
        self._warm: dict[tuple[str, bool], dict[int, _Process]] = {}

    def run(
        self, item: pytest.Item, nextitem: pytest.Item | None, asked: Options, timeout: float
    ) -> Verdict:
        from isoshard.launch import rendezvous

        self._launcher.warm_up()
        with rendezvous.private_store(self._launcher.folder) as (store, port):
            return self._run(item, nextitem, asked, self._world(asked, store, port, timeout))

    def _run(
        self, item: pytest.Item, nextitem: pytest.Item | None, asked: Options, world: "World"
    ) -> Verdict:
        from isoshard.testing import worker

        folder = self._new_folder(re.sub(r"\W", "_", item.name)[:30])
        task = worker.Task.of(item, None if asked.fresh else nextitem, world, folder)
        members = {} if asked.fresh else self._warm.setdefault((world.device, world.sharing), {})
        try:
            gone = [number for number, member in members.items() if not member.rank.available]
            _retire(members, gone, _RELEASE_SECONDS)
            for number in range(world.size):
                if number not in members:
                    members[number] = self._start(number, world)
            ranks = [members[number].rank for number in range(world.size)]
            for rank in ranks:
                rank.send(task)
            supervisor = Supervisor(ranks, world.timeout)
            error = supervisor.run()
            # An error on an accelerator can poison the process for good.
            if asked.fresh or (error and world.device != "cpu"):
                end(ranks, _RELEASE_SECONDS)
            else:
                _release([rank for rank in ranks if rank.available])
            output = [members[number].take_output() for number in range(world.size)]
        except BaseException:
            _retire(members, list(members))
            raise
        if asked.fresh:
            _retire(members, list(members))
        return Verdict(item, supervisor.notes, error, output)

    def close(self) -> None:
        for members in self._warm.values():
            _retire(members, list(members), _EXIT_SECONDS)

    def _world(self, asked: Options, store: str, port: int, timeout: float) -> "World":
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

    def _start(self, number: int, world: "World") -> _Process:
        from isoshard.testing import worker

        main = partial(
            worker.main,
            number,
            [str(argument) for argument in self._config.invocation_params.args],
            self._config.invocation_params.dir,
            self._launcher.environment | world.device_variables(number),  # Before any conftest.
            self.files,
            self._new_folder(f"rank{number}-"),
        )
        if self._config.getoption("capture", "no") == "no":
            return _Process(self._launcher.start(number, main), {})
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            rank = self._launcher.start(number, main, (out.fileno(), err.fileno()))
            return _Process(rank, {"stdout": os.dup(out.fileno()), "stderr": os.dup(err.fileno())})


def _release(ranks: list[Rank]) -> None:
    """Have ranks leave their group. One that cannot is ended, so the next test does not pay."""
    for rank in ranks:
        rank.send(None)
    Supervisor(ranks, _RELEASE_SECONDS).run()


def _retire(members: dict[int, _Process], numbers: list[int], patience: float = 0) -> None:
    leaving = [members.pop(number) for number in numbers]
    end([member.rank for member in leaving], patience)
    for member in leaving:
        member.close()
