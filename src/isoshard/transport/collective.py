"""The backend's own collectives: the path that accelerators take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from isoshard.runtime import c10d, internals, streams
from isoshard.transport.base import SUMMABLE, Consumer, Handle, Landing, Transport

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
        work = self.group.watch(c10d.all_gather, wholes, parts, group=self._process_group)
        return self._handle([work], parts)

    def scatter(self, wholes: Sequence[Tensor], consume: Consumer, landing: Landing) -> Handle:
        start, (pool, ordered, blanks) = self.group.watch, landing
        # A reduce-scatter adds in an order of the backend's choosing, and takes one dtype.
        dtype = wholes[0].dtype
        if not ordered and dtype.to_real() in SUMMABLE and all(w.dtype == dtype for w in wholes):
            sums = blanks or [pool.like(whole, whole.numel() // self.size) for whole in wholes]
            outputs, inputs = _as_real(sums), _as_real(wholes)
            work = start(c10d.reduce_scatter, outputs, inputs, group=self._process_group)
            return self._handle([work], wholes, lambda: consume([[each] for each in sums]))
        received = [pool.like(whole, whole.numel()) for whole in wholes]
        outputs, inputs = received, wholes
        if any(whole.dtype not in _KNOWN for whole in wholes):
            outputs, inputs = _as_bytes(outputs), _as_bytes(inputs)
        works = start(c10d.all_to_all, outputs, inputs, group=self._process_group)
        addends = [each.view(self.size, -1) for each in received]
        return self._handle(works, wholes, lambda: consume(addends))


def _as_bytes(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(map(internals.as_bytes, tensors))


def _as_real(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return [torch.view_as_real(t).view(-1) for t in tensors] if tensors[0].is_complex() else tensors
