"""Batches of tokens that depend on the seed and the step alone, so any rank can make any."""

import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isoshard.data import paths
from isoshard.data.cache import DataCache, default_folder
from isoshard.data.schema import Account
from isoshard.data.sequences import JoinedSequences, sequences_of
from isoshard.data.tokens import TokenFile, Tokenizing
from isoshard.runtime.inputs import InputError, blaming_input

_PACKINGS = "joined", "apart", "mixed", "none"


class Corpus:
    """Training data, tokenized once and kept. If there are ranks, all of them make it together.

    Args:
        data: Files, folders or patterns.
        tokenizer: One of transformers. Without it, the tokens are the text's UTF-8 bytes.
        length: Inputs in a sequence.
        packing: "joined", "apart", "none", or "mixed", which joins only the sources that are text.
            By default text is joined, and other data is apart, or with weights mixed.
        weights: For each of `data`, its share of the sequences. By default all are one pool.
        vocabulary: The model's, if it is not the tokenizer's. Higher tokens are refused.
        encoding: For files that are not Unicode.
        plain_text: Read each file as one text, even if it has records.
        cache: Where tokens are kept.

    Attributes:
        sequences: In one epoch.
        checksum: Equal for equal sequences and weights, in whichever files.
        stops: The tokens that end an answer.
        summary: Lines that say how the data was read.
    """

    def __init__(
        self,
        data: Sequence[str | Path],
        tokenizer: Any = None,
        *,
        length: int,
        packing: str | None = None,
        weights: Sequence[float] | None = None,
        vocabulary: int | None = None,
        encoding: str | None = None,
        plain_text: bool = False,
        cache: str | Path | None = None,
    ) -> None:
        names = [Path(name) for name in ([data] if isinstance(data, str | Path) else data)]
        if not names or length < 1 or packing not in (None, *_PACKINGS):
            raise ValueError(f"Give some data, a positive length, and a packing in {_PACKINGS}.")
        self._shares = [Fraction(1)]
        if weights:
            self._shares = list(filter(None, shares := shares_of(weights, len(names))))
            names = [name for name, share in zip(names, shares, strict=True) if share]
        store = DataCache(Path(cache or default_folder()))
        with store.agreed(), blaming_input("read the data", OSError):
            self.packing = packing or paths.usual_packing(
                names, encoding, plain=plain_text, weighted=bool(weights)
            )
            found = [paths.find(name) for name in names]
            packings = [self.packing] * len(names)
            if self.packing == "mixed":
                texts = [paths.starts_with_text(f, encoding, plain=plain_text) for f, _ in found]
                packings = ["joined" if t and (weights or all(texts)) else "apart" for t in texts]
            tokenizing = Tokenizing(tokenizer, length, vocabulary, encoding, plain=plain_text)
            groups = [
                list(tokenizing.groups(files, joined=packing == "joined"))
                for (files, _), packing in zip(found, packings, strict=True)
            ]
        pool = [file for group in groups for file in group]
        store.load([tokenizing.entry(file) for file in pool], "Tokenizing")
        self._sources = [
            sequences_of(files, length, packing, are_bytes=tokenizer is None)
            for files, packing in zip(groups if weights else [pool], packings, strict=False)
        ]
        store.load([source.entry for source in self._sources], "Indexing")

        account = Account.total(file.account for file in pool)
        self.stops, self.reread = account.stops, account.reread
        self.sequences = sum(source.sequences for source in self._sources)
        self.tokens = sum(source.tokens for source in self._sources)
        # A source is known by its content, so that it may move.
        self._ids = [str(source.checksum) for source in self._sources]
        self._mixture = [[i, str(share)] for i, share in zip(self._ids, self._shares, strict=True)]
        self._state: dict[str, Any] = {"mixture": self._mixture, "start": 0, "drawn": {}}
        self.checksum = self._sources[0].checksum
        if len(self._sources) > 1:
            self.checksum = zlib.crc32(repr(self._mixture).encode())
        if difference := store.ranks.first_difference([f"checksum {self.checksum}"]):
            raise InputError(f"The ranks read different data, {difference}. Copy it again.")

        self.summary = list(map(_describe, names, groups, (skipped for _, skipped in found)))
        label = f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
        labels = names if weights else [label]
        for name, source, share in zip(labels, self._sources, self._shares, strict=True):
            self.summary += source.describe(str(name))
            if weights:
                drawn = f"{float(share):.1%} of the sequences are drawn"
                self.summary.append(f"{name}: {drawn} from its {source.sequences:,}")
        if account.has_chats and not account.ends_turns:
            self.summary.append(
                "Warning: the chat template ends an answer with no token to stop at."
            )

    def batch(self, step: int, size: int, seed: int = 0) -> Tensor:
        """The global batch of a step, counted from 0.

        If joined, it is [size, length + 1] tokens. Otherwise it is [size, 3, length]: inputs,
        targets with -100 for those that don't count, and positions that start at 0 in each example.
        """
        return self._stacked(self._draw(step * size + row, seed) for row in range(size))

    def origin(self, step: int, size: int, seed: int, row: int) -> str:
        """The files and records behind one sequence of that `batch`."""
        source, index = self._draw(step * size + row, seed)
        places = list(dict.fromkeys(source.places(index)))
        return "; ".join(places if len(places) <= 8 else [*places[:6], "...", places[-1]])

    def in_order(self, size: int) -> Iterator[Tensor]:
        """Every sequence once, in batches, as for an evaluation."""
        for source in self._sources:
            for start in range(0, source.sequences, size):
                indices = range(start, min(start + size, source.sequences))
                yield self._stacked((source, index) for index in indices)

    def state_dict(self) -> dict[str, Any]:
        """The mixture, where it started, and what each source had given by then."""
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If that had another mixture, this one starts with the next `batch` that is asked for."""
        self._state = state

    def _start_mixture(self, position: int) -> None:
        """Each source goes on from where the mixtures before this one left it."""
        ids, shares = zip(*self._state["mixture"], strict=True)
        counts = apportioned(position - self._state["start"], list(map(Fraction, shares)))
        drawn = Counter(self._state["drawn"])
        for source, count in zip(ids, counts, strict=True):
            drawn[source] += count
        self._state = {"mixture": self._mixture, "start": position, "drawn": dict(drawn)}

    def _draw(self, position: int, seed: int) -> tuple[JoinedSequences, int]:
        if self._state["mixture"] != self._mixture:
            self._start_mixture(position)
        if (position := position - self._state["start"]) < 0:
            raise ValueError("That step comes before the first one of this mixture.")
        before, after = (apportioned(count, self._shares) for count in (position, position + 1))
        number = next(i for i, count in enumerate(before) if count < after[i])
        source, drawn = self._sources[number], self._state["drawn"].get(self._ids[number], 0)
        return source, shuffled(drawn + before[number], source.sequences, seed)

    def _stacked(self, draws: Iterable[tuple[JoinedSequences, int]]) -> Tensor:
        with blaming_input("read the data's tokens", OSError):
            rows = [source[index] for source, index in draws]
        if self.packing != "joined":
            rows = [r if r.ndim == 2 else [r[:-1], r[1:], np.arange(len(r) - 1)] for r in rows]
        return torch.from_numpy(np.array(rows, np.int64))


def _describe(name: Path, files: list[TokenFile], skipped: list[Path]) -> str:
    account = Account.total(file.account for file in files)
    if not account.has_text:
        raise InputError(f"{name} has no text to train on: {account}.")
    count = sum(len(file.files) for file in files)
    line = f"{name}: {count:,} files {account}" if count > 1 else f"{name}: {account}"
    if skipped:
        line += f"; skipped {len(skipped):,} by name, such as {skipped[0].name}"
    return line


def pool_state(checksum: int) -> dict[str, Any]:
    """The `state_dict` of a run on one pool, for checkpoints that have only its checksum."""
    return {"mixture": [[str(checksum), "1"]], "start": 0, "drawn": {}}


def shares_of(weights: Sequence[float], count: int) -> list[Fraction]:
    if len(weights) != count or not all(0 <= w < math.inf for w in weights) or not any(weights):
        raise InputError(
            f"Give one --data-weight for each of the {count} --data. They must be finite, not "
            f"negative, and not all 0, and are {list(weights)}."
        )
    exact = [Fraction(str(weight)) for weight in weights]  # so that 0.7 to 0.3 is 7 to 3
    return [weight / sum(exact) for weight in exact]


def apportioned(count: int, shares: Sequence[Fraction]) -> list[int]:
    """How many of the first `count` sequences each source gives. One more adds to one of them.

    Each source takes its share, rounded down, of what those before it have left.
    """
    scale = math.lcm(*(share.denominator for share in shares))
    counts, left = [], scale
    for share in shares:
        own = share.numerator * scale // share.denominator
        counts.append(count * own // left)
        count, left = count - counts[-1], left - own
    return counts


def shuffled(position: int, count: int, seed: int) -> int:
    """Which of `count` items comes at a position. Each epoch is another permutation of them.

    A Feistel network permutes numbers of an even count of bits, and so needs no table. Applying it
    again until the result is below `count` permutes those.
    """
    epoch, index = divmod(position, count)
    half = max((count.bit_length() + 1) // 2, 3)  # Narrower networks favour some orders.
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(8):
            digest = hashlib.blake2b(f"{seed}:{epoch}:{turn}:{right}".encode(), digest_size=8)
            left, right = right, left ^ (int.from_bytes(digest.digest()) & mask)
        if (index := left << half | right) < count:
            return index
