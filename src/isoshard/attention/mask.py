"""Which keys each query sees."""

import torch
from torch import Tensor

from isoshard.attention import flex


class Mask:
    """A query sees the keys from its `start` up to its `stop`, except padding.

    That covers causal, packed, padded, windowed and chunked attention, in memory that grows with
    the length. Make one for a micro-batch, and give it to every layer.

    Args:
        start, stop: Integers, of shape [batch, queries].
        keys: The number of keys in a row.
        keep: Booleans, of shape [batch, keys], which are false for padding.
    """

    def __init__(self, start: Tensor, stop: Tensor, keys: int, keep: Tensor | None = None) -> None:
        if keep is not None:  # Padding at either end then needs no masking, and costs nothing.
            first = (keep.cumsum(1) == 0).sum(1, keepdim=True)
            last = keys - (keep.flip(1).cumsum(1) == 0).sum(1, keepdim=True)
            start, stop = torch.maximum(start, first), torch.minimum(stop, last)
        self.start, self.stop = start.int().contiguous(), stop.clamp(min=start).int().contiguous()
        self.keys, self.keep = keys, keep
        self._parts: dict[tuple[tuple[int, int], ...], Mask] = {}
        self.blocks = None
        if flex.runs_on(start.device):
            self.blocks = flex.find_blocks(self.start, self.stop, keys, keep)

    def for_queries(self, spans: tuple[tuple[int, int], ...]) -> "Mask":
        """The same for only these runs of the queries, joined."""
        if spans in self._parts:
            return self._parts[spans]
        start, stop = (
            torch.cat([ends[:, first:last] for first, last in spans], 1)
            for ends in (self.start, self.stop)
        )
        part = Mask(start, stop, self.keys, self.keep)
        if part.blocks is not None:  # finding them takes many launches, so the layers share them
            self._parts[spans] = part
        return part

    def for_batch(self, size: int) -> "Mask":
        """The same for `size` rows. A mask of one row serves any batch."""
        if len(self.start) == size:
            return self
        keep = None if self.keep is None else self.keep.expand(size, -1)
        return Mask(self.start.expand(size, -1), self.stop.expand(size, -1), self.keys, keep)
