"""Running the user's training once, under observation."""

import contextlib
import itertools
import os
import runpy
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from isoshard.launch.failure import RankError
from isoshard.launch.forkserver import flush_output
from isoshard.launch.spawn import spawn
from isoshard.parity.noise import Shaker
from isoshard.parity.observer import Observer, RecordingError
from isoshard.parity.record import Record, Writer

Train = Callable[[], object]

_OUTPUT_BYTES = 2000


@dataclass(frozen=True)
class Script:
    """A file to run as `python path *arguments` would. It makes its own process group."""

    path: str
    arguments: tuple[str, ...] = ()

    def __call__(self) -> None:
        sys.argv[:] = [self.path, *self.arguments]
        sys.path.insert(0, str(Path(self.path).resolve().parent))
        runpy.run_path(self.path, run_name="__main__")


@dataclass(frozen=True)
class Run:
    record: Record
    failure: RankError | None

    @property
    def recording_failed(self) -> bool:
        return self.failure is not None and isinstance(self.failure.__cause__, RecordingError)

    def account(self) -> str:
        """How the run failed, and the last that it printed."""
        if self.failure and self.recording_failed:
            return str(self.failure.__cause__)
        parts = [str(self.failure)] if self.failure else []
        rank = (self.failure and self.failure.rank) or 0
        with contextlib.suppress(OSError), (self.record.folder / f"{rank}.log").open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
            if output := log.read().decode(errors="replace").strip():
                parts.append(f"The last output of rank {rank}:\n{output}")
        return "\n\n".join(parts)


@dataclass
class Runner:
    folder: Path
    steps: int
    timeout: float
    device: str
    progress: Callable[[str], object]
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @contextlib.contextmanager
    def run(
        self,
        what: str,
        train: Train,
        ranks: int = 1,
        leader: Record | None = None,
        trial: int | None = None,
    ) -> Iterator[Run]:
        """Run `train`, perturbed if it is a `trial`. Its record lasts as long as the block."""
        self.progress(what)
        folder = self.folder / str(next(self._numbers))
        folder.mkdir()
        failure = None
        try:
            spawn(
                _observe,
                ranks,
                *(train, folder, self.steps, leader, trial),
                timeout=self.timeout,
                device=self.device,
                process_group=not isinstance(train, Script),
                grace=5,
            )
        except RankError as error:
            failure = error
        yield Run(Record(folder, ranks), failure)
        shutil.rmtree(folder)


def _observe(
    train: Train, folder: Path, steps: int, leader: Record | None, trial: int | None
) -> None:
    rank = int(os.environ["RANK"])
    flush_output()
    with (folder / f"{rank}.log").open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    if trial is not None:  # Hooks do nothing in compiled code.
        torch.compiler.set_stance("force_eager")
    with contextlib.closing(Writer(folder, rank)) as writer:
        with Observer(writer, steps, leader, None if trial is None else Shaker(trial)).watching():
            train()
