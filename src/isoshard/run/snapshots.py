"""Taking snapshots: copying the state to host memory that outlives the ranks, and to another host.

Note [Two slots]: each rank writes its two slots in turn, and a snapshot starts only when all ranks
have finished the one before. So whenever a kill comes, that one is whole on both hosts.
"""

import concurrent.futures
import itertools
import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from isoshard.checkpoint import calls, values
from isoshard.checkpoint.saving import Captured
from isoshard.checkpoint.snapshot import LocalViews, Offer, Piece
from isoshard.layout.cuts import round_up
from isoshard.run import memory, slots
from isoshard.run.folder import RunFolder
from isoshard.run.slots import SnapshotSlot
from isoshard.runtime import streams
from isoshard.transport import Group

# With the step in progress and the time to finish a snapshot, that makes a minute at most.
_SECONDS = 55.0
_MOST_COST = 0.01
_ALIGNMENT = 64
_MESSAGE_BYTES = 1 << 28


class Snapshots:
    """All ranks make each call together. `hosts` has each rank's folder for snapshots."""

    def __init__(
        self,
        folder: RunFolder,
        ranks: Group,
        hosts: Sequence[Path],
        attempt: str,
        device: torch.device,
        seconds: float | None,
    ) -> None:
        self._folder, self._ranks, self._hosts = folder, ranks, hosts
        self._attempt, self._device, self._seconds = attempt, device, seconds
        self._keepers = _keepers(hosts)
        self._work: Future[None] = Future()
        self._work.set_result(None)
        self._stack = ExitStack()
        self._peers: dist.ProcessGroup | None = None
        # Each is by rank: this one, and those whose copies it keeps.
        self._slots: list[dict[int, SnapshotSlot]] = [{}, {}]
        self._taken = 0
        self._spread: dict[str, Offer] | None = None
        self._mine: set[Piece] = set()
        self._costs: list[float] = []  # to training, of the last few
        self._latency = 0.0
        self.since = time.monotonic()  # when the last one was captured

    def is_due(self, step_seconds: float, saved: float) -> bool:
        """This rank's opinion, given when the state that is on disk was captured."""
        interval = self._seconds
        if interval is None:
            cost = min(self._costs, default=0)
            interval = max(_SECONDS - 2 * step_seconds - self._latency, cost / _MOST_COST)
            if self._taken < 2:  # Allocating each slot takes its time first.
                interval *= 0.75
        return time.monotonic() - max(self.since, saved) >= interval

    def is_busy(self) -> bool:
        if self._seconds == 0:  # None is to be left out.
            concurrent.futures.wait([self._work])
        return not self._work.done()

    def problem(self) -> BaseException | None:
        return self._work.exception() if self._work.done() else None

    def take(self, step: int, capture: Callable[[], Captured]) -> None:
        """Start a snapshot, or else the allocation that it needs. No rank is busy."""
        start, held = time.monotonic(), self._slots[self._taken % 2]
        if self._taken == 1:  # The one that this attempt started from is superseded.
            self._remove_earlier_attempts()
        captured = capture()
        pieces = self._share(captured.local)
        sizes = [round_up(view.nbytes, _ALIGNMENT) for view in pieces.values()]
        *offsets, nbytes = itertools.accumulate(sizes, initial=0)
        slot = held.get(self._ranks.index)
        if self._ranks.any(slot is None or len(slot.data) < nbytes):
            del slot
            self._allocate(held, nbytes)
            if self._seconds != 0 or self._ranks.any(self.is_busy() or bool(self.problem())):
                return
        for each in held.values():
            each.invalidate()
        data, copying = held[self._ranks.index].data, _DeviceTimer(self._device)
        captured.local.views = {}
        for (piece, view), offset in zip(pieces.items(), offsets, strict=True):
            copy = data[offset : offset + view.nbytes].view(view.dtype).view(view.shape)
            captured.local.views[piece] = copy.copy_(view.detach(), non_blocking=True)
        copying.stop()
        self._taken, self.since, pause = self._taken + 1, start, time.monotonic() - start

        def finish() -> None:
            cost = pause + copying.seconds()
            self._commit(held, step, captured, offsets)
            if self._device.type == "cpu":  # This thread takes its time from the step.
                cost += time.thread_time()
            self._costs, self._latency = [*self._costs[-2:], cost], time.monotonic() - start

        self._start(finish)

    def close(self, patience: float | None = None) -> None:
        """Take no more, and let go of the memory. The files stay."""
        concurrent.futures.wait([self._work], patience)
        self._work = Future()
        self._work.set_result(None)
        self._seconds, self._slots = math.inf, []
        self._stack.close()

    def _share(self, local: LocalViews) -> dict[Piece, Tensor]:
        """Replicas divide their tensors. Asking all ranks is slow, so the answer is kept."""
        spread = local.spread()
        if self._ranks.any(spread != self._spread):
            pieces = [piece for piece in local.views if piece[0] in spread]
            pieces.sort(key=lambda piece: (-local.views[piece].nbytes, piece))
            everyone = self._ranks.gather(np.array([*map(slots.key_of, pieces)], np.int64))
            self._spread = spread
            self._mine = {pieces[place] for place in _dealt(everyone, self._ranks.index)}
        views = local.views.items()
        return {k: view for k, view in views if k in self._mine or k[0] not in spread}

    def _allocate(self, held: dict[int, SnapshotSlot], nbytes: int) -> None:
        """In the background: pinning takes about a second for a few gigabytes."""
        ranks, place = self._ranks, self._hosts[self._ranks.index]
        (sizes,) = ranks.table(nbytes + nbytes // 256 + 4096)  # with room for `state` to grow
        if self._keepers and self._peers is None:
            self._peers = ranks.job.process_group(ranks.ranks, "snapshots", "gloo")
        paths = {}
        needed = 0
        for rank, holder in [*((n, n) for n in range(ranks.size)), *self._keepers.items()]:
            needed += sizes[rank] if self._hosts[holder] == place else 0
            if holder == ranks.index:
                paths[rank] = place / f"{self._attempt}-{rank}-{self._taken % 2}.slot"
        room = memory.room()
        with suppress(OSError):  # Data loaders and ranks' transfers need /dev/shm too.
            room = min(room, shutil.disk_usage(place.parent).free // 2)
        ranks.any(False)  # All have seen how much is free, before any takes some.

        def allocate() -> None:
            held.clear()
            if needed > room:
                raise MemoryError(
                    f"it needs {needed / 1e9:.3g} GB more, over half of the free memory there"
                )
            self._stack.enter_context(memory.in_use(place, self._folder.lineage))
            for rank, path in paths.items():
                device = self._device if rank == ranks.index else torch.device("cpu")
                held[rank] = SnapshotSlot(path, sizes[rank], device)

        self._start(allocate)

    def _commit(
        self, held: dict[int, SnapshotSlot], step: int, captured: Captured, offsets: Sequence[int]
    ) -> None:
        local, index = captured.local, self._ranks.index
        report = local.settle(captured.report)
        report["tensors"] = {
            name: [values.dtype_name(offer.dtype), offer.shape]
            for name, offer in local.offers.items()
        }
        placed = zip(local.views, offsets, strict=True)
        rows = [slots.row_of(name, index, offset, box) for (name, box), offset in placed]
        record = {"attempt": self._attempt, "step": step, "rank": index, "ranks": self._ranks.size}
        sealed = {index: held[index].seal(record | {"report": report, "rows": rows})}
        if self._peers is not None:
            sealed |= self._exchange(self._peers, held, sealed[index])
        for rank, text in sealed.items():
            slots.record_of(held[rank].path).write_bytes(text)

    def _exchange(
        self, peers: dist.ProcessGroup, held: dict[int, SnapshotSlot], sealed: bytes
    ) -> dict[int, bytes]:
        """Send this rank's slot to its keeper, and receive those that it keeps."""
        index, received = self._ranks.index, {}
        text = torch.frombuffer(bytearray(sealed), dtype=torch.uint8)
        length = torch.tensor([len(text)], device="cpu")
        outgoing = [length, text, *held[index].data.split(_MESSAGE_BYTES)]
        sends = [peers.send([each], self._keepers[index], tag) for tag, each in enumerate(outgoing)]
        for rank in held.keys() - {index}:
            peers.recv([length := torch.empty_like(length)], rank, 0).wait()
            text = torch.empty(int(length), dtype=torch.uint8, device="cpu")
            for tag, each in enumerate([text, *held[rank].data.split(_MESSAGE_BYTES)], 1):
                peers.recv([each], rank, tag).wait()
            received[rank] = text.numpy().tobytes()
        for send in sends:
            send.wait()
        return received

    def _remove_earlier_attempts(self) -> None:
        for path in self._hosts[self._ranks.index].glob("*.slot"):
            if not path.name.startswith(self._attempt):
                with suppress(OSError):
                    slots.remove(path)

    def _start(self, work: Callable[[], None]) -> None:
        def on_own_device() -> None:
            if streams.has_streams(self._device):
                torch.accelerator.set_device_index(self._device.index)
            work()

        self._work = calls.in_thread(on_own_device, "isoshard-snapshot", daemon=True)


class _DeviceTimer:
    """The time that an accelerator spends on what is queued between now and `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._events = []
        if streams.has_streams(device):
            self._events = [torch.Event(device, enable_timing=True) for _ in range(2)]
            self._events[0].record()

    def stop(self) -> None:
        if self._events:
            self._events[1].record()

    def seconds(self) -> float:
        """This waits for that work."""
        if not self._events:
            return 0
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1000


def _dealt(keys: Sequence[NDArray[np.int64]], rank: int) -> list[int]:
    """The places of this rank's share, given all ranks' keys. Those that hold a key take turns."""
    held = np.stack([np.isin(keys[rank], each) for each in keys], axis=1)
    by_holders = defaultdict(list)
    for place, holders in enumerate(held):
        by_holders[holders.tobytes()].append(place)
    share = []
    for places in by_holders.values():
        holders = held[places[0]]
        share += places[holders[:rank].sum() :: holders.sum()]
    return share


def _keepers(hosts: Sequence[Path]) -> dict[int, int]:
    """For each rank, the one on the next host that keeps its copy. None, on one host."""
    members = defaultdict(list)
    for rank, host in enumerate(hosts):
        members[host].append(rank)
    ring, keepers = list(members.values()), dict[int, int]()
    if len(ring) > 1:
        for here, there in zip(ring, ring[1:] + ring[:1], strict=True):
            keepers.update(zip(here, itertools.cycle(there)))
    return keepers
