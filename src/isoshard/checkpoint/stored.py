"""Sources: tensors in files or on another rank, from which a rank reads the boxes it needs."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from isoshard.checkpoint import tensorfile
from isoshard.layout.boxes import Box, Shape
from isoshard.layout.placement import Part
from isoshard.runtime import marks

Pieces = Sequence[tuple[Box, Tensor]]


@dataclass(eq=False)
class Source(ABC):
    shape: Shape
    dtype: torch.dtype

    @abstractmethod
    def read(self, pieces: Pieces) -> None:
        """Fill each tensor with its box."""

    def read_whole(self) -> Tensor:
        return self._read_part(Part.whole(self.shape))

    def read_like(self, param: Tensor) -> Tensor:
        """This rank's part, as it holds `param`, on the host."""
        return self._read_part(marks.part_of(param))

    def _read_part(self, part: Part) -> Tensor:
        out = torch.empty(part.local_shape, dtype=self.dtype, device="cpu")
        self.read(marks.views_of(out, part))
        return out


@dataclass(eq=False)
class InFile(Source):
    path: Path
    offset: Callable[[], int]  # A rank reads the headers of only the files that it needs.

    def read(self, pieces: Pieces) -> None:
        for box, out in pieces:
            tensorfile.read_box(self.path, self.offset(), self.dtype, self.shape, box, out)


@dataclass(eq=False)
class Joined(Source):
    """A tensor that others make up: ranks' shards, or what a converter concatenates."""

    parts: Sequence[tuple[Box, Source]]

    def read(self, pieces: Pieces) -> None:
        for box, out in pieces:
            for held, part in self.parts:
                if (common := box.overlap(held)) is not None:
                    inside = Box(tuple(map(operator.sub, common.start, held.start)), common.shape)
                    part.read([(inside, out if common == box else out[common.within(box)])])


@dataclass(eq=False)
class Computed(Source):
    """A tensor that is computed or received whole for each read, and then dropped."""

    compute: Callable[[], Tensor]

    def read(self, pieces: Pieces) -> None:
        whole = self.compute()  # even for no pieces: it may be a collective
        for box, out in pieces:
            out.copy_(whole[box.slices])
