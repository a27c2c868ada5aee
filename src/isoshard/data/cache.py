"""Results that are computed once, by all ranks together, and kept in folders named by a key.

An entry is written in a private folder, synced, and renamed into place, so it is whole or absent.
Jobs take no locks: two may compute the same entry, and the first rename wins.
"""

import json
import math
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
import xxhash
from rich.console import Console
from rich.progress import Progress

from isoshard.runtime.inputs import InputError, blaming_input
from isoshard.transport import Group

Report = Callable[[float], None]  # takes the fraction that is done, and raises if a rank has failed
_HEARTBEAT_SECONDS = 0.25
_LINE_SECONDS = 10  # between lines of progress, off a terminal
_ABANDONED_SECONDS = 3600  # Each heartbeat touches a running job's folder.


class CacheEntry(NamedTuple):
    """How to fill a folder, and who takes it. Writing returns its notes, a JSON value."""

    key: str
    size: int  # a measure of the work
    open: Callable[[Path, Any], None]  # takes the finished folder and its notes
    write: Callable[[Path, Report], Any]
    # For work that ranks can divide: write one of several parts, and then join them.
    write_part: Callable[[Path, int, int, Report], None] | None = None
    join: Callable[[list[Path], Path, Report], Any] | None = None


def key_of(*facts: object) -> str:
    """Entries are private, so each user has other keys."""
    return xxhash.xxh3_128_hexdigest(repr((_code(), os.getuid(), facts)).encode())


@cache
def _code() -> str:
    """A digest of this package, since another version may make other tokens of the same files."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, sources)))


def default_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("ISOSHARD_DATA_CACHE") or Path(caches, "isoshard", "tokens"))


class DataCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().absolute()
        self.ranks = Group.world() if dist.is_initialized() else Group.alone()

    def agreed(self) -> AbstractContextManager[None]:
        return self.ranks.agreed((InputError, OSError))

    def load(self, entries: Sequence[CacheEntry], label: str) -> None:
        """Open the entries, after making those that are missing. All ranks call this."""
        self._remove_abandoned()
        notes = {entry.key: self._notes(entry.key) for entry in entries}
        missing = {key for key, found in notes.items() if found is None}
        with blaming_input(f"keep tokens in {self.folder} (see --data-cache)", OSError):
            if self.ranks.any(bool(missing)):
                self._make({entry.key: entry for entry in entries}, missing, label)
            with self.agreed():
                for entry in entries:
                    if (found := notes[entry.key] or self._notes(entry.key)) is None:
                        raise OSError("What was just written there is gone")
                    entry.open(self.folder / entry.key, found)

    def _notes(self, key: str) -> Any:
        """None if the entry is absent, or has lost part of a file."""
        folder = self.folder / key
        with suppress(OSError, ValueError):
            sizes, notes = json.loads((folder / "notes").read_bytes())
            if all((folder / name).stat().st_size == size for name, size in sizes.items()):
                return notes
        return None

    def _make(self, entries: dict[str, CacheEntry], missing: set[str], label: str) -> None:
        with ExitStack() as stack:
            with self.agreed():
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                own = Path(tempfile.mkdtemp(prefix="partial-", dir=self.folder))
                stack.callback(shutil.rmtree, own, ignore_errors=True)
            # Ranks work together if they see one folder and the same files. Hosts may not.
            wanted = key_of(*entries)
            scratch = next(
                self.folder / name
                for name, theirs in self.ranks.gather((own.name, wanted))
                if theirs == wanted and (self.folder / name).exists()
            )
            views = self.ranks.gather((scratch.name, missing))
            team = [rank for rank, view in enumerate(views) if view[0] == scratch.name]
            todo = [entries[key] for key in sorted(set().union(*(views[rank][1] for rank in team)))]
            writes, joins = self._divide(todo, team, scratch)
            self._run(writes, label, own)
            self._run(joins, "Joining the ranks' tokens", own)

    def _divide(
        self, todo: list[CacheEntry], team: list[int], scratch: Path
    ) -> tuple[list[tuple[int, Any]], list[tuple[int, Any]]]:
        """This rank's calls, with their sizes: those that write, and those that then join."""
        writes: dict[int, list[tuple[int, Any]]] = {rank: [] for rank in team}
        joins, loads = [], dict.fromkeys(team, 0)
        # Each part reads all of its files, so only an entry that would upset the balance has parts.
        most = sum(entry.size + 1 for entry in todo) / (4 * len(team))
        for number, entry in enumerate(sorted(todo, key=lambda entry: -entry.size)):
            folder, count = scratch / entry.key, min(math.ceil(entry.size / most), len(team))
            calls: list[Any] = [partial(self._publish, folder, entry.write)]
            if count > 1 and entry.write_part and entry.join:
                parts = [scratch / f"{entry.key}.{index}" for index in range(count)]
                calls = [partial(entry.write_part, p, i, count) for i, p in enumerate(parts)]
                if team[number % len(team)] == self.ranks.index:
                    join = partial(entry.join, parts)
                    joins.append((entry.size, partial(self._publish, folder, join)))
            for call in calls:
                rank = min(team, key=loads.__getitem__)
                writes[rank].append((size := entry.size // len(calls) + 1, call))
                loads[rank] += size
        return writes[self.ranks.index], joins

    def _publish(self, folder: Path, write: Callable[[Path, Report], Any], report: Report) -> None:
        folder.mkdir(0o700)
        notes = write(folder, report)
        sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
        (folder / "notes").write_text(json.dumps([sizes, notes]))
        for path in folder.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        target = self.folder / folder.name
        if target.exists() and self._notes(folder.name) is None:
            shutil.rmtree(target, ignore_errors=True)
        try:
            folder.rename(target)
        except OSError:
            if self._notes(folder.name) is None:  # Otherwise another job was first.
                raise

    def _run(self, calls: list[tuple[int, Any]], label: str, own: Path) -> None:
        """Call each with a `Report`. That may outlast the job's timeout, so ranks keep meeting."""
        done, failed = [0] * len(calls), threading.Event()

        def report(index: int, fraction: float) -> None:
            if failed.is_set():
                raise CancelledError
            done[index] = int(calls[index][0] * min(fraction, 1))

        def work() -> None:
            with suppress(CancelledError):
                for index, (_, call) in enumerate(calls):
                    call(partial(report, index))
                    report(index, 1)

        is_first, has_bar = self.ranks.index == 0, sys.stderr.isatty()
        bar = Progress(console=Console(stderr=True), transient=True, speed_estimate_period=300)
        task, shown, size = bar.add_task(label), time.monotonic(), sum(size for size, _ in calls)
        with ThreadPoolExecutor(1) as pool, bar if is_first and has_bar else ExitStack():
            future = pool.submit(work)
            try:
                while True:
                    is_done = bool(wait([future], _HEARTBEAT_SECONDS).done)
                    has_failed = is_done and future.exception() is not None
                    table = self.ranks.table(not is_done, has_failed, sum(done), size)
                    running, failures, completed, total = map(sum, table)
                    if failures or not running:
                        break
                    with suppress(OSError):
                        os.utime(own)
                    bar.update(task, completed=completed, total=total)
                    if is_first and not has_bar and time.monotonic() > shown + _LINE_SECONDS:
                        print(f"{label}: {completed / max(total, 1):.0%}", flush=True)
                        shown = time.monotonic()
            finally:
                failed.set()
        with self.agreed():
            future.result()

    def _remove_abandoned(self) -> None:
        with suppress(OSError):
            for path in self.folder.glob("partial-*"):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    shutil.rmtree(path, ignore_errors=True)
