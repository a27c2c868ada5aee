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
from isoshard.parity import files
from isoshard.parity.batches import Recorder, Replayer
from isoshard.parity.noise import Shaker
from isoshard.parity.observer import Observer, RecordingError
from isoshard.parity.record import Record, Writer
from isoshard.parity.substitutes import calls, dropout, frameworks, gpu, precision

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
    folder: Path  # for the records
    output: Path  # for what the training writes
    steps: int
    timeout: float
    device: str
    progress: Callable[[str], object]
    _numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    @contextlib.contextmanager
    def run(self, what: str, train: Train, setup: Setup, ranks: int = 1) -> Iterator[Run]:
        """The run's record lasts as long as the block."""
        self.progress(what + ", in fp32" * setup.lifted)
        (folder := self.folder / f"run-{next(self._numbers)}").mkdir()
        is_script, failure = isinstance(train, Script), None
        with contextlib.ExitStack() as stack:
            here = Path.cwd()
            if is_script:
                here = stack.enter_context(files.working_copy(self.output, folder.name))
            try:
                spawn(
                    _observe,
                    ranks,
                    *(train, folder, self.output, here, self.steps, self.device, setup),
                    timeout=self.timeout,
                    device=self.device,
                    process_group=not is_script,
                    grace=5,
                )
            except RankError as error:
                failure = error
        yield Run(Record(folder, ranks, setup.leader), failure)
        shutil.rmtree(folder)


def _observe(
    train: Train, folder: Path, output: Path, here: Path, steps: int, device: str, setup: Setup
) -> None:
    rank, leader = int(os.environ["RANK"]), setup.leader
    os.chdir(here)
    os.environ["PWD"] = str(here)
    files.keep_replaced(output)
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
            try:
                with Observer(writer, steps, leader, shaker, loaders).watching():
                    train()
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                for frame in [each for each in frames if calls.is_users(each.filename)][-1:]:
                    where = f"{Path(frame.filename).name}, line {frame.lineno}"
                    writer.tell("failed at", f"`{frame.line}` ({where})")
                raise
            if loaders and setup.baseline is None:
                loaders.finish_epochs(folder, rank, leader.ranks if leader else 1)


@contextlib.contextmanager
def _substituted(tell: calls.Tell, device: str, setup: Setup) -> Iterator[None]:
    dropout.run_eagerly(tell)
    frameworks.distribute_frameworks(tell, device)
    rewrites = [gpu.pretend_gpu(tell)] if setup.pretends_gpu else []
    if setup.lifted:
        rewrites.append(precision.lift_precision())
    if rewrites:
        calls.rewrite_calls(rewrites)
    kernels = dropout.disable_dropout(tell, device)
    yield
    del kernels
