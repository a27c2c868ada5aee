"""One hop of a reduction: each rank is sent its row of every matrix, and adds what arrives."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.layout import cuts
from isoshard.runtime import internals
from isoshard.runtime.streams import Inline
from isoshard.sharding.core.segment import encoded
from isoshard.sharding.core.sums import accumulate
from isoshard.transport import Addends, Handle, Landing, Pool, Transport

# A reduction. It yields whenever it has started a transfer that compute can overlap.
Reduction = Generator[None, None, None]


class Load(NamedTuple):
    """What one segment sends, and where this rank's part of it is added."""

    whole: Tensor
    total: Tensor
    format: str | None
    divisible: bool  # pieces would need less memory than the whole does
    columns: slice | None = None  # of the matrix, for a piece


@dataclass
class Scatter:
    carrier: Transport
    pool: Pool
    side: Inline
    dtype: torch.dtype  # on the wire
    ordered: bool  # the owner must do the adding, in rank order
    blank: bool  # the totals are uninitialized
    scale: float = 1.0
    accepted: Callable[[], int] | None = None  # how many of the ranks count
    peers: int = 1  # each run of this many ranks has one gradient, and its first rank stands for it
    replicas: int = 1  # above 1, rows lie shard by shard, and ranks replica by replica

    def run(self, loads: list[Load]) -> Reduction:
        """It empties `loads`, so that only the transfer keeps them alive."""
        *earlier, last = self._transfers(loads)
        loads.clear()
        with self.side.fork():
            while earlier:  # each piece's buffers are freed before the next's are made
                self._start(earlier.pop(0)).wait()
            handle = self._start(last)
        del last
        yield
        handle.wait()

    def _transfers(self, loads: list[Load]) -> list[list[Load]]:
        """A huge gradient goes in pieces, to bound the memory in transit. The rest go as one."""
        transfers, rest = [], []
        column_bytes = self.carrier.size * self.dtype.itemsize
        for load in loads:
            if load.divisible and len(pieces := cuts.pieces(load.total.numel(), column_bytes)) > 1:
                transfers += [[load._replace(total=load.total[at], columns=at)] for at in pieces]
            else:
                rest.append(load)
        return [*transfers, rest] if rest else transfers

    def _start(self, loads: Sequence[Load]) -> Handle:
        wholes = [self._outgoing(load) for load in loads]
        totals, formats = [load.total for load in loads], [load.format for load in loads]
        blank = self.blank

        def add(addends: Sequence[Addends]) -> None:
            nonlocal blank
            count = self.accepted() if self.accepted else self.carrier.size
            with self.side.fork():
                if isinstance(addends[0], list) and addends[0][0] is totals[0]:
                    # The first addends landed in the totals.
                    addends, blank = [terms[1:] for terms in addends], False
                    if self.scale != 1:
                        internals.multiply_each_(totals, self.scale)
                for total, terms, compression in zip(totals, addends, formats, strict=True):
                    counted = terms[:count] if count < self.carrier.size else terms
                    counted = counted[:: self.peers] if self.peers > 1 else counted
                    accumulate(total, counted, self.scale * self.peers, compression, blank=blank)
            blank = False

        same = totals[0].dtype == self.dtype and totals[0].device == wholes[0].device
        ordered = self.ordered or any(formats)  # the backend can't add compressed values
        landing = Landing(self.pool, ordered, totals if blank and same else ())
        return self.carrier.scatter(wholes, add, landing)

    def _outgoing(self, load: Load) -> Tensor:
        """The load as it travels: flat, with a row for each rank."""
        whole, size = load.whole, self.carrier.size
        if load.columns is not None or self.replicas > 1 or whole.dtype != self.dtype:
            rows = whole.view(size // self.replicas, self.replicas, -1).transpose(0, 1)
            rows = rows if load.columns is None else rows[..., load.columns]
            if rows.dtype != self.dtype or not rows.is_contiguous():
                rows = (
                    self.pool.take(rows.numel(), self.dtype, rows.device).view_as(rows).copy_(rows)
                )
            whole = rows.view(-1)
        return encoded(whole.view(size, -1), load.format, self.pool) if load.format else whole
