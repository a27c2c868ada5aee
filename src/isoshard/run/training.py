"""`Run`: a training loop's start or resume, its log, its saves and its snapshots."""

import functools
import json
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.checkpoint import calls, loading, saving
from isoshard.checkpoint.calls import Models, Optimizers, StrPath
from isoshard.checkpoint.digests import batch_digest, model_digest
from isoshard.checkpoint.errors import agreed
from isoshard.launch import restarts
from isoshard.run import memory, recovery, slots
from isoshard.run import settings as settings_file
from isoshard.run.folder import RunFolder, write_receipt
from isoshard.run.leader import on_first_rank
from isoshard.run.log import DIGESTS, StepLog, on_host
from isoshard.run.snapshots import Snapshots
from isoshard.run.state import RunState
from isoshard.runtime import trees
from isoshard.runtime.device import current_device
from isoshard.runtime.errors import PeerError, name_ranks
from isoshard.runtime.terminal import printable

_PRINT = functools.partial(print, flush=True)
_SIGNALS = signal.SIGTERM, signal.SIGUSR1
# How long a rank that has failed waits for a snapshot that is nearly complete.
_PATIENCE_SECONDS = 2.0


class Run:
    """Resumes a loop where it was, on any layout, and logs, saves and snapshots it as it goes.

    All ranks make it, which loads the newest state, and enter it, which starts to write::

        with isoshard.Run("out", model, optimizer, save_every=1000) as run:
            for step in run.steps(5000):
                ...
                run.log(batch, loss=loss)

    Args:
        folder: One that all ranks see.
        model: A model, or a dict of them.
        optimizer: An optimizer, or a dict of them.
        state: Anything else to restore, by name: objects with a `state_dict`, generators, dicts.
        settings: Written to `settings.toml`.
        identity: The settings that a resumed run must repeat. By default, all.
        save_every: Steps between saves, which are written in the background. The last step is
            saved too.
        keep: How many saves to keep, as `checkpoint-STEP`.
        snapshot_seconds: Between snapshots: 0 for every step, `math.inf` for none. By default
            under a minute, unless that would cost over 1% of the time.
        snapshot_multiple: Take snapshots only when the number of steps is a multiple of this.
        resume: If False, refuse a folder with a checkpoint, and discard snapshots. A job that
            its launcher restarts resumes all the same.
        trainable_only: As in `save`.
        upgrade: Given the loaded `extra`, it may edit its "identity" before that is compared.
        say: Shows a line, on the first rank.

    Attributes:
        step: How many steps are done.
    """

    def __init__(
        self,
        folder: StrPath,
        model: Models,
        optimizer: Optimizers = None,
        *,
        state: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        identity: Mapping[str, Any] | None = None,
        save_every: int | None = None,
        keep: int | None = None,
        snapshot_seconds: float | None = None,
        snapshot_multiple: int = 1,
        resume: bool = True,
        trainable_only: bool = False,
        upgrade: Callable[[dict[str, Any]], None] | None = None,
        say: Callable[[str], None] = _PRINT,
    ) -> None:
        counts = {"save_every": save_every, "keep": keep, "snapshot_multiple": snapshot_multiple}
        for name, count in counts.items():
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ValueError(f"{name} must be a positive integer, not {count!r}.")
        if snapshot_seconds is not None and not snapshot_seconds >= 0:
            raise ValueError(f"snapshot_seconds must be 0 or more, not {snapshot_seconds!r}.")
        self._folder, self._settings = RunFolder(calls.folder_at(folder)), dict(settings or {})
        if identity is None:  # Paths and the like count by their text.
            identity = json.loads(json.dumps(self._settings, default=str))
        self._state = RunState(model, optimizer, state or {}, identity, trainable_only)
        self._save_every, self._keep, self._show = save_every, keep, say
        self._snapshot_seconds, self._snapshot_multiple = snapshot_seconds, snapshot_multiple
        self._device = current_device() if dist.is_initialized() else torch.device("cpu")
        calls.wait_for_background()
        self._ranks = ranks = calls.meet_ranks("Run", self._state.models.values())
        ranks.require_equal(
            (counts, snapshot_seconds, resume, sorted(identity.items())),
            "Ranks passed different options or settings to Run. Pass the same on all.",
        )
        self._hosts = ranks.gather(memory.snapshots_of(folder))
        self._stack: ExitStack | None = None
        self._saving: Future[None] | None = None
        self._entry: dict[str, Any] | None = None  # the line of the step in progress
        self._signal = 0
        self.step = 0
        is_restart = ranks.any(restarts.is_claimed(self._hosts[ranks.index]))
        self._restore(resume or is_restart, upgrade)

    def __enter__(self) -> Self:
        if self._stack is not None:
            raise RuntimeError("A Run is entered once. Make another, which resumes.")
        folder, ranks = self._folder, self._ranks

        def begin() -> tuple[str, str | None]:
            folder.folder.mkdir(parents=True, exist_ok=True)
            path, attempt = folder.log("log.jsonl", resumed=self.step > 0), secrets.token_hex(8)
            settings_file.write(folder.folder, self._settings, self.step)
            folder.add_to_lineage(attempt=attempt, parent=self._parent, saved=self._saved)
            self._log = StepLog(path, self.step, self._device)
            if path.name != "log.jsonl":
                self._say(f"log.jsonl is not a run's own, so that log goes to {path}")
            if self._lacks_receipts:
                folder.adopt_kept()
            return attempt, folder.saving.read_text() if folder.saving.exists() else None

        attempt, was_saving = on_first_rank(ranks, begin)
        restarts.claim(self._hosts[ranks.index])
        if self._hosts.index(self._hosts[ranks.index]) == ranks.index:
            memory.remove_orphans(self._hosts[ranks.index].parent)
        self._snapshots = Snapshots(
            folder, ranks, self._hosts, attempt, self._device, self._snapshot_seconds
        )
        if self._parent and len(set(self._hosts)) > 1:  # A lost host has left single copies.
            self._snapshots.since = -float("inf")
        # A kill may have left stray files, or half a kept folder.
        if was_saving is not None and self.step:
            is_regular = self._save_every is not None and self.step % self._save_every == 0
            self._save(is_regular=is_regular or was_saving == f"{self.step} True", blocking=True)
        self._stack = ExitStack()
        self._stack.enter_context(self._noting_signals())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._stack is not None
        with self._stack:
            if error is None:
                self._end()
                return
            self._snapshots.close(_PATIENCE_SECONDS)
            if isinstance(error, KeyboardInterrupt):
                memory.remove_snapshots(self._folder.folder)
            elif not isinstance(error, PeerError):
                try:
                    if self._ranks.index == 0:
                        self._log.flush(wait=False)
                    self._finish_save()
                except Exception as other:
                    error.add_note(f"Meanwhile, a write to the run's folder failed too: {other}")

    def steps(self, total: int) -> Iterator[int]:
        """The steps that are left of `total`, counted from 0. One is done when its body ends.

        After SIGTERM or SIGUSR1 on any rank, all save, and exit with 128 plus the signal's number.
        """
        if self._stack is None:
            raise RuntimeError("Enter the run first: `with isoshard.Run(...) as run:`.")
        while self.step < total:
            start, self._entry = time.monotonic(), {}
            try:
                yield self.step
            finally:
                entry, self._entry = self._entry, None
            self.step += 1
            self._after_step(entry, time.monotonic() - start, last=self.step == total)
        self._flush()

    def log(self, batch: Any = None, /, **values: Any) -> None:
        """Add the digest of the step's whole batch, and numbers or tensors, to the step's line.

        The first rank's values count. Nothing here waits for an accelerator.
        """
        if self._entry is None:
            raise RuntimeError("Call `run.log` inside `for step in run.steps(...)`.")
        if taken := values.keys() & {"step", *DIGESTS}:
            raise ValueError(f"The log has its own {taken.pop()!r}. Choose another name.")
        values = trees.map_tensors(_whole, values)
        if self._ranks.index == 0:
            self._entry.update(trees.map_tensors(on_host, values))
            if batch is not None:
                self._entry.setdefault("batch", []).append(on_host(batch_digest(batch)))

    # Starting

    def _restore(self, resume: bool, upgrade: Callable[[dict[str, Any]], None] | None) -> None:
        folder, ranks, state = self._folder, self._ranks, self._state
        saved, lineage, logged = on_first_rank(
            ranks, lambda: (folder.saved_step(), folder.read_lineage(), folder.logged_step())
        )
        if saved is not None and not resume:
            raise FileExistsError(
                f"{folder.checkpoint} holds an earlier run. Resume it, or choose another folder."
            )
        self._saved = saved or 0
        # Whoever removes the checkpoint, or puts an earlier one back, wants to start from there.
        is_current = resume and self._saved >= lineage.get("saved", 0)

        def counts(name: recovery.Name) -> bool:
            """See Note [Lineage]."""
            is_known = name[0] == lineage.get("attempt") or [*name] == lineage.get("parent")
            return is_current and is_known and self._saved < name[1] <= logged

        snapshot, stale = recovery.newest(ranks, self._hosts, counts)
        for path in stale:
            slots.remove(path)
        self._parent, self._lacks_receipts = snapshot and snapshot.name, False
        if snapshot is not None:
            origin = f"the snapshot of {folder.folder} in host memory"
            with snapshot.serving():
                extra = loading.restore(snapshot, state.models, state.optimizers)
        elif saved is not None:
            origin = str(folder.checkpoint)
            extra = loading.load(folder.checkpoint, state.models, state.optimizers)
        else:
            return
        self._lacks_receipts = "version" not in extra
        if upgrade is not None:
            upgrade(extra)
        with agreed(ranks):
            state.adopt(extra, origin)
        self.step = extra["step"]
        self._say(f"Resuming after step {self.step}, from {origin}")

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        pid, previous = os.getpid(), {}

        def note(number: int, frame: object) -> None:
            self._signal = number
            if os.getpid() != pid:  # A forked worker must still end when it is told to.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        with suppress(ValueError):  # Only the main thread can have signals.
            previous = {number: signal.signal(number, note) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    # After each step

    def _after_step(self, entry: dict[str, Any], seconds: float, *, last: bool) -> None:
        ranks, snapshots = self._ranks, self._snapshots
        digests = {"digest": [on_host(model_digest(each)) for each in self._state.models.values()]}
        if "batch" in entry:
            digests["batch"] = entry.pop("batch")
        with agreed(ranks):
            if ranks.index == 0:
                self._log.add({"step": self.step, **entry, **digests})
        # Ranks see signals, clocks and threads end at different moments, and must act together.
        is_saving = self._saving is not None and not self._saving.done()
        mine = self._signal, is_saving, snapshots.is_due(seconds), snapshots.is_busy()
        stop, saving, due, busy, failed = ranks.highest([*mine, snapshots.problem() is not None])
        if not saving:
            self._finish_save()
        if failed:
            self._give_up_snapshots()
        is_regular = self._save_every is not None and (last or self.step % self._save_every == 0)
        # A run that resumed beyond an unfinished save would never keep that one.
        must_wait = busy or (saving and self._keep) or self.step % self._snapshot_multiple
        if stop or is_regular:
            self._save(is_regular=is_regular, blocking=bool(stop) or last)
        elif due and not must_wait and not failed:
            snapshots.take(self.step, lambda: self._state.capture(self.step))
        if stop and not last:
            self._end()
            self._say(f"Stopped by {signal.Signals(stop).name}, after step {self.step}")
            raise SystemExit(128 + stop)

    def _give_up_snapshots(self) -> None:
        problem = self._snapshots.problem()
        problems = self._ranks.gather(None if problem is None else str(problem))
        first = next(each for each in problems if each is not None)
        who = name_ranks(r for r, p in zip(self._ranks.ranks, problems, strict=True) if p == first)
        self._snapshots.close()
        self._say(
            f"Warning: the run goes on without snapshots, and would resume from its last save. "
            f"On {who}, none can be kept in {self._hosts[problems.index(first)].parent}: {first}. "
            f"Make room there, or set {memory.VARIABLE} to another folder."
        )

    def _save(self, *, is_regular: bool, blocking: bool) -> None:
        folder, ranks, step = self._folder, self._ranks, self.step
        self._flush()
        self._finish_save()
        calls.wait_for_background()

        def finish() -> None:
            folder.add_to_lineage(saved=step)
            # A signal's save between regular ones must not push one of those out.
            if self._keep and (is_regular or not self._save_every):
                folder.keep(step, self._keep)
            folder.saving.unlink()
            self._say(f"Saved step {step} in {folder.checkpoint}")

        on_first_rank(ranks, lambda: write_receipt(folder.saving, f"{step} {is_regular}"))
        self._snapshots.since, captured = time.monotonic(), self._state.capture(step)
        # A host without room for a copy of its ranks' state writes straight from the devices.
        nbytes = sum(view.nbytes for view in captured.local.views.values())
        is_tight = nbytes * self._hosts.count(self._hosts[ranks.index]) > memory.room()
        # With no lock: a rank that was given up for lost may still hold it.
        written = saving.write(
            folder.checkpoint, captured, blocking=ranks.any(blocking or is_tight), lock=False
        )
        if written is None:
            on_first_rank(ranks, finish)
            return
        behind = ranks.background()

        def finish_behind() -> None:
            written.result()
            on_first_rank(behind, finish)

        self._saving = calls.in_background(finish_behind, f"The save of step {step}")

    def _flush(self) -> None:
        with agreed(self._ranks):
            if self._ranks.index == 0:
                self._log.flush()

    def _finish_save(self) -> None:
        """Wait for the save in the background, and raise its error, which all ranks have."""
        pending, self._saving = self._saving, None
        if pending is not None:
            pending.result()

    def _end(self) -> None:
        """The snapshots go only once everything is on disk."""
        try:
            self._flush()
            self._finish_save()
        finally:
            self._snapshots.close()
        on_first_rank(self._ranks, lambda: self._folder.lineage.unlink(missing_ok=True))
        memory.remove_snapshots(self._folder.folder)
        self._ranks.any(False)  # A launcher ends all ranks once one has left.

    def _say(self, message: str) -> None:
        if self._ranks.index == 0:
            self._show(printable(message, keep=""))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
