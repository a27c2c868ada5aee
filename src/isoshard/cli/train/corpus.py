"""Batches of tokens that depend on the seed and the step alone, so any rank can make any."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from isoshard.cli.errors import InputError
from isoshard.cli.train.examples import Example

IGNORED = -100
_OPEN_SEQUENCES = 64  # among which packing looks for room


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


class Sequences:
    """Arrays of one `shape` in the file `scratch`, whose starts are `stride` elements apart."""

    def __init__(self, scratch: IO[bytes], dtype: str, shape: tuple[int, ...], stride: int) -> None:
        self._file, self._row = scratch, np.dtype((dtype, shape))
        self._stride = stride * self._row.base.itemsize
        self.sequences = self.tokens = self.checksum = self.highest_token = 0
        self.stops: set[int] = set()
        self.reread = False

    def batch(self, step: int, size: int, seed: int) -> Tensor:
        """The sequences of a step, counted from 0."""
        positions = range(step * size, (step + 1) * size)
        return self._stacked(shuffled(position, self.sequences, seed) for position in positions)

    def in_order(self, size: int) -> Iterator[Tensor]:
        for start in range(0, self.sequences, size):
            yield self._stacked(range(start, min(start + size, self.sequences)))

    def _stacked(self, indices: Iterable[int]) -> Tensor:
        data = bytearray()
        for index in indices:
            self._file.seek(index * self._stride)
            data += self._file.read(self._row.itemsize)
        return torch.from_numpy(np.frombuffer(data, self._row).astype(np.int64))

    def _write(self, data: Any) -> None:
        self._file.write(data.tobytes())
        self.checksum = zlib.crc32(data.tobytes(), self.checksum)


class Corpus(Sequences):
    """Documents that are joined, and cut anywhere. A sequence is [length + 1] tokens.

    Without a Hugging Face `tokenizer`, the tokens are the text's UTF-8 bytes.
    """

    def __init__(
        self, pieces: Iterable[str | None], tokenizer: Any, length: int, scratch: IO[bytes]
    ) -> None:
        dtype = "u1" if tokenizer is None else "<i4"
        super().__init__(scratch, dtype, (length + 1,), length)
        for piece in pieces:
            self._write(data := np.array(_encode(piece, tokenizer), dtype))
            self.tokens += len(data)
            self.highest_token = int(data.max(initial=self.highest_token))
        # A sequence's last target is the next one's first input.
        self.sequences = (self.tokens - 1) // length
        if self.sequences < 1:
            raise InputError(
                f"The data has {self.tokens} tokens, and one sequence needs {length + 1}. "
                "Give more text, or lower --length."
            )


class Packed(Sequences):
    """Whole examples, one to a sequence or, with `several`, as many as fit.

    A sequence is [3, length]: inputs, targets, and positions, which start at 0 in each example.
    """

    def __init__(
        self, examples: Iterable[Example], length: int, scratch: IO[bytes], *, several: bool
    ) -> None:
        super().__init__(scratch, "<i4", (3, length), 3 * length)
        self._length = length
        self.examples = self.counted = self.cut = self.dropped = 0
        unfinished: list[Any] = []
        for part in (part for example in examples for part in self._parts(example)):
            room = (i for i, row in enumerate(unfinished) if row.shape[1] + part.shape[1] <= length)
            if (index := next(room, None)) is None:
                unfinished.append(part)
            else:
                unfinished[index] = np.hstack([unfinished[index], part])
            if len(unfinished) > (_OPEN_SEQUENCES if several else 0):
                self._finish(unfinished.pop(0))
        for row in unfinished:
            self._finish(row)
        if not self.sequences:
            raise InputError(
                f"No example has a token to learn in its first {length}. Raise --length."
            )

    def _parts(self, example: Example) -> Iterator[Any]:
        """Text takes as many sequences as it needs. Other examples lose what does not fit."""
        length, targets = self._length, np.where(example.counted, example.tokens, IGNORED)[1:]
        stop = int(np.flatnonzero(targets != IGNORED).max(initial=-1)) + 1
        self.examples += 1
        if not example.is_text and (targets[:length] == IGNORED).all():
            self.dropped += 1
            return
        self.cut += stop > length and not example.is_text
        for start in range(0, stop if example.is_text else 1, length):
            span = slice(start, min(start + length, stop))
            yield np.array([example.tokens[span], targets[span], range(span.stop - start)], "<i4")

    def _finish(self, row: Any) -> None:
        """Padding continues the last example. It comes after, so no token attends to it."""
        used = row.shape[1]
        padded = np.zeros((3, self._length), "<i4")
        padded[1], padded[2] = IGNORED, np.arange(self._length) + row[2, -1] + 1 - used
        padded[:, :used] = row
        self._write(padded)
        self.highest_token = int(row[:2].max(initial=self.highest_token))
        self.sequences, self.tokens = self.sequences + 1, self.tokens + used
        self.counted += int((row[1] != IGNORED).sum())


def _encode(piece: str | None, tokenizer: Any) -> Sequence[int]:
    if tokenizer is None:
        return memoryview(b"\n\n" if piece is None else piece.encode())
    if piece is None:
        return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return tokenizer.encode(piece, add_special_tokens=False, verbose=False)
