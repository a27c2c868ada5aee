"""Tokens as sequences of one length: joined and cut anywhere, or as whole examples."""

import bisect
import itertools
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from isoshard.data.cache import CacheEntry, Report, key_of
from isoshard.data.examples import Example
from isoshard.data.schema import IGNORED
from isoshard.data.tokens import CHUNK, TokenFile, mapped
from isoshard.runtime.inputs import InputError

_OPEN_SEQUENCES = 64  # among which packing looks for room


class JoinedSequences:
    """The files' tokens, end to end and in place. A sequence is [length + 1] of them."""

    def __init__(self, files: list[TokenFile], length: int, *, are_bytes: bool) -> None:
        self._files, self._length, self._are_bytes = files, length, are_bytes
        self._starts = [0, *itertools.accumulate(file.count for file in files)]
        self.tokens = self._starts[-1]
        key = key_of([file.key for file in files], are_bytes)
        self.entry = CacheEntry(key, self.tokens, self._open, self._write)

    def _write(self, folder: Path, report: Report) -> Any:
        checksum = 0
        for start in range(0, self.tokens, CHUNK):
            tokens = self._read(start, min(start + CHUNK, self.tokens))
            checksum = zlib.crc32(tokens.astype("u1" if self._are_bytes else "<i4"), checksum)
            report(start / self.tokens)
        return {"checksum": checksum}

    def _open(self, folder: Path, notes: dict[str, int]) -> None:
        # A sequence's last target is the next one's first input.
        self.checksum, self.sequences = notes["checksum"], (self.tokens - 1) // self._length

    def describe(self, name: str) -> list[str]:
        """What a user should know. Raises if there is nothing to train on."""
        if self.sequences < 1:
            raise InputError(
                f"{name} has {self.tokens} tokens, and one sequence needs {self._length + 1}. "
                "Give more text, or lower --length."
            )
        return []

    def __getitem__(self, index: int) -> Any:
        return self._read(index * self._length, (index + 1) * self._length + 1)

    def places(self, index: int) -> list[str]:
        return self._places(index * self._length, (index + 1) * self._length + 1)

    def _read(self, start: int, stop: int) -> Any:
        parts = [file.read(*span) for file, span in self._spans(start, stop)]
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")

    def _places(self, start: int, stop: int) -> list[str]:
        return [place for file, span in self._spans(start, stop) for place in file.places(*span)]

    def _spans(self, start: int, stop: int) -> Iterator[tuple[TokenFile, tuple[int, int]]]:
        while start < stop:
            number = bisect.bisect(self._starts, start) - 1
            first, end = self._starts[number], min(self._starts[number + 1], stop)
            yield self._files[number], (start - first, end - first)
            start = end


class PackedSequences(JoinedSequences):
    """Whole examples, one to a sequence or, with `several`, as many as fit.

    A sequence is [3, length]: inputs, targets, and positions, which start at 0 in each example.
    """

    def __init__(self, files: list[TokenFile], length: int, *, several: bool) -> None:
        super().__init__(files, length, are_bytes=False)
        self._several = several
        self.entry = self.entry._replace(key=key_of(self.entry.key, length, several))

    def _write(self, folder: Path, report: Report) -> Any:
        def examples() -> Iterator[tuple[int, Example]]:
            for first, file in zip(self._starts, self._files, strict=False):
                for start, example in file.examples(self._length):
                    yield first + start, example
                    report((first + start) / (self._starts[-1] + 1))

        notes = Counter(sequences=0)
        # `starts` has each sequence's number beside the first token of each of its examples.
        with (folder / "rows").open("wb") as rows, (folder / "starts").open("wb") as starts:
            for row, firsts in _pack(examples(), self._length, notes, several=self._several):
                rows.write(row)
                starts.write(
                    np.array([(notes["sequences"], first) for first in firsts], "<i8").data
                )
                notes["checksum"] = zlib.crc32(row, notes["checksum"])
                notes["sequences"] += 1
        return notes

    def _open(self, folder: Path, notes: dict[str, int]) -> None:
        self._folder, self._counts = folder, Counter(notes)
        self.checksum, self.sequences = self._counts["checksum"], self._counts["sequences"]
        self.tokens = self._counts["tokens"]

    def describe(self, name: str) -> list[str]:
        notes = self._counts
        if not self.sequences:
            raise InputError(
                f"No example has a token to learn in its first {self._length}, in {name}. "
                "Raise --length."
            )
        lines = [
            f"{name}: {notes['examples']:,} examples in {self.sequences:,} sequences; the loss "
            f"counts {notes['counted']:,} of {self.tokens:,} tokens"
        ]
        if notes["cut"] or notes["dropped"]:
            lines.append(
                f"Warning: {notes['cut']:,} examples are cut short, and {notes['dropped']:,} are "
                "left out because no answer starts in time. Raise --length to keep them whole."
            )
        return lines

    def __getitem__(self, index: int) -> Any:
        size = 3 * self._length
        row = np.fromfile(self._folder / "rows", "<i4", size, offset=4 * size * index)
        return row.reshape(3, -1)

    def places(self, index: int) -> list[str]:
        numbers, firsts = mapped(self._folder / "starts", "<i8").reshape(-1, 2).T
        own = firsts[bisect.bisect_left(numbers, index) : bisect.bisect(numbers, index)]
        return [place for first in own.tolist() for place in self._places(first, first + 1)]


def sequences_of(
    files: list[TokenFile], length: int, packing: str, *, are_bytes: bool
) -> JoinedSequences:
    """Flat files have no examples to keep apart, and so need no copy."""
    if packing == "joined" or all(file.is_flat for file in files):
        return JoinedSequences(files, length, are_bytes=are_bytes)
    return PackedSequences(files, length, several=packing == "apart")


def _pack(
    examples: Iterable[tuple[int, Example]], length: int, counts: Counter[str], *, several: bool
) -> Iterator[tuple[Any, list[int]]]:
    """Each sequence, and the numbers that came with its examples. It adds to `counts`."""
    unfinished: list[list[tuple[int, Any]]] = []
    rooms: list[int] = []
    for first, example in examples:
        for start, part in _parts(example, length, counts):
            size = part.shape[1]
            index = next((i for i, room in enumerate(rooms) if size <= room), len(rooms))
            if index == len(rooms):
                unfinished.append([])
                rooms.append(length)
            unfinished[index].append((first + start, part))
            rooms[index] -= size
            if len(unfinished) > (_OPEN_SEQUENCES if several else 0):
                del rooms[0]
                yield _padded(unfinished.pop(0), length, counts)
    for parts in unfinished:
        yield _padded(parts, length, counts)


def _parts(example: Example, length: int, counts: Counter[str]) -> Iterator[tuple[int, Any]]:
    """Text takes as many sequences as it needs. Other examples lose what does not fit."""
    tokens = np.asarray(example.tokens, "<i4")
    targets = np.where(example.counted, tokens, IGNORED)[1:]
    stop = int(np.flatnonzero(targets != IGNORED).max(initial=-1)) + 1
    counts["examples"] += 1
    if not example.is_text and (targets[:length] == IGNORED).all():
        counts["dropped"] += 1
        return
    counts["cut"] += stop > length and not example.is_text
    for start in range(0, stop if example.is_text else 1, length):
        span = slice(start, min(start + length, stop))
        yield start, np.array([tokens[span], targets[span], np.arange(span.stop - start)], "<i4")


def _padded(parts: list[tuple[int, Any]], length: int, counts: Counter[str]) -> tuple[Any, Any]:
    """Padding continues the last example. It comes after, so no token attends to it."""
    row = np.hstack([part for _, part in parts])
    used = row.shape[1]
    padded = np.zeros((3, length), "<i4")
    padded[1], padded[2] = IGNORED, np.arange(length) + row[2, -1] + 1 - used
    padded[:, :used] = row
    counts.update(tokens=used, counted=int((row[1] != IGNORED).sum()))
    return padded, [first for first, _ in parts]
