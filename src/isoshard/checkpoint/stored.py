"""Sources: tensors in files or on another rank, from which a rank reads the boxes it needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from isoshard.checkpoint import tensorfile
from isoshard.layout.boxes import Box, Shape
from isoshard.runtime import marks


class Source(ABC):
    shape: Shape
    dtype: torch.dtype

    @abstractmethod
    def read(self, pieces: Sequence[tuple[Box, Tensor]]) -> None:
        """Fill each tensor with its box."""

    def read_whole(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read(marks.views_of(out, marks.part_of(out)))
        return out

    def read_like(self, param: Tensor) -> Tensor:
        """This rank's part, as it holds `param`, on the host."""
        part = marks.part_of(param)
        out = torch.empty(part.local_shape, dtype=self.dtype, device="cpu")
        self.read(marks.views_of(out, part))
        return out


@dataclass(eq=False)
class InFiles(Source):
    shape: Shape
    dtype: torch.dtype
    # Each stored box with its file, and a function that finds its offset there.
    places: Sequence[tuple[Box, Path, Callable[[], int]]]

    def read(self, pieces: Sequence[tuple[Box, Tensor]]) -> None:
        for box, out in pieces:
            for held, path, offset in self.places:
                if (part := box.overlap(held)) is not None:
                    target = out if part == box else out[part.within(box)]
                    tensorfile.read_box(path, offset(), self.dtype, held, part, target)


@dataclass(eq=False)
class Computed(Source):
    """A tensor that is computed or received whole for each read, and then dropped."""

    shape: Shape
    dtype: torch.dtype
    compute: Callable[[], Tensor]

    def read(self, pieces: Sequence[tuple[Box, Tensor]]) -> None:
        whole = self.compute()  # even for no pieces: it may be a collective
        for box, out in pieces:
            out.copy_(whole[box.slices])
