"""`Run`: a training loop's start or resume, its log, its saves and its snapshots."""

import functools
import json
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard import sharding
from isoshard.checkpoint import CheckpointError, calls, loading
from isoshard.checkpoint.calls import Models, Optimizers, StrPath
from isoshard.checkpoint.digests import batch_digest, model_digest
from isoshard.checkpoint.errors import agreed
from isoshard.launch import restarts
from isoshard.run import memory, recovery, signals, slots
from isoshard.run import settings as settings_file
from isoshard.run.folder import RunFolder
from isoshard.run.leader import on_first_rank
from isoshard.run.log import DIGESTS, StepLog, on_host
from isoshard.run.saves import Saves
from isoshard.run.snapshots import Snapshots
from isoshard.run.state import RunState
from isoshard.runtime import environment, trees
from isoshard.runtime.device import current_device
from isoshard.runtime.errors import PeerError, name_ranks
from isoshard.runtime.terminal import printable

_PRINT = functools.partial(print, flush=True)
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
            The global random generators are restored anyway.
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
        self._ranks = ranks = self._state.ranks
        ranks.require_equal(
            (counts, snapshot_seconds, resume, sorted(identity.items())),
            "Ranks passed different options or settings to Run. Pass the same on all.",
        )
        self._hosts = ranks.gather(memory.snapshots_of(folder))
        self._stack: ExitStack | None = None
        self._entry: dict[str, Any] | None = None  # the line of the step in progress
        self._digests: list[Tensor] = []  # of the models, before that step
        self._signal, self._owes_save, self._has_stepped = 0, False, False
        self._stop: SystemExit | None = None
        self.step = 0
        is_restart = ranks.any(restarts.is_claimed(self._hosts[ranks.index]))
        self._takes_over = is_restart or environment.torchrun_restarts()
        self._restore(resume or is_restart, upgrade)

    def __enter__(self) -> Self:
        if self._stack is not None:
            raise RuntimeError("A Run is entered once. Make another, which resumes.")
        folder, ranks, place = self._folder, self._ranks, self._hosts[self._ranks.index]

        def begin() -> tuple[str, str | None]:
            folder.own.mkdir(parents=True, exist_ok=True)
            stack.enter_context(folder.locked(force=self._takes_over))
            path, attempt = folder.log("log.jsonl", resumed=self.step > 0), secrets.token_hex(8)
            settings_file.write(folder.folder, self._settings, self.step)
            folder.add_to_lineage(attempt=attempt, parent=self._parent, checkpoint=self._stamp)
            self._log = StepLog(path, self.step, self._device, self._say)
            if path.name != "log.jsonl":
                self._say(f"log.jsonl is not a run's own, so that log goes to {path}")
            if self._lacks_receipts:
                folder.adopt_kept()
            return attempt, folder.unfinished_save()

        with ExitStack() as stack:
            self._attempt, unfinished = on_first_rank(ranks, begin)
            restarts.claim(place)
            for path in self._stale:
                slots.remove(path)
            if self._hosts.index(place) == ranks.index:
                memory.remove_orphans(place.parent)
            self._saves = Saves(folder, ranks, self._state, self._hosts.count(place), self._say)
            self._snapshots = Snapshots(
                folder, ranks, self._hosts, self._attempt, self._device, self._snapshot_seconds
            )
            if self._parent and len(set(self._hosts)) > 1:  # A lost host has left single copies.
                self._snapshots.since = -float("inf")
            # A kill may have left stray files, or half a kept folder.
            if unfinished is not None and self.step:
                was_kept = unfinished == f"{self.step} True"
                self._save(is_regular=was_kept or self._is_regular(), blocking=True)
            stack.enter_context(signals.noting(functools.partial(setattr, self, "_signal")))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._stack is not None
        with self._stack:
            if error is None or error is self._stop:
                if self._ranks.size > 1:  # Some may not have left the loop.
                    sharding.meet("the end of a Run", self._ranks.ranks)
                self._end()
                self._stack.close()
                self._ranks.any(False)  # A launcher ends all ranks once one has left.
                return
            self._snapshots.close(_PATIENCE_SECONDS)
            if isinstance(error, PeerError):
                return
            try:
                if self._ranks.index == 0:
                    self._log.flush(wait=False)
                self._saves.finish()
            except Exception as other:
                error.add_note(f"Meanwhile, a write to the run's folder failed too: {other}")
            if any((place := self._hosts[self._ranks.index]).glob("*.record")):
                self._say(f"Snapshots stay in {place} for a resume. Removing it frees the memory.")

    def steps(self, total: int) -> Iterator[int]:
        """The steps that are left of `total`, counted from 0. One is done when its body ends.

        After SIGTERM or SIGUSR1 on any rank, all save, and exit with 128 plus the signal's number.
        """
        if self._stack is None:
            raise RuntimeError("Enter the run first: `with isoshard.Run(...) as run:`.")
        if self.step <= total:  # An earlier loop had ended before the save.
            self._state.restore_generators()
        if self.step < total:
            self._digests = self._digest_models()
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

        def inspect() -> tuple[int | None, str | None, dict[str, Any], int]:
            with folder.locked(force=self._takes_over):
                saved, stamp, lineage = folder.saved_step(), folder.stamp(), folder.read_lineage()
                is_ours = (folder.unfinished_save() or "").startswith(f"{saved} ")
                # Whoever removes the checkpoint, or puts in another, wants to start from there.
                is_current = resume and (is_ours or stamp == lineage.get("checkpoint"))
                return saved, stamp, lineage if is_current else {}, folder.logged_step()

        def counts(name: recovery.Name) -> bool:
            """See Note [Lineage]."""
            is_known = name[0] == lineage.get("attempt") or [*name] == lineage.get("parent")
            return is_known and (saved or 0) < name[1] <= logged

        saved, self._stamp, lineage, logged = on_first_rank(ranks, inspect)
        if saved is not None and not resume:
            raise FileExistsError(
                f"{folder.checkpoint} holds an earlier run. Resume it, or choose another folder."
            )
        self._saved = saved or 0
        snapshot, self._stale = recovery.newest(ranks, self._hosts, counts)
        self._parent, self._lacks_receipts = snapshot and snapshot.name, False
        if snapshot is not None:
            origin = f"the snapshot of {folder.folder} in host memory"
            try:
                with snapshot.serving():
                    extra = loading.restore(snapshot, state.models, state.optimizers)
            except CheckpointError as error:
                error.add_note(f"That is {origin}. To do without it, remove {folder.lineage}.")
                raise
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

    # After each step

    def _after_step(self, entry: dict[str, Any], seconds: float, *, last: bool) -> None:
        ranks, saves, snapshots = self._ranks, self._saves, self._snapshots
        before, self._digests = self._digests, self._digest_models()
        digests = {"digest": list(map(on_host, self._digests))}
        if "batch" in entry:
            digests["batch"] = entry.pop("batch")
        self._write_log(lambda: self._log.add({"step": self.step, **entry, **digests}))
        if not self._has_stepped:  # State that can't be saved must fail now, not after hours.
            self._has_stepped = True
            self._state.capture(self.step)
        # Ranks see signals, clocks and threads end at different moments, and must act together.
        mine = [self._signal, saves.is_busy(), snapshots.is_due(seconds, saves.since)]
        mine += snapshots.is_busy(), snapshots.problem() is not None
        stop, saving, due, busy, failed = ranks.highest(mine)
        if not saving:
            saves.finish()
        if failed:
            self._give_up_snapshots()
        self._owes_save |= self._is_regular() or (last and self._save_every is not None)
        # A run that resumed beyond an unfinished save would never keep that one.
        must_wait = busy or (saving and self._keep) or self.step % self._snapshot_multiple
        wants_snapshot = due and not must_wait and not failed
        if not (stop or self._owes_save or wants_snapshot):
            return
        if not last and self._is_accumulating(before):
            return
        if stop or self._owes_save:
            self._save(is_regular=self._owes_save, blocking=bool(stop) or last)
        else:
            snapshots.take(self.step, lambda: self._state.capture(self.step))
        if stop and not last:
            self._say(f"Stopped by {signal.Signals(stop).name}, after step {self.step}")
            self._stop = SystemExit(128 + stop)
            raise self._stop

    def _digest_models(self) -> list[Tensor]:
        return [model_digest(each) for each in self._state.models.values()]

    def _is_regular(self) -> bool:
        return self._save_every is not None and self.step % self._save_every == 0

    def _is_accumulating(self, before: list[Tensor]) -> bool:
        """Whether this step left gradients for a later one to apply. A capture would lose them."""
        pairs = zip(self._state.models.values(), before, self._digests, strict=True)
        changes = [
            not torch.equal(old, new)
            for model, old, new in pairs
            if any(param.grad is not None for param in model.parameters())
        ]
        has_gradients, has_changed = self._ranks.highest([bool(changes), any(changes)])
        return bool(has_gradients and not has_changed)

    def _give_up_snapshots(self) -> None:
        problem = self._snapshots.problem()
        problems = self._ranks.gather(None if problem is None else str(problem))
        first = next(each for each in problems if each is not None)
        who = name_ranks(r for r, p in zip(self._ranks.ranks, problems, strict=True) if p == first)
        self._snapshots.close(_PATIENCE_SECONDS)  # Its thread may wait for the one that failed.
        self._ranks.any(False)  # No rank adds a record now.
        if memory.is_private(place := self._hosts[self._ranks.index]):
            for path in place.glob("*.slot"):
                if not slots.record_of(path).exists():
                    slots.remove(path)
        self._say(
            f"Warning: the run goes on without snapshots, so a crash would cost more steps. "
            f"On {who}, none can be kept in {self._hosts[problems.index(first)].parent}: {first}. "
            f"Make room there, or set {memory.VARIABLE} to another folder."
        )

    def _save(self, *, is_regular: bool, blocking: bool) -> None:
        self._flush()
        self._saved, self._owes_save = self.step, False
        # A signal's save between regular ones must not push one of those out.
        keep = self._keep if is_regular or not self._save_every else None
        self._saves.start(self.step, keep=keep, blocking=blocking)

    def _flush(self) -> None:
        self._write_log(lambda: self._log.flush())

    def _write_log(self, write: Callable[[], None]) -> None:
        with agreed(self._ranks):
            if self._ranks.index == 0:
                self._folder.require_newest(self._attempt)
                write()

    def _end(self) -> None:
        """The snapshots go only once everything is on disk."""
        try:
            self._flush()
            self._saves.finish()
        finally:
            self._snapshots.close()
        if self._save_every and self.step > self._saved:
            self._say(
                f"Warning: the loop was left inside a step, so nothing after step {self._saved} "
                "is saved. To keep the weights as they are, call isoshard.save."
            )
        on_first_rank(self._ranks, lambda: self._folder.lineage.unlink(missing_ok=True))
        memory.remove_snapshots(self._folder.folder)

    def _say(self, message: str) -> None:
        if self._ranks.index == 0:
            self._show(printable(message, keep=""))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
