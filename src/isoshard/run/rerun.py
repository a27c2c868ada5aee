"""`Rerun`: a loop's steps, done again and compared with its run's log."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from isoshard.checkpoint import loading
from isoshard.checkpoint.calls import Models, Optimizers, StrPath
from isoshard.checkpoint.digests import model_digest
from isoshard.checkpoint.errors import agreed
from isoshard.run import comparing
from isoshard.run import settings as settings_file
from isoshard.run.training import Run
from isoshard.runtime import streams
from isoshard.runtime.digests import as_hex
from isoshard.runtime.errors import RerunError, UnverifiableError
from isoshard.sharding import origin_of


class Rerun(Run):
    """Takes the place of `Run` in a loop, to redo a run's steps on any layout. It writes nothing.

    Args:
        start: The step of a checkpoint, or 0 for the model as it is given. By default the oldest
            checkpoint since the settings last changed that has steps after it, or else 0.
        count: The most steps to redo. By default, all that the log has.
        options: Those of `Run`.

    Raises:
        RerunError: A digest differs from the log's.
        UnverifiableError: There is nothing to compare, or the bits need not repeat here.
    """

    def __init__(
        self,
        folder: StrPath,
        model: Models,
        optimizer: Optimizers = None,
        *,
        start: int | None = None,
        count: int | None = None,
        **options: Any,
    ) -> None:
        if count is not None and count < 1:
            raise ValueError(f"count must be a positive integer, not {count!r}.")
        self._start, self._count = start, count
        super().__init__(folder, model, optimizer, **options)

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass

    def steps(self, total: int) -> Iterator[int]:
        first = self.step + 1
        last = min(total, max(self._logged), self.step + (self._count or total))
        if last < first:
            raise UnverifiableError(f"There is no step to redo after step {self.step}.")
        yield from super().steps(last)
        self._say(f"Steps {first} to {last} repeat bit for bit.")

    def _restore(self, resume: bool, upgrade: Callable[[dict[str, Any]], None] | None) -> None:
        folder, state = self._folder, self._state
        with self._ranks.agreed((OSError, UnverifiableError)):
            self._recorded = comparing.read_settings(folder.folder)
            require_same_kernels(self._recorded)
            self._logged = comparing.read_digests(folder.folder)
            self._since = self._recorded.get("history", {}).get("since", 0)
            self.step, origin = self._starting_point()
        if origin is not None:
            extra = loading.load(origin, state.models, state.optimizers)
            if upgrade is not None:
                upgrade(extra)
            with agreed(self._ranks):
                state.adopt(extra, str(origin))
            logged = self._logged.get(self.step)
            if logged and logged["digest"] != self._digest():
                raise RerunError(f"{origin} does not have the weights of step {self.step}.")
        self._say(f"Redoing steps from {origin or 'the start'}")

    def _after_step(self, entry: dict[str, Any], seconds: float, *, last: bool) -> None:
        entry["digest"] = self._digest()
        streams.synchronize(self._device)  # for the batch's digest
        if "batch" in entry:
            entry["batch"] = as_hex(sum(map(int, entry["batch"])))
        logged = self._logged.get(self.step)
        # Only the first rank has the batch's digest.
        if not (cause := self._ranks.broadcast(logged and comparing.what_differs(logged, entry))):
            return
        finding = f"Step {self.step} does not repeat: {cause}."
        if self.step <= self._since:
            raise UnverifiableError(
                f"{finding} Can't tell why: the settings changed after step {self._since}, and "
                "the earlier ones are not kept. Start from that step, or a later one."
            )
        origins = [origin_of(p) for each in self._state.models.values() for p in each.parameters()]
        is_exact = all(origin.exact for origin in origins if origin)
        if not is_exact and self._ranks.size != (ranks := self._recorded["hardware"]["ranks"]):
            raise UnverifiableError(
                f"{finding} Can't tell why: without exact=True, that needs the run's {ranks} ranks."
            )
        versions = comparing.differences(self._recorded["versions"], settings_file.versions())
        if versions:
            finding += f" These versions differ too: {'; '.join(versions)}."
        raise RerunError(finding)

    def _flush(self) -> None:
        pass

    def _digest(self) -> str:
        return as_hex(sum(int(model_digest(each)) for each in self._state.models.values()))

    def _starting_point(self) -> tuple[int, Path | None]:
        checkpoints, start = self._folder.checkpoints(), self._start
        choices = [step for step in (0, *sorted(checkpoints)) if step + 1 in self._logged]
        if start is None:
            current = (step for step in choices if step and step >= self._since)
            start = next(current, max(choices, default=0))
        if start not in choices:
            listed = ", ".join(map(str, choices)) or "none"
            raise UnverifiableError(f"Can't start after step {start}. The choices are: {listed}.")
        return start, checkpoints.get(start)


def require_same_kernels(recorded: dict[str, Any]) -> None:
    """Raise unless this process has the kind of device and the torch build of these settings."""
    here = {"versions": settings_file.versions(), "hardware": settings_file.hardware()}
    if changes := comparing.differences(_kernels(recorded), _kernels(here)):
        raise UnverifiableError(
            "Can't tell: bits repeat only on the run's kind of device and torch build. The run "
            f"and this process differ in {'; '.join(changes)}."
        )


def _kernels(settings: dict[str, Any]) -> dict[str, Any]:
    hardware = settings.get("hardware", {})
    found = {"torch": settings.get("versions", {}).get("torch"), "device": hardware.get("name")}
    if hardware.get("device") == "cpu":
        found["threads"] = hardware.get("threads")
    return found
