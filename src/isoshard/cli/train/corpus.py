"""Batches of tokens that depend on the seed and the step alone, so any rank can make any."""

import math
import random
import zlib
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from isoshard.cli.errors import InputError


class Corpus:
    """A text's tokens, kept in the file `scratch` and cut into sequences of `length`.

    Without a Hugging Face `tokenizer`, the tokens are the text's UTF-8 bytes.
    """

    def __init__(
        self, pieces: Iterable[str | None], tokenizer: Any, length: int, scratch: IO[bytes]
    ) -> None:
        self._file, self._length = scratch, length
        self._dtype = np.dtype("u1" if tokenizer is None else "<i4")
        self.tokens = self.checksum = 0
        for piece in pieces:
            data = np.array(_encode(piece, tokenizer), self._dtype)
            scratch.write(data.tobytes())
            self.tokens += len(data)
            self.checksum = zlib.crc32(data.tobytes(), self.checksum)
        # A sequence's last target is the next one's first input.
        self.sequences = (self.tokens - 1) // length
        if self.sequences < 1:
            raise InputError(
                f"The data has {self.tokens} tokens, and one sequence needs {length + 1}. "
                "Give more text, or lower --length."
            )

    def batch(self, step: int, size: int, seed: int) -> Tensor:
        """The sequences [size, length + 1] of a step, counted from 0."""
        rows = []
        for position in range(step * size, (step + 1) * size):
            self._file.seek(self._shuffled(position, seed) * self._length * self._dtype.itemsize)
            data = self._file.read((self._length + 1) * self._dtype.itemsize)
            rows.append(np.frombuffer(data, self._dtype))
        return torch.from_numpy(np.array(rows, np.int64))

    def _shuffled(self, position: int, seed: int) -> int:
        """Each epoch visits every sequence once, by a random stride, which needs no table."""
        epoch, index = divmod(position, self.sequences)
        draw = random.Random(f"{seed}:{epoch}").random  # the one method that never changes
        start, stride = (int(draw() * self.sequences) for _ in range(2))
        while math.gcd(stride, self.sequences) != 1:
            stride += 1
        return (start + index * stride) % self.sequences


def _encode(piece: str | None, tokenizer: Any) -> Sequence[int]:
    if tokenizer is None:
        return memoryview(b"\n\n" if piece is None else piece.encode())
    if piece is None:
        return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return tokenizer.encode(piece, add_special_tokens=False, verbose=False)
