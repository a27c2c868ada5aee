"""The memory in which shards live."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.layout import cuts
from isoshard.runtime import internals
from isoshard.sharding.core.param import ParamSpec, ParamState
from isoshard.sharding.core.pinned import pinned_zeros
from isoshard.sharding.core.settings import Config
from isoshard.sharding.core.topology import Route


class Memory(NamedTuple):
    """See the fields of `ParamState`."""

    cut: cuts.Cut
    local: Tensor
    padded: Tensor
    whole: Tensor | None


def allocate(routes: Mapping[ParamSpec, Route], config: Config) -> Iterator[Memory]:
    """Zeroed memory for each parameter, one at a time. Collective.

    Where the transport has common memory, each parameter lives in it once and a shard is a view of
    its rows, so a gather is free.
    """
    sharded = [spec for spec, route in routes.items() if route.shards.size > 1]
    sizes = [math.prod(spec.shape) * spec.dtype.itemsize for spec in sharded]
    starts, nbytes = cuts.offsets(sizes, cuts.ALIGNMENT)
    spans = {spec: slice(at, at + n) for spec, at, n in zip(sharded, starts, sizes, strict=True)}
    common = None
    if sharded and not any(spec.is_meta for spec in routes):
        common = routes[sharded[0]].shards.common_memory(nbytes)
    for spec, route in routes.items():
        cut = cuts.Cut(spec.shape, cuts.row_major(spec.shape, spec.strides), route.shards.size)
        if common is not None and spec in spans:
            yield _in_common(common[spans[spec]], spec.dtype, cut, route.shards.index)
        else:
            yield _in_private(spec, cut, route.shards.index, config)


def common_addresses(states: list[ParamState]) -> list[tuple[ParamState, int]]:
    """The shards that are in common memory, each with its address."""
    return [(s, s.local.data_ptr()) for s in states if s.whole is not None and s.cut.parts > 1]


def restore_addresses(addresses: list[tuple[ParamState, int]]) -> None:
    """Move back shards that `share_memory_` took out of common memory, as a queue would."""
    for state, address in addresses:
        if state.local.data_ptr() != address:
            assert state.whole is not None
            values, whole = state.local.clone(), state.whole.untyped_storage()
            storage = _own_storage(whole, state.dtype, state.cut, state.route.shards.index)
            for tensor in state.local, internals.local_tensor(state.param):
                tensor.set_(storage, 0, values.shape, state.cut.strides)
            state.local.copy_(values)


def _in_common(
    storage: torch.UntypedStorage, dtype: torch.dtype, cut: cuts.Cut, index: int
) -> Memory:
    empty = functools.partial(torch.empty, 0, dtype=dtype, device="cpu")
    own = _own_storage(storage, dtype, cut, index)
    local = empty().set_(own, 0, cut.shape_of(index), cut.strides)
    return Memory(cut, local, local, empty().set_(storage, 0, cut.shape, cut.strides))


def _own_storage(
    whole: torch.UntypedStorage, dtype: torch.dtype, cut: cuts.Cut, index: int
) -> torch.UntypedStorage:
    """A storage of just this rank's rows, or `torch.save` and `deepcopy` would take everyone's."""
    start, stop = (row * cut.width * dtype.itemsize for row in cut.span(index))
    return whole[start:stop] if stop > start else torch.UntypedStorage(0, device="cpu")


def _in_private(spec: ParamSpec, cut: cuts.Cut, index: int, config: Config) -> Memory:
    on_host = (config.settings.offload or spec.parked) and not spec.is_meta
    device = "meta" if spec.is_meta else "cpu" if on_host else config.device
    if on_host and config.offloads and not spec.parked:
        padded = pinned_zeros(cut.part, spec.dtype, config.device)
    else:
        padded = torch.zeros(cut.part, dtype=spec.dtype, device=device)
    local = padded.as_strided(cut.shape_of(index), cut.strides).detach()
    return Memory(cut, local, padded, local if cut.parts == 1 else None)
