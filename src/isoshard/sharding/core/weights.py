"""A bucket's weights, from shards to unsharded tensors: packing, the gather and unpacking.

Note [Cast once]: weights can't be written inside `microbatches`, so if it has several rounds a rank
keeps its shards as they were first cast or compressed. In bf16 that adds an eighth to AdamW's
state. Not kept are frozen shards, to which it would add half; offloaded ones, which must stay off
the device; small ones, which one kernel casts as it packs them; and other ranks' rows in common
memory. Below stage 3 the unsharded weights stay anyway.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.layout import cuts
from isoshard.parallel.products import FORWARD
from isoshard.quant import Float8Tensor, wire
from isoshard.runtime import internals, streams
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.segment import encoded
from isoshard.sharding.core.settings import Config
from isoshard.transport import Buffer, Handle, Loan


class Gather(NamedTuple):
    """A gather in flight."""

    handle: Handle
    outputs: list[Loan]


class Weights:
    def __init__(self, states: list[ParamState], config: Config) -> None:
        self._states = states
        self._config = config
        # Local weights need nothing from other ranks. Resident ones need no copy either.
        self.is_local = states[0].whole is not None
        self.is_resident = self.is_local and all(map(self._usable_as_is, states))
        self._side = states[0].route.shards.side_stream("gather")
        self._uploaded: torch.Event | None = None
        self._segments: list[_WeightSegment | _Fp8Segment] = [
            (_Fp8Segment if states[indices[0]].is_fp8 else _WeightSegment)(
                [states[index] for index in indices], config
            )
            for indices in cuts.segments(
                [state.cut.part * state.compute_dtype.itemsize for state in states],
                [state.is_fp8 or _format(state) is not None for state in states],
            )
        ]

    def start_gather(self) -> Gather:
        outputs = [segment.output.take() for segment in self._segments]
        with self._side.fork():
            parts = [s.pack(output) for s, output in zip(self._segments, outputs, strict=True)]
            places, copied = [], []
            for segment, output in zip(self._segments, outputs, strict=True):
                if segment.copied and not segment.keeps_cast:
                    places += output.views[1 : 1 + len(segment.copied)]
                    copied += segment.copied
            if copied:  # all casts and uploads in one call, straight to their places
                internals.copy_each_(places, copied, non_blocking=True)
            if self._config.offloads and streams.has_streams(device := self._config.device):
                self._uploaded = torch.accelerator.current_stream(device).record_event()
            shards = self._states[0].route.shards
            return Gather(shards.gather([output.flat for output in outputs], parts), outputs)

    def wait_for_uploads(self) -> None:
        """Block until the device has read the offloaded shards, so that the host may write them."""
        if self._uploaded is not None:
            self._uploaded.synchronize()
            self._uploaded = None

    def fill(self, gather: Gather | None) -> None:
        """Give the unsharded parameters their values: those of a gather, unless they are local."""
        if gather is None:
            for state in self._states:
                convert = functools.partial(self._convert, state)
                is_all_ours = state.cut.parts == 1
                values = state.cast_once("whole", convert) if is_all_ours else convert()
                if isinstance(values, Float8Tensor):
                    state.set_codes(values.data, values.scale_inv)
                else:
                    state.set_values(values)
            return
        gather.handle.wait()
        for segment, output in zip(self._segments, gather.outputs, strict=True):
            segment.unpack(output)

    def free(self) -> None:
        for state in self._states:
            state.drop_values()
        for segment in self._segments:
            segment.free()

    def _usable_as_is(self, state: ParamState) -> bool:
        assert state.whole is not None
        same = state.whole.device == self._config.device and state.dtype == state.compute_dtype
        rounded = state.is_fp8 or _format(state) is not None
        return same and state.strides == state.cut.strides and not rounded

    def _convert(self, state: ParamState) -> Tensor | Float8Tensor:
        assert state.whole is not None
        if state.is_fp8:
            return FORWARD(state.whole.to(self._config.device))
        if self._usable_as_is(state):
            return state.whole
        cut, device = state.cut, self._config.device
        source = state.whole.as_strided((cut.rows, cut.width), (cut.width, 1))
        flat = self._config.pool.take(cut.numel, state.compute_dtype, device)
        if compression := _format(state):  # the values that a gather would have brought
            sent = wire.encode(source.to(device), compression)
            wire.decode(sent, compression, out=flat.view(source.shape))
        else:
            flat.view(source.shape).copy_(source)
        return flat.as_strided(cut.shape, cut.strides)


class _WeightSegment:
    """One tensor of a gather: a large or compressed weight, or many small ones packed together."""

    def __init__(self, states: list[ParamState], config: Config) -> None:
        self._states = states
        self._config = config
        self._dtype = dtype = states[0].compute_dtype
        self._format = _format(states[0])
        self._parts = [state.cut.part for state in states]
        self._in_use: Loan | None = None
        pool, device, cut = config.pool, config.device, states[0].cut
        size, row = cut.parts, sum(self._parts)
        starts, length = cuts.offsets(
            [part * size for part in self._parts], cuts.ALIGNMENT // dtype.itemsize
        )
        converts = (states[0].dtype != dtype or config.offloads) and not self._format
        self.copied = [state.padded for state in states] if converts else []
        # The last views of a gather's output: each copied shard's place, then this rank's row.
        own = states[0].route.shards.index * row
        places = zip(self._parts, cuts.offsets(self._parts)[0], strict=True)
        sent = [_vector(n, own + at) for n, at in places if converts and len(states) > 1]
        sent += [_vector(row, own)] * (converts or len(states) > 1)
        # The weights' views come first, and then those into which they are unpacked.
        views = [(s.shape, s.cut.strides, start) for s, start in zip(states, starts, strict=True)]
        if self._format:
            rows, width = cut.part_rows * size, wire.encoded_width(cut.width, self._format)
            views.append(_matrix(rows, cut.width))
            self.output = Buffer(pool, rows * width, torch.uint8, device, [_matrix(rows, width)])
            self._weights = Buffer(pool, length, dtype, device, views)
        elif len(states) > 1:
            views += [_matrix(size, *place) for place in zip(self._parts, starts, strict=True)]
            self.output = Buffer(pool, size * row, dtype, device, [_matrix(size, row), *sent])
            self._weights = Buffer(pool, length, dtype, device, views)
        else:
            self.output = self._weights = Buffer(pool, size * row, dtype, device, views + sent)

    @property
    def keeps_cast(self) -> bool:
        """See Note [Cast once]."""
        return len(self._states) == 1 and self._states[0].casts is not None

    def pack(self, output: Loan) -> Tensor:
        """This rank's part. Unless it `keeps_cast`, the caller copies `copied` into it."""
        first = self._states[0]
        if self._format or (self.copied and self.keeps_cast):
            return first.cast_once("part", self._cast)
        if self.copied:
            return output.views[-1]
        if len(self._states) > 1:
            return torch.cat([state.padded for state in self._states], out=output.views[-1])
        return first.padded

    def unpack(self, received: Loan) -> None:
        weights = received
        if self.output is not self._weights:
            weights = self._weights.take()
            rows, places = received.views[0], weights.views[len(self._states) :]
            if self._format:
                wire.decode(rows, self._format, out=places[0])
            else:
                torch.split_with_sizes_copy(rows, self._parts, 1, out=places)
            self.output.give_back(received)
        for state, whole in zip(self._states, weights.views, strict=False):
            state.set_values(whole)
        self._in_use = weights

    def free(self) -> None:
        if self._in_use is not None:
            self._weights.give_back(self._in_use)
            self._in_use = None

    def _cast(self) -> Tensor:
        state, pool, device = self._states[0], self._config.pool, self._config.device
        if self._format:
            rows = state.padded.to(device, non_blocking=True).view(-1, state.cut.width)
            return encoded(rows, self._format, pool)
        return pool.take(state.cut.part, self._dtype, device).copy_(state.padded)


class _Fp8Segment:
    """The bytes of a weight that is multiplied in FP8, which need no unpacking."""

    copied = ()
    keeps_cast = False

    def __init__(self, states: list[ParamState], config: Config) -> None:
        (self._state,), self._config = states, config
        self._in_use: Loan | None = None
        cut = self._state.cut
        views = [_matrix(*cut.shape)]
        self.output = Buffer(config.pool, cut.parts * cut.part, torch.uint8, config.device, views)

    def pack(self, output: Loan) -> Tensor:
        state, config = self._state, self._config
        part = state.cast_once("part", lambda: config.fp8.encode(state.padded, config.device))
        self._scale_inv = part.scale_inv
        return part.data

    def unpack(self, received: Loan) -> None:
        self._state.set_codes(received.views[0], self._scale_inv)
        self._in_use = received

    def free(self) -> None:
        if self._in_use is not None:
            self.output.give_back(self._in_use)
            self._in_use = None


def _format(state: ParamState) -> str | None:
    return state.precision.gather_format if state.compressible else None


def _matrix(rows: int, width: int, start: int = 0) -> tuple[cuts.Shape, cuts.Shape, int]:
    return (rows, width), (width, 1), start


def _vector(length: int, start: int) -> tuple[cuts.Shape, cuts.Shape, int]:
    return (length,), (1,), start
