"""Finding the newest whole snapshot on the hosts that are present, and reading it on any layout.

Note [Lineage]: each start of a run is an attempt, with a random name. The run's folder names the
last attempt, and the snapshot that it started from. No other snapshot counts, so one that returns
with a host after the run has gone another way, or after a new run has begun there, is harmless.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import Work

from isoshard.checkpoint import calls, saving, tensorfile, values
from isoshard.checkpoint.reader import Reader
from isoshard.checkpoint.snapshot import Offer, table_of
from isoshard.checkpoint.stored import InFile, Pieces, Source
from isoshard.checkpoint.values import Json
from isoshard.layout.boxes import Box
from isoshard.run import memory, slots
from isoshard.runtime.errors import PeerError
from isoshard.transport import Group

Name = tuple[str, int]  # a snapshot's attempt and step
Holders = dict[int, list[tuple[int, Path]]]  # for each rank that took it, who has its slot now

_REQUEST, _REPLY = range(2)  # tags
_REQUEST_LENGTH = 4 + 3 * 65
_LONG = timedelta(days=7)  # A slow load must not look like a lost peer.


def newest(
    ranks: Group, hosts: Sequence[Path], counts: Callable[[Name], bool]
) -> "SnapshotReader | None":
    """The newest snapshot that `counts` and is whole. All others are removed. Collective."""
    place = hosts[ranks.index]
    neighbours = [rank for rank, host in enumerate(hosts) if host == place]
    paths = sorted(place.glob("*.slot")) if memory.is_private(place) else []
    ranks.any(False)  # All have listed the same files, before any is removed.
    paths = paths[neighbours.index(ranks.index) :: len(neighbours)]
    records = {path: slots.read_record(path) for path in paths}
    names = {path: (r["attempt"], r["step"]) for path, r in records.items() if r is not None}
    known = set().union(*ranks.gather(set(filter(counts, names.values()))))
    reader, kept = None, []
    for name in sorted(known, key=lambda name: name[::-1], reverse=True):
        mine = [p for p in names if names[p] == name and slots.is_intact(p, records[p])]
        found = ranks.gather([(records[p]["rank"], records[p]["ranks"], p) for p in mine])
        holders: Holders = defaultdict(list)
        for holder, each in enumerate(found):
            for rank, _, path in each:
                holders[rank].append((holder, path))
        if {count for each in found for _, count, _ in each} == {len(holders)}:
            firsts = [path for (holder, path), *_ in holders.values() if holder == ranks.index]
            parts = [part for each in ranks.gather([records[p] for p in firsts]) for part in each]
            parts.sort(key=lambda part: part["rank"])
            reader, kept = SnapshotReader(name, parts, holders, ranks, hosts), mine
            break
    for path in set(paths) - set(kept):
        slots.remove(path)
    return reader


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
        offers: list[dict[str, Offer]] = [{} for _ in records]
        offsets = {}
        for rank, record in enumerate(records):
            for key, tensor in record["tensors"].items():
                dtype = values.dtype_named(tensor["dtype"])
                offers[rank][key] = offer = Offer("", dtype, tuple(tensor["shape"]))
                for start, shape, offset in tensor["boxes"]:
                    offer.boxes.append(box := Box(tuple(start), tuple(shape)))
                    offsets[(key, box), rank] = offset
        tensors = table_of(offers, lambda piece, rank: (rank, offsets[piece, rank]))
        content = saving.merge([record["report"] for record in records], tensors)
        super().__init__(hosts[ranks.index] / name[0], content | {"files": {}}, ranks)
        self.name, self._holders = name, holders
        copies = ((rank, path) for rank, each in holders.items() for _, path in each)
        self._local = {rank: path for rank, path in copies if path.parent == self.folder}
        self._peers = None
        if ranks.any(len(self._local) < len(records)):
            self._peers = ranks.job.process_group(ranks.ranks, "snapshots", "gloo")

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

    def _piece(self, name: str, dtype: torch.dtype, piece: Json) -> Source:
        (rank, offset), shape = piece["file"], tuple(piece["shape"])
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
class _Remote(Source):
    fetch: Callable[[Sequence[int], Box], Tensor]

    def read(self, pieces: Pieces) -> None:
        size = self.dtype.itemsize  # Each element's bytes are one more dimension.
        for box, out in pieces:
            data = self.fetch((*self.shape, size), Box((*box.start, 0), (*box.shape, size)))
            out.copy_(data.view(self.dtype).squeeze(-1))


def _request(*numbers: int) -> Tensor:
    return torch.tensor([*numbers, *[0] * (_REQUEST_LENGTH - len(numbers))], device="cpu")
