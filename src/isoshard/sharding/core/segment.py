"""The memory of one gradient transfer: the matrix that is sent, and the total in `.grad`."""

import itertools
import operator
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from isoshard.layout import cuts
from isoshard.quant import wire
from isoshard.runtime import internals, marks, streams
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.pinned import pinned_zeros
from isoshard.sharding.core.settings import Config
from isoshard.tensor import ShardedTensor
from isoshard.transport.pool import Pool, Usage, is_worth_keeping, usage


class Segment:
    """A matrix with a row for each shard, joining its parameters' parts. A *total* is one row."""

    def __init__(self, states: list[ParamState], config: Config) -> None:
        route = states[0].route
        self.states = states
        self.format = reduce_format(states[0])
        self._config = config
        self._rows = route.shards.size
        self._starts, self._used = cuts.offsets([state.cut.part for state in states])
        self.length = cuts.round_up(max(self._used, 1), route.replicas.size)
        self._shapes = [state.cut.shape_of(route.shards.index) for state in states]
        self._contiguous = all(
            state.shape and state.cut.numel and state.cut.strides == cuts.contiguous(state.shape)
            for state in states
        )
        longest = max(state.cut.part * state.compute_dtype.itemsize for state in states)
        self._is_small = len(states) > 1 and longest // route.replicas.size < cuts.ALONE_BYTES
        self._specs = [internals.dtensor_spec(state.plain) for state in states]
        self._last: tuple[Tensor, KeptGradients] | None = None  # the last step's total

    def pack(self, sent: Mapping[ParamState, Tensor], dtype: torch.dtype) -> Tensor:
        """The matrix, flat, with zeros for the gradients that `sent` lacks.

        A gradient that is such a matrix already is not copied, and keeps its own dtype.
        """
        device = self._config.device
        present = [sent[state] for state in self.states if state in sent]
        full = len(present) == len(self.states) and self.length == self._used
        if full and len(present) == 1 and _is_matrix(self.states[0], present[0]):
            return present[0].as_strided((self._rows * self.length,), (1,))
        whole = self._config.pool.take(self._rows * self.length, dtype, device)
        if full and len(self.states) == 1:
            return _pad(self.states[0], present[0], whole)
        alike = len({each.dtype for each in present}) == 1
        if full and self._contiguous and alike and all(map(Tensor.is_contiguous, present)):
            internals.join_chunks(present, 0, self._rows, out=whole.view(self._rows, -1))
            return whole
        blocks = [_by_shard(state, sent.get(state), dtype, device) for state in self.states]
        if self.length > self._used:
            blocks.append(blocks[0].new_zeros(self._rows, self.length - self._used))
        torch.cat(blocks, 1, out=whole.view(self._rows, -1))
        return whole

    def new_total(self) -> Tensor:
        """Memory that nothing else refers to."""
        if (
            self._last
            and self._last[1].is_abandoned()
            and not streams.capturing(self._config.device)
        ):
            return self._last[0]
        self._last = None
        if self._config.offloads:
            return pinned_zeros(self.length, self.states[0].dtype, self._config.device)
        return self.states[0].local.new_empty(self.length)

    def total_behind(self, existing: Mapping[ParamState, Tensor]) -> Tensor | None:
        """The total that an earlier pass published, if these gradients are still its views."""
        first = existing.get(self.states[0])
        base = None if first is None else internals.view_base(first)
        if base is None or base.shape != (self.length,):
            return None
        for state, start in zip(self.states, self._starts, strict=True):
            view = existing.get(state)
            if view is None or internals.view_base(view) is not base:
                return None
            if view.storage_offset() != start:
                return None
        return base

    def forget(self) -> None:
        """Don't keep the last total for the next step."""
        self._last = None

    def views(self, total: Tensor) -> list[Tensor]:
        """Each parameter's rows in `total`."""
        places = zip(self.states, self._shapes, self._starts, strict=True)
        return [total.as_strided(shape, state.cut.strides, start) for state, shape, start in places]

    def gradients(self, total: Tensor) -> list[Tensor]:
        """The same as DTensors."""
        if self._last and self._last[0] is total:
            return self._last[1].gradients
        kinds = itertools.repeat(ShardedTensor)
        gradients = list(map(internals.wrap_local, self.views(total), self._specs, kinds))
        # Wrapping a small gradient as a DTensor takes longer than summing it, and allocating a
        # large one on the host takes page faults. But beside the buffers of gathers, a large one
        # would add to the peak of activations.
        has_room = self.states[0].whole is not None or self._config.offloads
        worthwhile = self._is_small or (has_room and is_worth_keeping(total.nbytes, total.device))
        if worthwhile and not streams.capturing(self._config.device):  # a graph keeps its own
            self._last = total, KeptGradients(gradients)
        return gradients


class KeptGradients:
    """Sharded gradients whose memory the next step may use, if nothing else refers to them."""

    def __init__(self, gradients: list[Any]) -> None:
        self.gradients = gradients
        self._locals = list(map(marks.local, gradients))
        self._storages = set(map(Tensor.untyped_storage, self._locals))
        self._own_references = self._references()

    def is_abandoned(self) -> bool:
        intact = all(map(operator.is_, map(marks.local, self.gradients), self._locals))
        return intact and self._references() == self._own_references

    def _references(self) -> list[int | Usage]:
        tensors = self.gradients + self._locals
        counts = [*map(sys.getrefcount, tensors), *map(internals.tensor_users, tensors)]
        return [*counts, *map(usage, self._storages)]


def encoded(rows: Tensor, compression: str, pool: Pool) -> Tensor:
    """A matrix's compressed bytes, flat."""
    width = wire.encoded_width(rows.shape[1], compression)
    flat = pool.take(len(rows) * width, torch.uint8, rows.device)
    wire.encode(rows, compression, out=flat.view(-1, width))
    return flat


def reduce_format(state: ParamState) -> str | None:
    return state.precision.reduce_format if state.compressible else None


def _is_matrix(state: ParamState, gradient: Tensor) -> bool:
    """Whether a whole gradient's memory is already a matrix with a row for each shard."""
    return state.cut.even and gradient.stride() == state.cut.strides


def _by_shard(
    state: ParamState, gradient: Tensor | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    cut = state.cut
    if gradient is None:
        return torch.zeros((), dtype=dtype, device=device).expand(cut.parts, cut.part)
    if gradient.dtype == dtype and _is_matrix(state, gradient):
        return gradient.as_strided((cut.parts, cut.part), (cut.part, 1))
    padded = torch.empty(cut.parts * cut.part, dtype=dtype, device=device)
    return _pad(state, gradient, padded).view(cut.parts, cut.part)


def _pad(state: ParamState, gradient: Tensor, flat: Tensor) -> Tensor:
    flat.as_strided(state.shape, state.cut.strides).copy_(gradient)
    flat[state.cut.numel :].zero_()
    return flat
