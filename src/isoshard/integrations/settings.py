"""What the integrations share: the settings of `parallelize`, and which ranks read which data."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.optim import Optimizer

from isoshard import sharding
from isoshard.layout.spec import Layout
from isoshard.parallelize import parallelize
from isoshard.runtime import internals

LAYOUT = tuple(inspect.signature(parallelize).parameters)[1:-1]
SETTINGS = LAYOUT + tuple(inspect.signature(sharding.shard).parameters)[1:]


class DataParallel(NamedTuple):
    """This rank among those that read different data. `peers` consecutive ranks read the same."""

    size: int
    rank: int
    peers: int


def check(call: str, settings: Mapping[str, Any]) -> None:
    """Raise now, not once a model has been loaded."""
    if unknown := [name for name in settings if name not in SETTINGS]:
        raise TypeError(
            f"{call} takes the settings of isoshard.parallelize ({', '.join(SETTINGS)}); got "
            f"`{unknown[0]}`."
        )
    if settings.get("reduce", "mean") != "mean":
        raise ValueError(
            f"{call} can't take reduce={settings['reduce']!r}: trainers scale their losses for an "
            "average over the ranks. Remove it."
        )
    if _layout(settings).pipeline > 1:
        raise ValueError(
            f"{call} can't take a pipeline: a trainer finishes each micro-batch before it starts "
            "the next. Use another axis, or isoshard.forward_backward in a loop of your own."
        )
    plain = {field.name for field in dataclasses.fields(sharding.Settings)}
    sharding.Settings(**{name: value for name, value in settings.items() if name in plain})


def data_parallel(settings: Mapping[str, Any]) -> DataParallel:
    """How `parallelize(model, **settings)` divides a batch. Raises if the ranks don't fit."""
    layout = _layout(settings).on(dist.get_world_size())
    peers = layout.context * layout.tensor
    return DataParallel(layout.ranks // peers, dist.get_rank() // peers, peers)


def _layout(settings: Mapping[str, Any]) -> Layout:
    sizes = "pipeline", "replicate", "context", "tensor", "slices", "context_slices"
    return Layout(**{name: settings[name] for name in sizes if name in settings})


def keep_exact(optimizers: Iterable[Optimizer]) -> None:
    """Under `exact`, turn off fused steps, which round a shard's last elements differently."""
    for optimizer in optimizers:
        origins = (sharding.origin_of(p) for g in optimizer.param_groups for p in g["params"])
        if not any(origin and origin.exact for origin in origins):
            continue
        if type(optimizer).__module__.startswith("torch."):
            internals.unfuse(optimizer)
