"""What the integrations share: checking `shard`'s settings early, and keeping `exact` exact."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer

from isoshard import sharding
from isoshard.runtime import internals
from isoshard.runtime.errors import ExactnessWarning

SETTINGS = tuple(inspect.signature(sharding.shard).parameters)[1:]


def check(call: str, settings: Mapping[str, Any]) -> None:
    """Raise now, not once a model has been loaded."""
    if unknown := [name for name in settings if name not in SETTINGS]:
        raise TypeError(
            f"{call} takes the settings of isoshard.shard ({', '.join(SETTINGS)}); got "
            f"`{unknown[0]}`."
        )
    if settings.get("reduce", "mean") != "mean":
        raise ValueError(
            f"{call} can't take reduce={settings['reduce']!r}: trainers scale their losses for an "
            "average over the ranks. Remove it."
        )
    plain = {field.name for field in dataclasses.fields(sharding.Settings)}
    sharding.Settings(**{name: value for name, value in settings.items() if name in plain})


def keep_exact(optimizers: Iterable[Optimizer], ranks: int) -> None:
    """Under `exact`, turn off fused steps, which round a shard's last elements differently."""
    for optimizer in optimizers:
        origins = (sharding.origin_of(p) for g in optimizer.param_groups for p in g["params"])
        if not any(origin and origin.exact for origin in origins):
            continue
        if type(optimizer).__module__.startswith("torch."):
            internals.unfuse(optimizer)
        if ranks.bit_count() != 1:
            warnings.warn(
                f"exact=True: a trainer averages over the ranks, and dividing by {ranks} rounds. "
                "Results are right, but only powers of two give the same last bits.",
                ExactnessWarning,
                stacklevel=2,
            )
