"""A run's saves to disk, of which one may be under way in the background."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future

from isoshard.checkpoint import calls, saving
from isoshard.run import memory
from isoshard.run.folder import RunFolder, write_receipt
from isoshard.run.leader import on_first_rank
from isoshard.run.state import RunState
from isoshard.transport import Group


class Saves:
    """All ranks make each call together. `neighbours` counts the ranks of this host."""

    def __init__(
        self,
        folder: RunFolder,
        ranks: Group,
        state: RunState,
        neighbours: int,
        say: Callable[[str], None],
    ) -> None:
        self._folder, self._ranks, self._state = folder, ranks, state
        self._neighbours, self._say = neighbours, say
        self._pending: Future[None] | None = None
        self.since = -math.inf  # when the state that is now on disk was captured

    def is_busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def finish(self) -> None:
        """Wait for the save in the background, and raise its error, which all ranks have."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def start(self, step: int, *, keep: int | None, blocking: bool) -> None:
        """With `keep`, it also becomes the newest of so many kept checkpoints."""
        folder, ranks = self._folder, self._ranks
        self.finish()
        calls.wait_for_background()

        def record() -> None:
            folder.add_to_lineage(checkpoint=folder.stamp())
            if keep:
                folder.keep(step, keep)
            folder.saving.unlink()
            self._say(f"Saved step {step} in {folder.checkpoint}")

        def conclude(group: Group) -> None:
            if written is not None:
                written.result()
            self.since = start
            on_first_rank(group, record)

        on_first_rank(ranks, lambda: write_receipt(folder.saving, f"{step} {bool(keep)}"))
        start, captured = time.monotonic(), self._state.capture(step)
        # A host without room for a copy of its ranks' state writes straight from the devices.
        nbytes = sum(view.nbytes for view in captured.local.views.values())
        blocking = ranks.any(blocking or nbytes * self._neighbours > memory.room())
        # With no lock: a rank that was given up for lost may still hold it.
        written = saving.write(folder.checkpoint, captured, blocking=blocking, lock=False)
        if blocking:
            conclude(ranks)
        else:
            behind = ranks.background()
            self._pending = calls.in_background(
                lambda: conclude(behind), f"The save of step {step}"
            )
