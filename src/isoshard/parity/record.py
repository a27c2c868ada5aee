"""What a run leaves on disk: a file for each distinct tensor, and for each rank a log of JSON.

Replicas share a file. A one-process run writes only what differs from the ranks' record, and a
further one only its distances from the first.
"""

import contextlib
import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import torch
import xxhash
from torch import Tensor

from isoshard.parity import pieces
from isoshard.parity.findings import Kind
from isoshard.parity.inputs import Forwards
from isoshard.parity.pieces import Place, RankPiece, Whole
from isoshard.runtime import internals, marks
from isoshard.runtime.absent import Absent

Topic = Literal["substituted", "note", "failed at", "adapts"]


class Key(NamedTuple):
    step: int  # from 1; initial weights are at 0
    kind: Kind
    name: str


_Field = Annotated[Key, pydantic.PlainSerializer(json.dumps), pydantic.BeforeValidator(json.loads)]


@dataclass
class StepFacts:
    """What is known of a step besides its tensors."""

    shares: dict[int, Forwards] = field(default_factory=dict)  # by rank
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by parameter
    batches: int = 0  # the most that a rank had taken from DataLoaders by then
    replayed: bool = False  # those were the ranks' batches

    @property
    def passes(self) -> Forwards:
        """Those of all ranks together."""
        return sum(self.shares.values(), Forwards())


@dataclass
class Facts:
    """One entry in a rank's log, or all ranks' entries together."""

    pieces: dict[_Field, list[RankPiece]] = field(default_factory=dict)
    moves: dict[_Field, float] = field(default_factory=dict)  # distances from the baseline
    aliases: dict[str, str] = field(default_factory=dict)  # a tied parameter's other names
    trainable: set[str] = field(default_factory=set)
    exact: dict[str, bool | None] = field(default_factory=dict)  # see `observer._is_exact`
    steps: dict[int, StepFacts] = field(default_factory=dict)
    remarks: list[tuple[Topic, str]] = field(default_factory=list)
    connected: bool = False  # whether there was a process group


_LINE = pydantic.TypeAdapter(tuple[Facts], config=pydantic.ConfigDict(ser_json_inf_nan="constants"))


class RunRecord(Facts):
    """A finished run. Tensors are read when they are asked for."""

    def __init__(self, folder: Path, ranks: int) -> None:
        super().__init__()
        self.folder, self.ranks = folder, ranks
        self.steps_by_rank = [0] * ranks
        for rank in range(ranks):
            for facts in _read(folder / f"{rank}.facts"):
                self._learn(rank, facts)
        self.pieces = {key: found for key, found in self.pieces.items() if found}
        self.completed = min(self.steps_by_rank)

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every parameter, in the model's order."""
        return {k.name: at[0].place.shape for k, at in self.pieces.items() if k.kind == "initial"}

    @property
    def roughness(self) -> float:
        """That of the coarsest dtype that a layer computed in."""
        return max((step.passes.roughness for step in self.steps.values()), default=0.0)

    def told(self, topic: Topic) -> list[str]:
        return list(dict.fromkeys(text for about, text in self.remarks if about == topic))

    def has_values(self, key: Key) -> bool:
        return any(piece.file for piece in self.pieces.get(key, ()))

    def fits(self, key: Key, shape: tuple[int, ...]) -> bool:
        """Whether the tensor was recorded, and all its pieces belong to a whole of this shape."""
        return {piece.place.shape for piece in self.pieces.get(key, ())} == {shape}

    def whole(self, key: Key) -> Whole:
        return pieces.assemble(self.pieces[key])

    def weights_before(self, key: Key) -> Key:
        earlier = (Key(step, "weight", key.name) for step in range(key.step - 1, 0, -1))
        return next((each for each in earlier if each in self.pieces), Key(0, "initial", key.name))

    def _learn(self, rank: int, facts: Facts) -> None:
        for key, found in facts.pieces.items():
            self.pieces.setdefault(key, []).extend(found)
        self.moves |= facts.moves
        self.aliases |= facts.aliases
        self.trainable |= facts.trainable
        self.exact |= facts.exact
        self.remarks += facts.remarks
        self.connected |= facts.connected
        for number, new in facts.steps.items():
            step = self.steps.setdefault(number, StepFacts())
            step.shares[rank] = step.shares.get(rank, Forwards()) + new.passes
            step.batches, step.replayed = max(step.batches, new.batches), new.replayed
            step.settings = new.settings | step.settings
            self.steps_by_rank[rank] = number


@dataclass
class RecordWriter:
    folder: Path
    rank: int
    leader: RunRecord | None = None
    baseline: RunRecord | None = None
    facts: Facts = field(default_factory=Facts)  # since the last optimizer step
    _told: set[tuple[Topic, str]] = field(default_factory=set)

    def tensor(self, key: Key, tensor: Tensor | None, param: Tensor) -> None:
        if isinstance(param, Absent):  # Another pipeline stage records it. This keeps the order.
            if key.kind == "initial":
                self.facts.pieces[key] = []
            return
        values, file = None, None
        if tensor is not None:
            values = marks.local(tensor).detach().to_dense().cpu().resolve_conj().contiguous()
            data = internals.as_bytes(values).numpy().data
            file = self._store(xxhash.xxh3_128_hexdigest(data), data)
        like = param if tensor is None else tensor
        piece = RankPiece(self.rank, Place.of(like), like.dtype, file)
        if self.baseline is None:
            self.facts.pieces[key] = [piece]
        elif self.baseline.fits(key, piece.place.shape):
            same = self.baseline.pieces[key][0].file == file
            values = piece.read() if values is None else values
            moved = 0.0 if same else pieces.distance(self.baseline.whole(key).values, values)
            self.facts.moves[key] = moved

    def tell(self, topic: Topic, text: str) -> None:
        """Unlike the other facts, this is visible at once."""
        if (topic, text) not in self._told:
            self._told.add((topic, text))
            self._append(Facts(remarks=[(topic, text)]))

    def stepped(self, number: int, passes: Forwards, **details: Any) -> None:
        """Make everything so far visible, so that a rank that is killed leaves whole steps."""
        self.facts.steps[number] = StepFacts({self.rank: passes}, **details)
        self.facts.connected = torch.distributed.is_initialized()
        self._append(self.facts)
        self.facts = Facts()

    def _store(self, digest: str, data: Any) -> Path:
        for earlier in self.leader, self.baseline:
            if earlier and (earlier.folder / digest).exists():
                return earlier.folder / digest
        if self.baseline is None:
            with contextlib.suppress(FileExistsError):  # A replica is writing it, or has.
                with (self.folder / digest).open("xb") as file:
                    file.write(data)
        return self.folder / digest

    def _append(self, facts: Facts) -> None:
        with (self.folder / f"{self.rank}.facts").open("ab") as log:
            log.write(_LINE.dump_json((facts,)) + b"\n")


def _read(path: Path) -> list[Facts]:
    """The complete lines: a rank may have been killed in the middle of one."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [_LINE.validate_json(line)[0] for line in lines]
