"""Finding the newest whole snapshot on the hosts that are present, and reading it on any layout.

Note [Lineage]: each start of a run is an attempt, with a random name. The run's folder names the
last attempt, and the snapshot that it started from. No other snapshot counts, so one that returns
with a host after the run has gone another way, or after a new run has begun there, is harmless.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import Work

from isoshard.checkpoint import calls, saving, tensorfile, values
from isoshard.checkpoint.errors import damaged
from isoshard.checkpoint.reader import Reader
from isoshard.checkpoint.stored import InFile, Joined, Pieces, Source
from isoshard.checkpoint.values import Json
from isoshard.layout.boxes import Box, Shape
from isoshard.run import memory, slots
from isoshard.runtime.errors import PeerError
from isoshard.transport import Group

Name = tuple[str, int]  # a snapshot's attempt and step
Holders = dict[int, list[tuple[int, Path]]]  # for each rank that took it, who has its slot now
Rows = NDArray[np.int64]  # See `slots.row_of`.

_REQUEST, _REPLY = range(2)  # tags
_REQUEST_LENGTH = 4 + 3 * 65
_LONG = timedelta(days=7)  # A slow load must not look like a lost peer.


def newest(
    ranks: Group, hosts: Sequence[Path], counts: Callable[[Name], bool]
) -> "tuple[SnapshotReader | None, list[Path]]":
    """The newest snapshot that `counts` and is whole, and this rank's share of all other slots."""
    place = hosts[ranks.index]
    neighbours = [rank for rank, host in enumerate(hosts) if host == place]
    paths = sorted(place.glob("*.slot")) if memory.is_private(place) else []
    paths = paths[neighbours.index(ranks.index) :: len(neighbours)]
    records = {path: slots.read_record(path) for path in paths}
    names = {path: (r["attempt"], r["step"]) for path, r in records.items() if r is not None}
    known = set().union(*ranks.gather(set(filter(counts, names.values()))))
    for name in sorted(known, key=lambda name: name[::-1], reverse=True):
        mine = [p for p in names if names[p] == name and slots.is_intact(p, records[p])]
        found = ranks.gather([(records[p]["rank"], records[p]["ranks"], p) for p in mine])
        holders: Holders = defaultdict(list)
        for holder, each in enumerate(found):
            for rank, _, path in each:
                holders[rank].append((holder, path))
        if {count for each in found for _, count, _ in each} == {len(holders)}:
            firsts = [records[p] for (holder, p), *_ in holders.values() if holder == ranks.index]
            reader = SnapshotReader(name, firsts, holders, ranks, hosts)
            return reader, [path for path in paths if path not in mine]
    return None, paths


def _gather_content(ranks: Group, records: Sequence[Json]) -> Json:
    """A manifest's content, but for its boxes. Ranks' equal sections are sent and merged once."""
    sections: dict[int, Json] = {}
    outlines: dict[int, dict[str, int]] = {}  # for each rank, the key of each section
    for record in records:
        outline = {name: slots.key_of(each) for name, each in record["report"].items()}
        sections |= {key: record["report"][name] for name, key in outline.items()}
        outlines[record["rank"]] = outline
    senders: dict[int, int] = {}
    for sender, theirs in enumerate(ranks.gather(outlines)):
        outlines |= theirs
        senders |= {key: sender for outline in theirs.values() for key in outline.values()}
    for theirs in ranks.gather({k: v for k, v in sections.items() if senders[k] == ranks.index}):
        sections |= theirs
    reports = [
        {name: sections[key] for name, key in outlines[rank].items()} for rank in sorted(outlines)
    ]
    tensors: Json = {}
    for key in {outline["tensors"] for outline in outlines.values()}:
        tensors |= sections[key]
    return saving.merge(reports, tensors) | {"files": {}}


def _gather_rows(ranks: Group, records: Sequence[Json], near: Sequence[int]) -> dict[int, Rows]:
    """All ranks' rows by their tensor's key, with those of the `near` ranks first."""
    mine = [row for record in records for row in record["rows"]]
    (width,) = ranks.highest([max(map(len, mine), default=3)])
    padded = np.array([row + [0] * (width - len(row)) for row in mine], np.int64)
    rows = np.concatenate(ranks.gather(padded.reshape(-1, width)))
    rows = rows[np.lexsort([~np.isin(rows[:, 1], near), rows[:, 0]])]
    keys, starts = np.unique(rows[:, 0], return_index=True)
    return dict(zip(keys.tolist(), np.split(rows, starts)[1:], strict=True))


class SnapshotReader(Reader):
    """A rank reads its host's slots itself, and asks another host's rank for any other box."""

    def __init__(
        self,
        name: Name,
        records: Sequence[Json],
        holders: Holders,
        ranks: Group,
        hosts: Sequence[Path],
    ) -> None:
        super().__init__(hosts[ranks.index] / name[0], _gather_content(ranks, records), ranks)
        self.name, self._holders = name, holders
        copies = ((rank, path) for rank, each in holders.items() for _, path in each)
        self._local = {rank: path for rank, path in copies if path.parent == self.folder}
        self._rows = _gather_rows(ranks, records, [*self._local])
        self._peers = None
        if ranks.any(len(self._local) < len(holders)):
            self._peers = ranks.job.process_group(ranks.ranks, "snapshots", "gloo")

    def source(self, name: str) -> Source:
        if name not in self._sources:
            dtype, shape = self.content["tensors"][name]
            width = 3 + 2 * len(shape)
            rows = self._rows.get(slots.key_of(name), np.empty((0, width), np.int64))[:, :width]
            sizes = rows[:, 4::2].prod(axis=1)
            if (sizes == math.prod(shape)).all():  # Each rank has it whole.
                rows, sizes = rows[:1], sizes[:1]
            if sizes.sum() != math.prod(shape):
                raise damaged(self.folder, f"the ranks' parts of `{name}` don't make up one tensor")
            self._sources[name] = _InSlots(
                tuple(shape), values.dtype_named(dtype), rows, self._in_slot
            )
        return self._sources[name]

    def verify(self) -> None:
        """`newest` has."""

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Answer other hosts' ranks during the block, which all ranks leave together."""
        if self._peers is None:
            yield
            return
        server = calls.in_thread(self._serve, "isoshard-recovery", daemon=True)
        try:
            yield
        except PeerError:
            raise
        except Exception:
            self._stop(server)
            raise
        self._stop(server)

    def _stop(self, server: Future[None]) -> None:
        """Gloo can't send to oneself, so each rank stops the next one's server."""
        assert self._peers is not None
        following = (self.ranks.index + 1) % self.ranks.size
        self._transfer(self._peers.send, _request(-1), following, _REQUEST)
        self.ranks.watch(server.result)

    def _in_slot(self, rank: int, offset: int, shape: Shape, dtype: torch.dtype) -> Source:
        if rank in self._local:
            return InFile(shape, dtype, self._local[rank], lambda: offset)
        return _Remote(shape, dtype, functools.partial(self._fetch, rank, offset))

    def _fetch(self, rank: int, offset: int, shape: Sequence[int], box: Box) -> Tensor:
        """A box of an array of bytes, which starts at `offset` in this rank's slot."""
        assert self._peers is not None
        holder, _ = self._holders[rank][self.ranks.index % len(self._holders[rank])]
        numbers = self.ranks.index, rank, offset, len(shape), *shape, *box.start, *box.shape
        self._transfer(self._peers.send, _request(*numbers), holder, _REQUEST)
        data = torch.empty(box.shape, dtype=torch.uint8, device="cpu")
        self._transfer(self._peers.recv, data, holder, _REPLY)
        return data

    def _serve(self) -> None:
        assert self._peers is not None
        while True:
            self._peers.recv_anysource([request := _request()], _REQUEST).wait(_LONG)
            asker, rank, offset, ndim, *rest = request.tolist()
            if asker < 0:
                return
            shape, start, lengths = (tuple(rest[n * ndim : (n + 1) * ndim]) for n in range(3))
            data = torch.empty(lengths, dtype=torch.uint8, device="cpu")
            path, box = self._local[rank], Box(start, lengths)
            tensorfile.read_box(path, offset, torch.uint8, shape, box, data)
            self._peers.send([data], asker, _REPLY).wait()

    def _transfer(self, way: Callable[..., Work], tensor: Tensor, rank: int, tag: int) -> None:
        self.ranks.watch(lambda: way([tensor], rank, tag).wait())


@dataclass(eq=False)
class _InSlots(Source):
    rows: Rows
    open: Callable[[int, int, Shape, torch.dtype], Source]

    def read(self, pieces: Pieces) -> None:
        starts, stops = self.rows[:, 3::2], self.rows[:, 3::2] + self.rows[:, 4::2]
        for box, out in pieces:
            overlaps = (starts < np.add(box.start, box.shape)) & (stops > box.start)
            parts = []
            for _, rank, offset, *ranges in self.rows[overlaps.all(axis=1)].tolist():
                held = Box(tuple(ranges[::2]), tuple(ranges[1::2]))
                parts.append((held, self.open(rank, offset, held.shape, self.dtype)))
            Joined(self.shape, self.dtype, parts).read([(box, out)])


@dataclass(eq=False)
class _Remote(Source):
    fetch: Callable[[Sequence[int], Box], Tensor]

    def read(self, pieces: Pieces) -> None:
        size = self.dtype.itemsize  # Each element's bytes are one more dimension.
        for box, out in pieces:
            data = self.fetch((*self.shape, size), Box((*box.start, 0), (*box.shape, size)))
            out.copy_(data.view(self.dtype).squeeze(-1))


def _request(*numbers: int) -> Tensor:
    return torch.tensor([*numbers, *[0] * (_REQUEST_LENGTH - len(numbers))], device="cpu")
