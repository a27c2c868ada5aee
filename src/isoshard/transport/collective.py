"""The backend's own collectives: the path that accelerators take."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.layout import cuts
from isoshard.runtime import internals, streams
from isoshard.transport.base import SUMMABLE, Consumer, Handle, Landing, Transport
from isoshard.transport.pool import Pool

# Backends know only the common dtypes, and one dtype in a launch. The rest travels as bytes.
_KNOWN = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
# The fake process group stands for hosts of this many ranks.
_SIMULATED_HOST = 8


class CollectiveTransport(Transport):
    receives_sums = True

    @property
    def prefers_sums(self) -> bool:
        # A ring leaves each host once, and an all-to-all once for each of its ranks.
        if self.group.simulated:
            return self.size > _SIMULATED_HOST
        return self.size > 2 and not self.group.on_one_host

    def side_stream(self, purpose: str) -> streams.Inline:
        if not streams.has_streams(self.device):
            return streams.Inline()
        # One for all groups, since each stream has its own cache of memory.
        return self.group.job.once(("stream", purpose), lambda: streams.Side(self.device))

    def gather(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> Handle:
        if parts[0].dtype not in _KNOWN or len({part.dtype for part in parts}) > 1:
            wholes, parts = _as_bytes(wholes), _as_bytes(parts)
        work = self.group.watch(internals.all_gather, wholes, parts, group=self._process_group)
        return self._handle([work], parts)

    def scatter(self, wholes: Sequence[Tensor], consume: Consumer, landing: Landing) -> Handle:
        start, (pool, ordered, blanks) = self.group.watch, landing
        # A reduce-scatter adds in an order of the backend's choosing, and takes one dtype.
        dtype = wholes[0].dtype
        if not ordered and dtype.to_real() in SUMMABLE and all(w.dtype == dtype for w in wholes):
            sums = blanks or [pool.like(whole, whole.numel() // self.size) for whole in wholes]
            outputs, inputs = _as_real(sums), _as_real(wholes)
            work = start(internals.reduce_scatter, outputs, inputs, group=self._process_group)
            return self._handle([work], wholes, lambda: consume([[each] for each in sums]))
        sent, starts = (
            _side_by_side(wholes, self.size, pool) if len(wholes) > 1 else (wholes[0], [])
        )
        received = pool.like(sent, sent.numel())
        raw = (received, sent) if sent.dtype in _KNOWN else _as_bytes([received, sent])
        work = start(dist.all_to_all_single, *raw, **self._asynchronous)
        rows = received.view(self.size, -1)
        addends = [
            rows[:, at : at + whole.nbytes // self.size].view(whole.dtype)
            for whole, at in zip(wholes, starts, strict=False)
        ]
        return self._handle([work], [sent, *wholes], lambda: consume(addends or [rows]))


def _side_by_side(wholes: Sequence[Tensor], size: int, pool: Pool) -> tuple[Tensor, list[int]]:
    """One matrix of bytes with a row for each rank, flat, and each whole's first column."""
    blocks = [whole.view(size, -1) for whole in _as_bytes(wholes)]
    starts, width = cuts.offsets([block.shape[1] for block in blocks], cuts.ALIGNMENT)
    joined = pool.like(blocks[0], size * width)
    for block, start in zip(blocks, starts, strict=True):
        joined.as_strided(block.shape, (width, 1), start).copy_(block)
    return joined, starts


def _as_bytes(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(map(internals.as_bytes, tensors))


def _as_real(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return [torch.view_as_real(t).view(-1) for t in tensors] if tensors[0].is_complex() else tensors
