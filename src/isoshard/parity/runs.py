"""Running the user's training once, under observation."""

import contextlib
import functools
import itertools
import os
import runpy
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from isoshard.launch.failure import RankError
from isoshard.launch.forkserver import flush_output
from isoshard.launch.spawn import spawn
from isoshard.parity import substitutes
from isoshard.parity.batches import Recorder, Replayer
from isoshard.parity.files import Journal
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

    def complaint(self) -> str:
        """Why the run stopped, as far as it says, without the paths of a traceback."""
        summaries = [each.summary for each in self.failure.failures] if self.failure else []
        return "\n".join([*summaries, *self.record.told("failed at"), self._output()])

    def account(self) -> str:
        """How the run failed, and the last that it printed."""
        if self.failure and self.recording_failed:
            return str(self.failure.__cause__)
        parts = [str(self.failure)] if self.failure else []
        if output := self._output():
            parts.append(f"The last output of rank {self._rank}:\n{output}")
        return "\n\n".join(parts)

    @property
    def _rank(self) -> int:
        return (self.failure and self.failure.rank) or 0

    def _output(self) -> str:
        with contextlib.suppress(OSError):
            with (self.record.folder / f"{self._rank}.log").open("rb") as log:
                log.seek(max(log.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
                return log.read().decode(errors="replace").strip()
        return ""


@dataclass(frozen=True)
class Setup:
    """How one run differs from the script as it is."""

    pretends_gpu: bool = False
    lifted: bool = False  # to fp32
    leader: Record | None = None  # see Note [One step at a time]
    replays: bool = False  # the leader's batches
    first_share: bool = False  # only those of its rank 0
    baseline: Record | None = None  # only the distances from this are recorded
    trial: int | None = None  # the number of a perturbed run


@dataclass
class Runner:
    folder: Path
    steps: int
    timeout: float
    device: str
    progress: Callable[[str], object]
    left: set[Path] = field(default_factory=set)  # new folders that could not be removed
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @contextlib.contextmanager
    def run(self, what: str, train: Train, setup: Setup, ranks: int = 1) -> Iterator[Run]:
        """The run's record lasts as long as the block."""
        self.progress(what + ", in fp32" * setup.lifted)
        folder = self.folder / str(next(self._numbers))
        folder.mkdir()
        failure, journal = None, Journal(self.folder) if isinstance(train, Script) else None
        try:
            spawn(
                _observe,
                ranks,
                *(train, folder, self.steps, self.device, setup, journal),
                timeout=self.timeout,
                device=self.device,
                process_group=not isinstance(train, Script),
                grace=5,
            )
        except RankError as error:
            failure = error
        finally:
            if journal is not None:
                self.left.update(journal.undo())
        yield Run(Record(folder, ranks, setup.leader), failure)
        shutil.rmtree(folder)


def _observe(
    train: Train, folder: Path, steps: int, device: str, setup: Setup, journal: Journal | None
) -> None:
    rank, leader = int(os.environ["RANK"]), setup.leader
    flush_output()
    with (folder / f"{rank}.log").open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    loaders: Recorder | Replayer | None = None
    if leader is None:
        loaders = Recorder(folder, rank)
    elif setup.replays:
        loaders = Replayer(leader.folder, 1 if setup.first_share else leader.ranks)
    with contextlib.closing(Writer(folder, rank, leader, setup.baseline)) as writer:
        shaker = None if setup.trial is None else Shaker(setup.trial)
        with _substituted(functools.partial(writer.tell, "substituted"), device, setup):
            if journal is not None:
                journal.watch()
            try:
                with Observer(writer, steps, leader, shaker, loaders).watching():
                    train()
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                for frame in [each for each in frames if substitutes.is_users(each.filename)][-1:]:
                    where = f"{Path(frame.filename).name}, line {frame.lineno}"
                    writer.tell("failed at", f"`{frame.line}` ({where})")
                raise


@contextlib.contextmanager
def _substituted(tell: substitutes.Tell, device: str, setup: Setup) -> Iterator[None]:
    substitutes.run_eagerly(tell)
    substitutes.distribute_frameworks(tell, device)
    rewrites = [substitutes.pretend_gpu(tell)] if setup.pretends_gpu else []
    if rewrites := rewrites + ([substitutes.lift_precision()] if setup.lifted else []):
        substitutes.rewrite_calls(rewrites)
    kernels = substitutes.disable_dropout(tell, device)
    yield
    del kernels
