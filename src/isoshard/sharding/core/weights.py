"""A bucket's weights, from shards to unsharded tensors: packing, the gather and unpacking.

Note [Cast once]: weights can't be written inside `microbatches`, so if it has several rounds a rank
keeps its shards as they were first cast or compressed. In bf16 that adds an eighth to AdamW's
state. Not kept are frozen shards, to which it would add half; offloaded ones, which must stay off
the device; small ones, which one kernel casts as it packs them; and other ranks' rows in common
memory. Below stage 3 the unsharded weights stay anyway.
"""

import functools
from collections import defaultdict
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
from isoshard.transport.pool import Geometry


class Gather(NamedTuple):
    """A gather in flight."""

    handle: Handle
    arrivals: list[Loan]  # one for each kind of weight


class _Operands(NamedTuple):
    """The tensors of a gather's one launch."""

    wholes: list[Tensor]
    parts: list[Tensor]
    places: list[Tensor]  # into which `shards` are first cast or uploaded, in one call
    shards: list[Tensor]


class Weights:
    def __init__(self, states: list[ParamState], config: Config) -> None:
        self._states = states
        self._config = config
        # Local weights need nothing from other ranks. Resident ones need no copy either.
        self.is_local = states[0].whole is not None
        self.is_resident = self.is_local and all(map(self._usable_as_is, states))
        self._side = states[0].route.shards.side_stream("gather")
        self._uploaded: torch.Event | None = None
        kinds: dict[type[_Direct], list[ParamState]] = defaultdict(list)
        for state in states:
            if state.whole is None:
                kinds[_kind_of(state)].append(state)
        if len(kinds.get(_Coalesced, ())) == 1:
            kinds[_Direct] += kinds.pop(_Coalesced)
        self._kinds = [kind(members, config) for kind, members in kinds.items()]

    def start_gather(self) -> Gather:
        arrivals, launch = [kind.arrival.take() for kind in self._kinds], _Operands([], [], [], [])
        with self._side.fork():
            for kind, arrival in zip(self._kinds, arrivals, strict=True):
                launch.wholes.extend(arrival.views[0])
                kind.pack(arrival, launch)
            if launch.shards:
                internals.copy_each_(launch.places, launch.shards, non_blocking=True)
            if self._config.offloads and streams.has_streams(device := self._config.device):
                self._uploaded = torch.accelerator.current_stream(device).record_event()
            shards = self._states[0].route.shards
            return Gather(shards.gather(launch.wholes, launch.parts), arrivals)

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
        for kind, arrival in zip(self._kinds, gather.arrivals, strict=True):
            kind.unpack(arrival)

    def free(self) -> None:
        for state in self._states:
            state.drop_values()
        for kind in self._kinds:
            kind.free()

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


class _Direct:
    """Large weights, each of which arrives in its place in one flat buffer."""

    def __init__(self, states: list[ParamState], config: Config) -> None:
        self._states = states
        self._config = config
        self._dtype = dtype = torch.uint8 if states[0].is_fp8 else states[0].compute_dtype
        self._size, self._index = states[0].cut.parts, states[0].route.shards.index
        self._shards = [state.padded for state in states]
        self._converts = states[0].dtype != dtype or config.offloads
        self._in_use: Loan | None = None
        self._parts = [state.cut.part for state in states]
        wholes = [part * self._size for part in self._parts]
        starts, self._length = cuts.offsets(wholes, cuts.ALIGNMENT // dtype.itemsize)
        self._places = list(zip(states, starts, strict=True))
        # The first views of `arrival` are gathered into, and the last of `_weights` computed with.
        self.arrival, self._weights = self._buffers()

    def pack(self, arrival: Loan, launch: _Operands) -> None:
        """Add this rank's parts to the launch."""
        if not self._converts:
            launch.parts.extend(self._shards)
            return
        for state, place in zip(self._states, arrival.views[1], strict=True):
            if state.casts is None:
                launch.parts.append(place)
                launch.places.append(place)
                launch.shards.append(state.padded)
            else:
                launch.parts.append(state.cast_once("part", functools.partial(self._cast, state)))

    def unpack(self, arrival: Loan) -> None:
        self._in_use = arrival
        for state, whole in zip(self._states, arrival.views[-1], strict=True):
            state.set_values(whole)

    def free(self) -> None:
        if self._in_use is not None:
            self._weights.give_back(self._in_use)
            self._in_use = None

    def _buffers(self) -> tuple[Buffer, Buffer]:
        wholes = [_vector(s.cut.part * self._size, at) for s, at in self._places]
        own = [_vector(s.cut.part, at + s.cut.part * self._index) for s, at in self._places]
        buffer = self._for_weights(wholes, own if self._converts else [])
        return buffer, buffer

    def _for_weights(self, *views: list[Geometry]) -> Buffer:
        weights = [(state.shape, state.cut.strides, at) for state, at in self._places]
        config = self._config
        return Buffer(config.pool, self._length, self._dtype, config.device, *views, weights)

    def _cast(self, state: ParamState) -> Tensor:
        cast = self._config.pool.take(state.cut.part, self._dtype, self._config.device)
        return cast.copy_(state.padded)


class _Coalesced(_Direct):
    """Small weights. They arrive as one matrix with a row for each rank, and are copied out."""

    def pack(self, arrival: Loan, launch: _Operands) -> None:
        (row, _), places = arrival.views[1:]
        launch.parts.append(row)
        if self._converts:
            launch.places.extend(places)
            launch.shards.extend(self._shards)
        else:
            torch.cat(self._shards, out=row)

    def unpack(self, arrival: Loan) -> None:
        weights, (_, rows) = self._weights.take(), arrival.views[1]
        torch.split_with_sizes_copy(rows, self._parts, 1, out=weights.views[0])
        self.arrival.give_back(arrival)
        super().unpack(weights)

    def _buffers(self) -> tuple[Buffer, Buffer]:
        starts, row = cuts.offsets(self._parts)
        own, config = self._index * row, self._config
        places = [_vector(part, own + at) for part, at in zip(self._parts, starts, strict=True)]
        views = (
            [_vector(self._size * row, 0)],
            [_vector(row, own), _matrix(self._size, row, 0)],
            places,
        )
        arrival = Buffer(config.pool, self._size * row, self._dtype, config.device, *views)
        columns = [_matrix(self._size, state.cut.part, at) for state, at in self._places]
        return arrival, self._for_weights(columns)


class _Compressed(_Direct):
    """Weights that travel in a `gather_format`, and are decoded when they arrive."""

    def pack(self, arrival: Loan, launch: _Operands) -> None:
        for state in self._states:
            launch.parts.append(state.cast_once("part", functools.partial(self._cast, state)))

    def unpack(self, arrival: Loan) -> None:
        weights = self._weights.take()
        for rows, place in zip(arrival.views[1], weights.views[0], strict=True):
            wire.decode(rows, self._format, out=place)
        self.arrival.give_back(arrival)
        super().unpack(weights)

    def _buffers(self) -> tuple[Buffer, Buffer]:
        self._format, config = str(_format(self._states[0])), self._config
        wholes, received, decoded, length = [], [], [], 0
        for state, at in self._places:
            rows = state.cut.part_rows * self._size
            width = wire.encoded_width(state.cut.width, self._format)
            wholes.append(_vector(rows * width, length))
            received.append(_matrix(rows, width, length))
            decoded.append(_matrix(rows, state.cut.width, at))
            length += cuts.round_up(rows * width, cuts.ALIGNMENT)
        arrival = Buffer(config.pool, length, torch.uint8, config.device, wholes, received)
        return arrival, self._for_weights(decoded)

    def _cast(self, state: ParamState) -> Tensor:
        rows = state.padded.to(self._config.device, non_blocking=True).view(-1, state.cut.width)
        return encoded(rows, self._format, self._config.pool)


class _Fp8(_Direct):
    """Weights that are multiplied in FP8, as their bytes arrive."""

    def pack(self, arrival: Loan, launch: _Operands) -> None:
        config, self._scales = self._config, []
        for state in self._states:
            encode = functools.partial(config.fp8.encode, state.padded, config.device)
            part = state.cast_once("part", encode)
            launch.parts.append(part.data)
            self._scales.append(part.scale_inv)

    def unpack(self, arrival: Loan) -> None:
        self._in_use = arrival
        for state, codes, scale in zip(self._states, arrival.views[-1], self._scales, strict=True):
            state.set_codes(codes, scale)


def _kind_of(state: ParamState) -> type[_Direct]:
    if state.is_fp8:
        return _Fp8
    if _format(state):
        return _Compressed
    return (
        _Coalesced if state.cut.part * state.compute_dtype.itemsize < cuts.ALONE_BYTES else _Direct
    )


def _format(state: ParamState) -> str | None:
    return state.precision.gather_format if state.compressible else None


def _matrix(rows: int, width: int, start: int) -> Geometry:
    return (rows, width), (width, 1), start


def _vector(length: int, start: int) -> Geometry:
    return (length,), (1,), start
