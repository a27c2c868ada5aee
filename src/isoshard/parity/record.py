"""What a run leaves on disk: a file for each distinct tensor, and for each rank an index of JSON.

Replicas share a file. A one-process run writes only what differs from the ranks' record, and a
further one only its distances from the first.
"""

import contextlib
import functools
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import xxhash
from torch import Tensor

from isoshard.layout.placement import Part
from isoshard.parity import pieces
from isoshard.parity.findings import Kind
from isoshard.parity.inputs import Passes
from isoshard.parity.pieces import Place, Whole
from isoshard.runtime import internals, marks
from isoshard.runtime.absent import Absent

Topic = Literal["substituted", "note", "failed at", "adapts"]


class Key(NamedTuple):
    step: int  # from 1; initial weights are at 0
    kind: Kind
    name: str


@dataclass(frozen=True)
class Entry:
    """One rank's piece of one tensor."""

    rank: int
    place: Place
    dtype: torch.dtype
    digest: str | None  # of its bytes, and its file's name. None for a gradient that is None


@dataclass
class Step:
    """What is known of a step besides its tensors."""

    passes: Passes = field(default_factory=Passes)  # of all ranks together
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by parameter
    shares: dict[int, Passes] = field(default_factory=dict)  # by rank
    batches: int = 0  # the most that a rank had taken from DataLoaders by then
    replayed: bool = False  # those were the ranks' batches


class Writer:
    def __init__(
        self,
        folder: Path,
        rank: int,
        leader: "Record | None" = None,
        baseline: "Record | None" = None,
    ) -> None:
        self._folder, self._rank, self._leader, self._baseline = folder, rank, leader, baseline
        self._index = (folder / f"{rank}.jsonl").open("w", encoding="utf-8")
        self._facts: list[dict[str, Any]] = []
        self._told: set[tuple[Topic, str]] = set()

    def tensor(self, key: Key, tensor: Tensor | None, param: Tensor) -> None:
        if isinstance(param, Absent):  # Another pipeline stage records it. This keeps the order.
            if key.kind == "initial":
                self._add("absent", key=key)
            return
        place = Place.of(param if tensor is None else tensor)
        dtype, values, digest = param.dtype if tensor is None else tensor.dtype, None, None
        if tensor is not None:
            values = marks.local(tensor).detach().to_dense().cpu().resolve_conj().contiguous()
            digest = xxhash.xxh3_128_hexdigest(_bytes_of(values))
        if self._baseline is not None:
            self._add(
                "moved", key=key, distance=self._baseline.distance(key, place, values, digest)
            )
            return
        if values is not None and not (self._leader and self._leader.file(str(digest)).exists()):
            with contextlib.suppress(FileExistsError):  # A replica is writing it, or has.
                with (self._folder / str(digest)).open("xb") as file:
                    file.write(_bytes_of(values))
        self._add("tensor", key=key, place=vars(place), dtype=str(dtype), digest=digest)

    def tell(self, topic: Topic, text: str) -> None:
        """Unlike the other facts, this is visible at once."""
        if (topic, text) not in self._told:
            self._told.add((topic, text))
            with (self._folder / f"{self._rank}.told").open("a", encoding="utf-8") as file:
                file.write(json.dumps([topic, text]) + "\n")

    def parameter(self, name: str, aliases: list[str], trainable: bool, exact: bool | None) -> None:
        self._add("parameter", name=name, aliases=aliases, trainable=trainable, exact=exact)

    def stepped(self, step: int, passes: Passes, **facts: Any) -> None:
        """Make everything so far visible, so that a rank that is killed leaves whole steps."""
        connected = torch.distributed.is_initialized()
        self._add("step", step=step, passes=vars(passes), connected=connected, **facts)
        self._index.write(json.dumps(self._facts) + "\n")
        self._index.flush()
        self._facts = []

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Whatever counts was flushed, or has raised before.
            self._index.close()

    def _add(self, what: str, **details: Any) -> None:
        self._facts.append({"what": what, **details})


class Record:
    """A finished run. Tensors are read when they are asked for."""

    def __init__(self, folder: Path, ranks: int, leader: "Record | None" = None) -> None:
        self.folder, self.ranks, self._leader = folder, ranks, leader
        self.moves: dict[Key, float] = {}  # from the baseline
        self._told: dict[tuple[Topic, str], None] = {}
        self.entries: dict[Key, list[Entry]] = {}
        self.steps: dict[int, Step] = {}
        self.steps_by_rank = [0] * ranks
        self.aliases: dict[str, str] = {}  # a tied parameter's other names
        self.trainable: set[str] = set()
        self.exact: dict[str, bool | None] = {}  # see `observer._is_exact`
        self.connected = False  # whether there was a process group
        for rank in range(ranks):
            for facts in _lines(folder / f"{rank}.jsonl"):
                for fact in facts:
                    self._learn(rank, **fact)
            self._told |= dict.fromkeys(
                (topic, text) for topic, text in _lines(folder / f"{rank}.told")
            )
        self.entries = {key: entries for key, entries in self.entries.items() if entries}
        self.completed = min(self.steps_by_rank)

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every parameter, in the model's order."""
        return {k.name: at[0].place.shape for k, at in self.entries.items() if k.kind == "initial"}

    @property
    def roughness(self) -> float:
        """That of the coarsest dtype that a layer computed in."""
        return max((step.passes.roughness for step in self.steps.values()), default=0.0)

    def told(self, topic: Topic) -> list[str]:
        return [text for about, text in self._told if about == topic]

    def has_values(self, key: Key) -> bool:
        return any(entry.digest is not None for entry in self.entries.get(key, ()))

    def fits(self, key: Key, shape: tuple[int, ...]) -> bool:
        """Whether the tensor was recorded, and all its pieces belong to a whole of this shape."""
        return {entry.place.shape for entry in self.entries.get(key, ())} == {shape}

    def whole(self, key: Key) -> Whole:
        """The tensor as one process would have it. A gradient that is None reads as zeros."""
        entries = self.entries[key]
        readers: dict[object, Any] = {}  # one for equal replicas, which are then not compared
        for entry in entries:
            readers.setdefault((entry.place, entry.digest), functools.partial(self.piece, entry))
        found = [(entry.place, readers[entry.place, entry.digest]) for entry in entries]
        return pieces.assemble(found, entries[0].dtype)

    def piece(self, entry: Entry) -> Tensor:
        shape = entry.place.part.local_shape
        if entry.digest is None or not math.prod(shape):
            return torch.zeros(shape, dtype=entry.dtype, device="cpu")
        path, size = str(self.file(entry.digest)), math.prod(shape)
        return torch.from_file(path, size=size, dtype=entry.dtype, device="cpu").view(shape)

    def file(self, digest: str) -> Path:
        path = self.folder / digest
        return path if path.exists() or self._leader is None else self._leader.file(digest)

    def distance(self, key: Key, place: Place, values: Tensor | None, digest: str | None) -> float:
        """How far another one-process run's tensor is from this one's."""
        if not self.fits(key, place.shape):
            return math.inf
        if self.entries[key][0].digest == digest:
            return 0.0
        ours = self.whole(key).values
        return pieces.distance(ours, torch.zeros_like(ours) if values is None else values)

    def weights_before(self, key: Key) -> Key:
        earlier = (Key(step, "weight", key.name) for step in range(key.step - 1, 0, -1))
        return next((each for each in earlier if each in self.entries), Key(0, "initial", key.name))

    def _learn(self, rank: int, what: str, **fact: Any) -> None:
        if what == "tensor":
            part, term, weight = map(_frozen, fact["place"].values())
            place = Place(Part(*part), term, weight)
            dtype = getattr(torch, fact["dtype"].removeprefix("torch."))
            entry = Entry(rank, place, dtype, fact["digest"])
            self.entries.setdefault(Key(*fact["key"]), []).append(entry)
        elif what == "moved":
            self.moves[Key(*fact["key"])] = fact["distance"]
        elif what == "absent":
            self.entries.setdefault(Key(*fact["key"]), [])
        elif what == "parameter":
            self.aliases.update(dict.fromkeys(fact["aliases"], fact["name"]))
            if fact["trainable"]:
                self.trainable.add(fact["name"])
            self.exact[fact["name"]] = fact["exact"]
        else:
            step = self.steps.setdefault(fact["step"], Step())
            passes = Passes(**fact["passes"])
            step.passes += passes
            step.shares[rank] = step.shares.get(rank, Passes()) + passes
            step.batches, step.replayed = max(step.batches, fact["batches"]), fact["replayed"]
            step.settings = fact["settings"] | step.settings
            self.steps_by_rank[rank] = fact["step"]
            self.connected |= fact["connected"]


def _lines(path: Path) -> list[Any]:
    """The complete lines: a rank may have been killed in the middle of one."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return list(map(json.loads, text.split("\n")[:-1]))


def _bytes_of(values: Tensor) -> Any:
    """A contiguous tensor's memory. NumPy has no bfloat16, so go through bytes."""
    return internals.as_bytes(values).numpy()


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
