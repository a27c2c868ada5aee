"""What a run leaves on disk: for each rank, its tensors' raw bytes and an index of JSON lines."""

import contextlib
import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isoshard.layout.placement import Part
from isoshard.parity import pieces
from isoshard.parity.findings import Kind
from isoshard.parity.inputs import Passes
from isoshard.parity.pieces import Place, Whole
from isoshard.runtime import internals, marks
from isoshard.runtime.absent import Absent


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
    offset: int | None  # None for a gradient that is None


@dataclass
class Step:
    """What is known of a step besides its tensors."""

    passes: Passes = field(default_factory=Passes)  # of all ranks together
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by parameter


class Writer:
    def __init__(self, folder: Path, rank: int) -> None:
        self._values = (folder / f"{rank}.bin").open("wb")
        self._index = (folder / f"{rank}.jsonl").open("w", encoding="utf-8")
        self._facts: list[dict[str, Any]] = []

    def tensor(self, key: Key, tensor: Tensor | None, param: Tensor) -> None:
        if isinstance(param, Absent):  # Another pipeline stage records it. This keeps the order.
            if key.kind == "initial":
                self._add("absent", key=key)
            return
        place, offset = Place.of(param if tensor is None else tensor, param), None
        dtype = param.dtype if tensor is None else tensor.dtype
        if tensor is not None:
            offset = self._values.tell()
            values = marks.local(tensor).detach().to_dense().cpu()
            self._values.write(_bytes_of(values.resolve_conj().contiguous()))
        self._add("tensor", key=key, place=vars(place), dtype=str(dtype), offset=offset)

    def parameter(self, name: str, aliases: list[str], trainable: bool) -> None:
        self._add("parameter", name=name, aliases=aliases, trainable=trainable)

    def stepped(self, step: int, passes: Passes, settings: dict[str, dict[str, Any]]) -> None:
        """Make everything so far visible, so that a rank that is killed leaves whole steps."""
        connected = torch.distributed.is_initialized()
        self._add("step", step=step, passes=vars(passes), settings=settings, connected=connected)
        self._values.flush()
        self._index.write(json.dumps(self._facts) + "\n")
        self._index.flush()
        self._facts = []

    def close(self) -> None:
        for file in self._values, self._index:
            with contextlib.suppress(OSError):  # Whatever counts was flushed, or has raised before.
                file.close()

    def _add(self, what: str, **details: Any) -> None:
        self._facts.append({"what": what, **details})


class Record:
    """A finished run. Tensors are read when they are asked for."""

    def __init__(self, folder: Path, ranks: int) -> None:
        self.folder, self.ranks = folder, ranks
        self.entries: dict[Key, list[Entry]] = {}
        self.steps: dict[int, Step] = {}
        self.steps_by_rank = [0] * ranks
        self.aliases: dict[str, str] = {}  # a tied parameter's other names
        self.trainable: set[str] = set()
        self.connected = False  # whether there was a process group
        for rank in range(ranks):
            index = folder / f"{rank}.jsonl"
            lines = index.read_text(encoding="utf-8").split("\n")[:-1] if index.exists() else []
            for line in lines:
                for fact in json.loads(line):
                    self._learn(rank, **fact)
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

    def has_values(self, key: Key) -> bool:
        return any(entry.offset is not None for entry in self.entries.get(key, ()))

    def fits(self, key: Key, shape: tuple[int, ...]) -> bool:
        """Whether the tensor was recorded, and all its pieces belong to a whole of this shape."""
        return {entry.place.shape for entry in self.entries.get(key, ())} == {shape}

    def whole(self, key: Key) -> Whole:
        """The tensor as one process would have it. A gradient that is None reads as zeros."""
        entries = self.entries[key]
        readers = [(entry.place, functools.partial(self.piece, entry)) for entry in entries]
        return pieces.assemble(readers, entries[0].dtype)

    def piece(self, entry: Entry) -> Tensor:
        values = torch.empty(entry.place.part.local_shape, dtype=entry.dtype, device="cpu")
        if entry.offset is None:
            return values.zero_()
        with (self.folder / f"{entry.rank}.bin").open("rb") as file:
            file.seek(entry.offset)
            file.readinto(_bytes_of(values))
        return values

    def weights_before(self, key: Key) -> Key:
        earlier = (Key(step, "weight", key.name) for step in range(key.step - 1, 0, -1))
        return next((each for each in earlier if each in self.entries), Key(0, "initial", key.name))

    def _learn(self, rank: int, what: str, **fact: Any) -> None:
        if what == "tensor":
            part, term, weight = map(_frozen, fact["place"].values())
            place = Place(Part(*part), term, weight)
            dtype = getattr(torch, fact["dtype"].removeprefix("torch."))
            entry = Entry(rank, place, dtype, fact["offset"])
            self.entries.setdefault(Key(*fact["key"]), []).append(entry)
        elif what == "absent":
            self.entries.setdefault(Key(*fact["key"]), [])
        elif what == "parameter":
            self.aliases.update(dict.fromkeys(fact["aliases"], fact["name"]))
            self.trainable.update([fact["name"]] if fact["trainable"] else [])
        else:
            step = self.steps.setdefault(fact["step"], Step())
            step.passes += Passes(**fact["passes"])
            step.settings = fact["settings"] | step.settings
            self.steps_by_rank[rank] = fact["step"]
            self.connected |= fact["connected"]


def _bytes_of(values: Tensor) -> Any:
    """A contiguous tensor's memory. NumPy has no bfloat16, so go through bytes."""
    return internals.as_bytes(values).numpy()


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
