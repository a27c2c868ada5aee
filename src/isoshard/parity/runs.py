"""Running the user's training once, under observation."""

import contextlib
import functools
import os
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from isoshard.launch.failure import RankError
from isoshard.launch.forkserver import flush_output
from isoshard.launch.spawn import spawn
from isoshard.parity import files
from isoshard.parity.batches import BatchRecorder, BatchReplayer, LoaderHooks
from isoshard.parity.noise import Shaker
from isoshard.parity.observer import RecordingError, RunObserver
from isoshard.parity.record import RecordWriter, RunRecord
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
class RecordedRun:
    record: RunRecord
    failure: RankError | None

    @property
    def recording_failed(self) -> bool:
        return self.failure is not None and isinstance(self.failure.__cause__, RecordingError)

    @property
    def how_it_failed(self) -> str:
        assert self.failure is not None
        if self.failure.timeout is not None:
            return f"hung, or needs more than the timeout of {self.failure.timeout:g} s"
        first = self.failure.failures[0] if self.failure.failures else None
        who = "it" if self.record.ranks == 1 or first is None else f"rank {first.rank}"
        return f"failed ({who} {first.summary if first else 'was stopped'})"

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
    leader: RunRecord | None = None  # see Note [One step at a time]
    replays: bool = False  # the leader's batches
    first_share: bool = False  # only those of its rank 0
    baseline: RunRecord | None = None  # only the distances from this are recorded
    trial: int | None = None  # the number of a perturbed run


@dataclass
class Runner:
    output: Path  # for what the training writes
    steps: int
    timeout: float
    device: str
    progress: Callable[[str], object] | None
    records: Path = Path()
    _count: int = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Runs are made within this block, and their tensors last as long as it."""
        with tempfile.TemporaryDirectory(prefix=files.PREFIX) as folder:
            self.records = Path(folder)
            yield

    def run(self, what: str, train: Train, setup: Setup, ranks: int = 1) -> RecordedRun:
        if self.progress:
            self.progress(f"{what}, in fp32" if setup.lifted else what)
        self._count += 1
        (folder := self.records / f"run-{self._count}").mkdir()
        is_script, failure = isinstance(train, Script), None
        copy = files.working_copy(self.output, folder.name)
        with copy if is_script else contextlib.nullcontext(Path.cwd()) as here:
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
        return RecordedRun(RunRecord(folder, ranks), failure)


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
    loaders: LoaderHooks | None = None
    if leader is None:
        loaders = BatchRecorder(folder, rank)
    elif setup.replays:
        loaders = BatchReplayer(folder, leader.folder, 1 if setup.first_share else leader.ranks)
    writer = RecordWriter(folder, rank, leader, setup.baseline)
    shaker = None if setup.trial is None else Shaker(setup.trial)
    tell = functools.partial(writer.tell, "substituted")
    frameworks.distribute_frameworks(tell, device)
    if setup.pretends_gpu:
        gpu.pretend_gpu(tell)
    if setup.lifted:
        precision.lift_precision()
    dropout.disable_dropout(tell, device)
    try:
        with RunObserver(writer, steps, shaker, loaders).watching():
            train()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        for frame in [each for each in frames if calls.is_users(each.filename)][-1:]:
            where = f"{Path(frame.filename).name}, line {frame.lineno}"
            writer.tell("failed at", f"`{frame.line}` ({where})")
        raise
    if loaders and setup.baseline is None:
        loaders.finish_epochs(leader.ranks if leader else 1)
